"""Each test breaks the shipped code in one realistic way, and the simulator must say so."""

import math
import random
import re

import pytest

from psvar._node import fold, row_client, row_server, shards
from psvar._node.clocks import StaleClocks
from psvar._node.context import Block
from psvar._node.declarations import Declarations
from psvar._node.node import Node
from psvar._node.rounds import Rounds
from psvar._node.row_server import RowServer
from psvar._node.tree_sum import TreeSum
from psvar._protocol import deadlock
from psvar._protocol.gather import Gather
from psvar._protocol.messages import Ready, Standing
from psvar._protocol.steps import Round
from psvar._store.bank import Bank, Store
from psvar._store.region import Lock
from psvar._store.table_shards import FixedShard
from psvar._worker.board import Board
from psvar._worker.loose_worker import LooseWorker
from psvar._worker.sync_worker import SyncWorker
from psvar._worker.worker import Worker
from simulator.explore import explore
from simulator.generate import generate
from simulator.schedules import run_seed
from simulator.small_jobs import SmallJob
from simulator.violation import Violation


def wrap(patch, owner, name, wrapper):
    """`wrapper` gets the shipped function, and then the call's arguments."""
    shipped = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: wrapper(shipped, *args, **options))


def send_blocks_until_received(patch):
    wrap(patch, Node, "poll", lambda poll, node: not node.transport.is_sending() and poll(node))


def barrier_overtakes_push(patch):
    def meet(shipped, worker, *args):
        worker._settle = lambda: iter(())
        result = yield from shipped(worker, *args)
        del worker._settle
        return result

    wrap(patch, Worker, "meet", meet)


def barrier_overtakes_last_step(patch):
    patch.setattr(Rounds, "settled", True)


def step_closes_before_own_worker_ends_it(patch):
    def hear(shipped, round_, child, report):
        shipped(round_, child, report)
        round_.park()

    wrap(patch, Round, "hear", hear)


def leaver_holds_clock_back(patch):
    def leave(shipped, worker):
        worker._park = lambda for_good: None
        return shipped(worker)

    wrap(patch, Worker, "leave", leave)


def staleness_is_off_by_one(patch):
    wrap(patch, StaleClocks, "advance", lambda advance, clocks, clock: advance(clocks, clock + 1))


def request_is_applied_twice(patch):
    def write(shipped, *args):
        shipped(*args)
        shipped(*args)

    wrap(patch, shards, "_write", write)


def shard_is_written_without_lock(patch):
    patch.setattr(Store, "_lock_for", lambda store, spans: Lock())


def buffer_is_reused_during_send(patch):
    patch.setattr(shards.ShardClient, "busy", property(lambda _: 0, lambda *_: None), raising=False)


def push_ignores_pause(patch):
    patch.setattr(Worker, "sit_out_pause", lambda worker: iter(()))


def save_overtakes_push(patch):
    def standing(worker):
        return Standing(worker.id, worker.clock, worker._is_parked, worker._declared)

    patch.setattr(Worker, "_standing", standing)


def worker_reads_before_all_have_folded(patch):
    patch.setattr(Board, "_have_all_folded", lambda board: True)


def barrier_is_not_posted_on_the_board(patch):
    patch.setattr(Board, "park", lambda board, barriers: None)


def own_share_is_not_written_back(patch):
    patch.setattr(Bank, "write_back", lambda bank, start, stop: None)


def member_goes_on_before_it_has_folded(patch):
    patch.setattr(Rounds, "_on_closed", lambda rounds, *delivery: rounds._finish())
    patch.setattr(Rounds, "_count_down", lambda rounds: None)


def window_is_ignored(patch):
    patch.setattr(fold, "WINDOW", 1000)
    patch.setattr(shards, "WINDOW", 1000)


def sum_follows_order_of_arrival(patch):
    def add_up(shipped, tree, *args):
        tree._children = list(tree._heard)
        return shipped(tree, *args)

    wrap(patch, TreeSum, "add_up", add_up)


def last_pull_is_forgotten_in_barrier(patch):
    patch.setattr(SyncWorker, "_before_waiting", lambda worker: None)


def old_news_of_wait_is_believed(patch):
    patch.setattr(deadlock.Decided, "ends", lambda decided, wait: False)


def circle_of_waits_goes_unnoticed(patch):
    patch.setattr(deadlock, "_declaration_never_made", lambda *_: None)


def different_calls_meet(patch):
    def take(shipped, gather):
        items = shipped(gather)
        return [item and (items[0][0], *item[1:]) for item in items]

    wrap(patch, Gather, "take", take)


def server_answers_before_its_floor(patch):
    patch.setattr(Node, "_floor", lambda node: math.inf)


def clock_overtakes_row_pushes(patch):
    def flush(worker):
        yield Block(worker._shards.is_idle)

    patch.setattr(LooseWorker, "_flush", flush)


def request_overtakes_rate_change(patch):
    def on_set_rate(shipped, declarations, *delivery):
        shipped(declarations, *delivery)
        declarations._context.directory.version -= 1

    wrap(patch, Declarations, "_on_set_rate", on_set_rate)


def rows_fold_in_order_of_arrival(patch):
    patch.setattr(row_server, "sorted", list, raising=False)


def rule_runs_once_for_each_worker(patch):
    def fold_each(shipped, server, groups):
        staged = server._staged
        for worker in sorted({worker for pushes in staged.values() for worker in pushes}) or [0]:
            server._staged = {n: {worker: p[worker]} for n, p in staged.items() if worker in p}
            shipped(server, groups)

    wrap(patch, RowServer, "fold", fold_each)


def table_is_used_before_it_is_filled(patch):
    def on_filled(declarations, sender, message, _):
        declarations._on_ready(sender, Ready(message.number), ())

    patch.setattr(Declarations, "_on_filled", on_filled)


def rows_are_written_without_lock(patch):
    def init(shipped, shard, *args):
        shipped(shard, *args)
        shard.lock.try_take, shard.lock.release = Lock().try_take, Lock().release

    wrap(patch, FixedShard, "__init__", init)


def row_window_is_ignored(patch):
    patch.setattr(row_client, "WINDOW", 1000)


BUGS = {
    send_blocks_until_received: "hangs in silence",
    barrier_overtakes_push: "after a pull .* must hold from",
    barrier_overtakes_last_step: "exactly the earlier pushes",
    step_closes_before_own_worker_ends_it: "no step explains|before what it must wait for",
    leaver_holds_clock_back: "hangs in silence",
    staleness_is_off_by_one: "before what it must wait for",
    request_is_applied_twice: "each push at most once|after a write",
    shard_is_written_without_lock: "without its lock",
    buffer_is_reused_during_send: "an array changed while",
    window_is_ignored: "unanswered parcels",
    sum_follows_order_of_arrival: "the bits of .* differ",
    last_pull_is_forgotten_in_barrier: "no step explains",
    old_news_of_wait_is_believed: "Error.* where the model has no error",
    circle_of_waits_goes_unnoticed: "hangs in silence",
    different_calls_meet: "before what it must wait for",
    server_answers_before_its_floor: r"\]\[\d\] is .* exactly the earlier pushes",
    clock_overtakes_row_pushes: r"after a pull .*\] holds a total",
    request_overtakes_rate_change: "the rates on .* add up to",
    rows_fold_in_order_of_arrival: r"the bits of .*\] at .* differ",
    rule_runs_once_for_each_worker: "the rule ran",
    table_is_used_before_it_is_filled: r"[STUV]\[\d\]",
    rows_are_written_without_lock: r"wrote [STUV]\[\d\] without its lock",
    row_window_is_ignored: "unanswered parcels",
    worker_reads_before_all_have_folded: "exactly the earlier pushes|no step explains",
    barrier_is_not_posted_on_the_board: "hangs in silence",
    own_share_is_not_written_back: "exactly the earlier pushes",
    member_goes_on_before_it_has_folded: "exactly the earlier pushes|no step explains",
    push_ignores_pause: "while it was being saved|part of a push",
    save_overtakes_push: "part of a push",
}
# These need a rare job and a rare order. Exploration finds them sooner than seeds do.
_RARE = (clock_overtakes_row_pushes, request_overtakes_rate_change)
# These show only in some modes, and best between three islands or more. Other jobs are skipped.
_MODES = {
    barrier_overtakes_push: ("stale", "async"),
    barrier_overtakes_last_step: ("sync",),
    staleness_is_off_by_one: ("stale",),
    own_share_is_not_written_back: ("sync",),
    member_goes_on_before_it_has_folded: ("sync",),
    sum_follows_order_of_arrival: ("sync",),
    server_answers_before_its_floor: ("sync",),
    rows_fold_in_order_of_arrival: ("sync",),
    push_ignores_pause: ("stale", "async"),
    save_overtakes_push: ("stale", "async"),
}
_IN_SAVES = (push_ignores_pause, save_overtakes_push)
_ON_THE_BOARD = (worker_reads_before_all_have_folded, barrier_is_not_posted_on_the_board)


def seeds_for(plant):
    for seed in range(5000):
        job = generate(random.Random(seed))
        if plant in _IN_SAVES and job.save_every != 1:
            continue
        if plant in _ON_THE_BOARD:
            if job.mode == "sync" and job.sharing == (True,) and job.servers is None:
                yield seed
        elif plant not in _MODES or (
            job.mode in _MODES[plant] and len(set(job.layout().island)) > 2
        ):
            yield seed


def failures(seeds):
    for seed in seeds:
        try:
            run_seed(seed)
        except Violation as violation:
            yield seed, str(violation)


@pytest.mark.parametrize("plant", [plant for plant in BUGS if plant not in _RARE])
def test_seeds_catch_the_bug_and_replay_it(plant, monkeypatch):
    plant(monkeypatch)
    caught = (case for case in failures(seeds_for(plant)) if re.search(BUGS[plant], case[1]))
    seed, message = next(caught, (None, None))
    assert message, "no seed showed the bug's symptom"
    assert message.endswith(f"replay {seed}")
    with pytest.raises(Violation) as replay:
        run_seed(seed, show=lambda line: None)
    assert str(replay.value) == message

    monkeypatch.undo()
    run_seed(seed)


@pytest.mark.parametrize(
    ("plant", "job"),
    [
        (barrier_overtakes_push, SmallJob("barrier", "2 workers, 2 servers", "async")),
        (leaver_holds_clock_back, SmallJob("train", "2 workers, 2 servers", "sync")),
        (circle_of_waits_goes_unnoticed, SmallJob("circle", "2 workers, 2 hosts", "sync")),
        (server_answers_before_its_floor, SmallJob("rows", "2 workers, 2 servers", "sync")),
        (clock_overtakes_row_pushes, SmallJob("old rows", "2 workers, 2 servers", "stale")),
        (request_overtakes_rate_change, SmallJob("new rate", "2 workers, 2 servers", "async")),
    ],
)
def test_exploration_catches_the_bug_and_shows_the_way_there(plant, job, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=BUGS[plant]) as caught:
        explore(job.scenario())
    assert "<- rank" in str(caught.value)
