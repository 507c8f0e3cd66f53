"""Workers that disagree get one error that shows both sides, long before any timeout."""

import re

import pytest


def error_of(outcome, kind):
    assert outcome.status != 0
    assert not outcome.survivors
    _, text = outcome.stderr.split(f"psvar.{kind}: ")  # fails unless it is shown exactly once
    return text


def test_barrier_that_one_worker_skips_fails_while_a_third_still_runs(script):
    program = script(
        """
        psvar.init()
        if psvar.worker_id() == 0:
            psvar.barrier()  # barrier
        elif psvar.worker_id() == 1:
            psvar.shutdown()  # shutdown
        else:
            time.sleep(1000)
        """
    )
    text = error_of(program.run(3), "DeadlockError")
    assert re.match(r"barrier\(\) can never return, because worker 1 on \S+ left the job", text)
    assert re.search(rf"worker 0 .* waiting in barrier\(\), at \S+{program.site('barrier')}", text)
    assert re.search(rf"worker 1 .* left, .* at \S+{program.site('shutdown')}", text)
    assert re.search(r"worker 2 on \S+: running", text)


@pytest.mark.one_mpi
def test_misspelt_name_lists_the_names_of_the_root(script):
    program = script(
        """
        psvar.init()
        psvar.shared(np.zeros(3), "bias")
        psvar.shared(np.zeros(3), "wieghts" if psvar.worker_id() == 2 else "weights")
        psvar.sync()
        """
    )
    text = error_of(program.run(3), "DeadlockError")
    assert re.match(r"worker 2 on \S+ waits for the variable 'wieghts'", text)
    assert "The root has declared 'weights', 'bias'" in text


def test_different_init_options(script):
    program = script(
        """
        from mpi4py import MPI
        psvar.init("async" if MPI.COMM_WORLD.rank == 2 else "sync")
        """
    )
    text = error_of(program.run(3), "MismatchError")
    assert re.match(r"rank 0 on \S+ has mode='sync', but rank 2 on \S+ has mode='async'", text)


@pytest.mark.one_mpi
def test_each_kind_of_mismatch_shows_both_sides(script):
    program = script(
        """
        from mpi4py import MPI
        from psvar._runtime import startup
        first = MPI.COMM_WORLD.rank == 0

        def calls():
            if first:
                psvar.allreduce(1.0)  # loss
            else:
                psvar.allreduce(1.0)  # accuracy

        cases = [
            lambda: psvar.shared(np.zeros(3 if first else 4), "W"),
            lambda: psvar.shared(np.zeros(3, "f4" if first else "f8"), "W"),
            lambda: psvar.shared(np.zeros(3), "W", reduce="sum" if first else "mean"),
            lambda: psvar.shared(np.zeros(3), "W", root=1 if first else 0),
            lambda: psvar.barrier() if first else psvar.allreduce(1, name="n"),
            lambda: psvar.allreduce(np.zeros(2 if first else 5), name="n"),
            calls,
            None,
        ]
        for case in cases:
            if case is None and first:
                startup.__version__ = "0.0.7"
            try:
                with psvar.init():
                    try:
                        case()
                    except psvar.MismatchError as error:
                        first or print(repr(str(error)))
            except psvar.MismatchError as error:
                first or print(repr(str(error)))
        """
    )
    sides = [
        ("shape=(3,)", "shape=(4,)"),
        ("float32", "float64"),
        ("reduce='sum'", "reduce='mean'"),
        ("root=1", "root=0"),
        ("barrier()", "allreduce(name='n', op='sum')"),
        ("shape (2,)", "shape (5,)"),
        (f"name='{program.site('loss')}'", f"name='{program.site('accuracy')}'"),
        ("version='0.0.7'", "Install the same psvar"),
    ]
    errors = program.run(2).check().stdout.splitlines()
    for error, (ours, theirs) in zip(errors, sides, strict=True):
        assert ours in error
        assert theirs in error
