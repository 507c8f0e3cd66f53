"""Workers die at any event, and each planted bug in the handling of that must be caught."""

import pytest

from psvar._data.barrier import Barrier
from psvar._data.leader_staging import StageDeposits
from psvar._engine.worker import Worker
from psvar._protocol.declarations import Declarations
from psvar._protocol.passes import Passes
from psvar._protocol.tickets import Tickets
from psvar._protocol.view import View
from simulator import jobs_with
from simulator.explore import explore
from simulator.hints import catch
from simulator.small_jobs import SmallJob

_HANGS = "hangs in silence|DeadlockError"


def small(program):
    return SmallJob(program, "worker 0 of 2 dies", "async").scenario()


def seeds_with(kind):
    return jobs_with.seeds_of_jobs(jobs_with.deaths, jobs_with.op(kind))


def test_a_death_at_every_moment_lets_the_other_worker_finish():
    assert explore(small("declare")).endings == {(None, None)}


@pytest.mark.parametrize(
    ("owner", "method", "needs", "symptom"),
    [
        (Barrier, "excuse", "sync", _HANGS),
        (Declarations, "take_over_from", "declare", _HANGS),
        (Tickets, "take_over_from", "shared_tasks", "the tasks of loop"),
        (StageDeposits, "perform", "allreduce", "(allreduce|average|broadcast) gave"),
    ],
)
def test_a_part_that_does_nothing_is_caught(monkeypatch, owner, method, needs, symptom):
    monkeypatch.setattr(owner, method, lambda *_: None)
    catch(f"{owner.__name__}.{method}", symptom, seeds_with(needs))


def test_pushes_that_a_repeated_task_makes_again_unseen_are_caught(monkeypatch):
    monkeypatch.setattr(Worker, "announce", lambda *_: ())
    seeds = jobs_with.seeds_of_jobs(
        jobs_with.mode("sync"), jobs_with.deaths, jobs_with.op("shared_tasks")
    )
    catch("Worker.announce", "of tasks raised is wrong", seeds)


def test_a_branch_of_dead_workers_that_is_waited_for_is_caught(monkeypatch):
    shipped = View.worker_branches
    monkeypatch.setattr(
        View, "worker_branches", lambda view, rank: shipped(View(view.membership), rank)
    )
    catch("View.worker_branches", _HANGS, seeds_with("leave"))


def test_a_save_that_waits_for_a_dead_worker_is_caught(monkeypatch):
    def drop(passes, _rank):
        passes._stopped.clear()  # it forgets those that live instead

    monkeypatch.setattr(Passes, "take_over_from", drop)
    catch("Passes.take_over_from", _HANGS, seeds_with("gap"))
