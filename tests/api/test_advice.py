"""Loops that run, but not as their author meant, get one warning with the lines and the cure."""

import re
import sys

import numpy as np
import pytest
from launching import run_job, write_script

import psvar


def line():
    return f"test_advice.py:{sys._getframe(1).f_lineno}"


@pytest.fixture(params=["sync", "async"])
def table(request):
    with psvar.init(request.param):
        yield psvar.table("E", (4, 1), reduce="mean")


def test_a_weight_that_misses_the_pushes(caplog):
    with psvar.init():
        table, counts = psvar.table("E", (4, 1), reduce="mean"), psvar.table("n", (4, 1))
        counts.push([0], [[1]])
        psvar.allreduce(1)
        psvar.sync(weight=3)
        assert not caplog.messages
        for _ in range(2):
            table.push([0], [[1]])
            psvar.allreduce(1), (logged_at := line())
            psvar.sync(weight=3)
    (warning,) = caplog.messages
    assert f"does not apply to table 'E': the allreduce at {logged_at} had already" in warning


@pytest.mark.one_mpi
def test_a_bare_sync_that_runs_an_optimizer_on_what_nobody_changed(tmp_path):
    source = """
        import numpy as np, psvar
        from psvar.optim import SGD, Adagrad, Adam

        def main():
            rules = {"idle": Adam(), "by one": Adam(), "pushed": Adam()}
            rules |= {"a": SGD(1), "b": Adagrad()}
            shared = {name: psvar.shared(np.ones(3), name, optimizer=rules[name]) for name in rules}
            for _ in range(20):
                if psvar.worker_id() == 0 or psvar.stats()["mode"] != "sync":
                    shared["by one"] += 1
                shared["pushed"].push(grad=np.ones(3))
                psvar.sync()
                psvar.sync(shared["idle"])

        psvar.run(main)
        psvar.run(main, mode="async")
        """
    warnings = run_job(2, write_script(tmp_path, source)).check().stderr.splitlines()
    assert len(warnings) == 2
    assert "pushed 'idle', which no worker had changed" in warnings[0]
    assert re.search(
        r"pushed 'idle', which worker \d had not changed.*psvar.sync\(W\)", warnings[1]
    )


def test_an_extra_that_is_nested_too_deep_is_refused(table, tmp_path):
    extra = np.zeros(1).tolist()
    for _ in range(300):
        extra = [extra]
    with pytest.raises(psvar.UsageError, match="nested more than 100 deep"):
        psvar.save(tmp_path / "deep", extra)
