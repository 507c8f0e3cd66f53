import importlib
import os
from pathlib import Path

import pytest
from packages import HEAVY

pytest.register_assert_rewrite("launching")

THRIFTY = str(Path(__file__).resolve().parent / "thrifty")
if THRIFTY not in (_paths := os.environ.get("PYTHONPATH", "")):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_paths, THRIFTY]))
    importlib.import_module("thrifty.sitecustomize")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the costly variants")
    parser.addoption("--list-skipped", metavar="FILE", help="write there the ids of skipped tests")
    parser.addoption("--need-torch", action="store_true", help="fail where a package is missing")


class SkippedTests:
    """Lists them for `pytest @FILE`, by which CI runs them again with more packages."""

    def __init__(self, path):
        self._path, self._ids = Path(path), {}

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self._ids[report.nodeid] = None

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self):
        self._path.write_text("".join(f"{each}\n" for each in self._ids))


def pytest_configure(config):
    if (path := config.getoption("--list-skipped")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(SkippedTests(path))
    needs_all, may_skip = config.getoption("--need-torch"), pytest.importorskip

    def must_import(name, *arguments, **options):
        __tracebackhide__ = True  # xdist reports only one of the files that skip at the same line
        if HEAVY.intersection(name.split(".")) and not needs_all:
            return may_skip(name, *arguments, **options)
        return importlib.import_module(name)

    if needs_all or os.environ.get("CI"):  # There a missing package is a failure.
        patch = pytest.MonkeyPatch()
        patch.setattr(pytest, "importorskip", must_import)
        config.add_cleanup(patch.undo)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    first = {item.path for item in items if item.get_closest_marker("long")}
    items.sort(key=lambda item: item.path not in first)


def pytest_ignore_collect(collection_path, config):
    """Leaves tests/in_job to the job that test_in_job.py starts."""
    if collection_path.name == "in_job" and not config.getoption("--with-mpi", False):
        return True
    return None


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("PSVAR_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def quick_digits(tmp_path_factory):
    """Variables that give each rank scikit-learn's digits, without the seconds of its import."""
    import numpy as np
    from sklearn.datasets import load_digits

    package = tmp_path_factory.mktemp("digits") / "sklearn"
    package.mkdir()
    np.savez(package / "digits.npz", *load_digits(return_X_y=True))
    (package / "__init__.py").touch()
    (package / "datasets.py").write_text(
        "import numpy\n"
        f"load_digits = lambda return_X_y: numpy.load({str(package / 'digits.npz')!r}).values()\n"
    )
    paths = [str(package.parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
