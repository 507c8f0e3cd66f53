"""The behaviour suite. Every rank runs every test; test_in_job.py starts it like this:

    mpiexec -n 4 python -m pytest --with-mpi tests/in_job

A test that takes `job` is the code of a worker: it runs inside `psvar.run`, in one setup that its
name picks among all modes, role layouts and data paths. A test that takes `setup` starts its jobs
itself. `@pytest.mark.only(mode="sync")` narrows the setups, and `@pytest.mark.every_setup` takes a
few that together have every mode, layout and path. `--thorough` runs all combinations.
A test that fails on one rank fails on all, and rank 0 reports it.
"""

import inspect
import io
import random
import sys

import numpy as np
import pytest
from mpi4py import MPI

pytest.register_assert_rewrite("helpers")

from helpers import wait_for  # noqa: E402
from setups import RANKS, SETUPS, covering  # noqa: E402

# A copy, so that these messages never meet those of a test that uses COMM_WORLD.
_RANKS = MPI.COMM_WORLD.Dup()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.addinivalue_line("markers", "every_setup: runs in every mode, role layout and data path")
    config.addinivalue_line("markers", "only(**fields): the setups that a test runs in")
    if _RANKS.size != RANKS:
        raise pytest.UsageError(
            f"tests/in_job needs a job of {RANKS} ranks, not {_RANKS.size}. Run it as "
            f"`mpiexec -n {RANKS} python -m pytest --with-mpi tests/in_job`."
        )
    if _RANKS.rank != 0:
        sys.stdout = io.StringIO()  # Where pytest's report is about to be directed.


def pytest_generate_tests(metafunc):
    setups = SETUPS
    for mark in metafunc.definition.iter_markers("only"):
        for field, wanted in mark.kwargs.items():
            allowed = wanted if isinstance(wanted, tuple) else (wanted,)
            setups = [setup for setup in setups if getattr(setup, field) in allowed]
    if not metafunc.config.getoption("--thorough", False):
        setups = covering(setups, seed=metafunc.definition.name)
        if not metafunc.definition.get_closest_marker("every_setup"):
            setups = [random.Random(metafunc.definition.name).choice(setups)]
    if "setup" in metafunc.fixturenames:
        metafunc.parametrize("setup", setups, ids=str, indirect=True)


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.mpi(min_size=RANKS))


@pytest.fixture
def setup(request, monkeypatch):
    for name, value in request.param.environment.items():
        monkeypatch.setenv(name, value)
    return request.param


@pytest.fixture
def job(setup):
    return setup


@pytest.fixture
def untold_waits(monkeypatch):
    """For counting messages: on a busy machine any wait may grow long, and send word of that."""
    monkeypatch.setattr("psvar._protocol.long_waits.Watch.on_tick", lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "job" not in pyfuncitem.funcargs:
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    pyfuncitem.funcargs["job"].run(lambda: test(**arguments))
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.when == "call":
        failures = np.array(int(report.failed))
        wait_for(_RANKS.Iallreduce(MPI.IN_PLACE, failures))
        if failures:
            texts = enumerate(_RANKS.allgather(report.longreprtext))
            report.outcome = "failed"
            report.longrepr = "\n\n".join(f"On rank {r}:\n{text}" for r, text in texts if text)
    return report
