"""Each test breaks the shipped code in one realistic way, and the simulator must say so."""

import math
import random
from collections import deque

import numpy as np
import pytest

from psvar._data import arithmetic, plans, server, tasks, transfers, tree_tasks
from psvar._data.barrier import STAGED, Barrier
from psvar._data.chunk_sums import ChunkSum, TableUpdate
from psvar._data.device import tasks as device_tasks
from psvar._data.device.check import Check
from psvar._data.executor import Executor
from psvar._data.memory import Lock
from psvar._data.schedule import Schedule
from psvar._data.server import Server
from psvar._data.slots import Slots
from psvar._data.snapshots import ShardCopies
from psvar._data.store import Store
from psvar._data.tables import client, merging
from psvar._data.tables import server as row_server
from psvar._data.tables.bundles import Bundle, BundledShards
from psvar._data.tables.keyed_rows import KeyedRows
from psvar._data.tables.locks import ShardLock
from psvar._data.tables.open_shard import OpenShard
from psvar._data.tables.outbox import Outbox
from psvar._data.tables.server import RowServer
from psvar._data.tables.shards import FixedShard
from psvar._data.updates import Update
from psvar._data.workspace import Workspace
from psvar._engine.async_worker import AsyncWorker
from psvar._engine.cutting import Cutting
from psvar._engine.loop_worker import LoopWorker
from psvar._engine.rank import Rank
from psvar._engine.replay import VoteReplay
from psvar._engine.state import WorkerState
from psvar._engine.table_worker import TableWorker
from psvar._engine.worker import Worker
from psvar._protocol import deadlock, exchanges
from psvar._protocol.calls import Block, Kind
from psvar._protocol.cuts import Cuts
from psvar._protocol.declarations import Declarations
from psvar._protocol.exchanges import Exchanges
from psvar._protocol.messages import Part, Ready
from psvar._protocol.passes import Passes
from psvar._protocol.tickets import Tickets
from psvar._protocol.votes import Votes
from simulator import jobs_with
from simulator.explore import explore
from simulator.hints import catch
from simulator.schedules import run_schedule, run_seed
from simulator.small_jobs import SmallJob
from simulator.violation import Violation
from simulator.world import World, simulating


def wrap(patch, owner, name, wrapper):
    """`wrapper` gets the shipped function, and then the call's arguments."""
    shipped = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: wrapper(shipped, *args, **options))


def send_blocks_until_received(patch):
    wrap(patch, Rank, "poll", lambda poll, rank: not rank.transport.is_sending() and poll(rank))


def barrier_overtakes_push(patch):
    def collective(shipped, worker, *args):
        worker._settle = lambda: iter(())
        result = yield from shipped(worker, *args)
        del worker._settle
        return result

    wrap(patch, Worker, "collective", collective)


def barrier_overtakes_last_step(patch):
    patch.setattr(Exchanges, "_has_caught_up", lambda exchanges, child: True)


def step_closes_before_own_worker_ends_it(patch):
    def next_offers(shipped, own, lane):
        branches = own._out.branches
        if lane is own.steps:
            own._out.branches = [
                each for each in branches if each != own._out.rank or each in lane.offers
            ]
        offers, own._out.branches = shipped(own, lane), branches
        return offers

    wrap(patch, Exchanges, "_next_offers", next_offers)


def leaver_holds_clock_back(patch):
    patch.setattr(Barrier, "post_pause", lambda barrier, barriers: None)


def staleness_is_off_by_one(patch):
    wrap(patch, Barrier, "post_clock", lambda post, barrier, clock: post(barrier, clock + 1))


def request_is_applied_twice(patch):
    def write(shipped, *args):
        shipped(*args)
        shipped(*args)

    wrap(patch, server, "write", write)


def shard_is_written_without_lock(patch):
    patch.setattr(Store, "_lock_for", lambda store, spans: Lock())


def buffer_is_reused_during_send(patch):
    never = property(lambda _: 0, lambda *_: None)
    patch.setattr(transfers.Transfers, "busy", never, raising=False)


def push_ignores_checkpoint(patch):
    patch.setattr(Cutting, "sit_out", lambda cutting: iter(()))


def save_overtakes_push(patch):
    def can_stand(shipped, cutting):
        worker = cutting._worker
        pushed, worker.pushed = worker.pushed, 0
        with pytest.MonkeyPatch.context() as briefly:
            briefly.setattr(Executor, "is_idle", True)
            confirmation = shipped(cutting)
        worker.pushed = pushed
        return confirmation

    wrap(patch, Cutting, "can_stand", can_stand)


def worker_reads_before_all_have_reduced(patch):
    patch.setattr(tasks.CopyOut, "is_ready", lambda task, run: True)


def barrier_does_not_veto_the_vote(patch):
    patch.setattr(Barrier, "veto", lambda barrier, exchange: None)


def vetoing_only_once(patch, kind):
    def offer(shipped, own, call):
        own._votes.veto_next()
        shipped(own, call)

    def has_offers(own):
        return any(lane.offers for lane in own.lanes if lane is not own.lanes[kind])

    wrap(patch, Exchanges, "offer", offer)
    patch.setattr(Exchanges, "has_offers", property(has_offers))


def inactive_worker_vetoes_only_once(patch):
    vetoing_only_once(patch, Kind.BARRIER)


def undecided_call_vetoes_only_once(patch):
    vetoing_only_once(patch, Kind.AVERAGE)


def worker_stays_absent_after_its_barrier(patch):
    def on_decision(shipped, own, decision):
        offers = {branch: queue.copy() for branch, queue in own.barriers.offers.items()}
        shipped(own, decision)
        own.barriers.offers = offers

    wrap(patch, Exchanges, "on_decision", on_decision)


def turn_is_posted_before_its_kernels_end(patch):
    patch.setattr(device_tasks.PostTurn, "is_ready", lambda task, run: True)
    patch.setattr(Check, "compare", lambda check: setattr(check._rings, "is_checked", True))


def host_reads_a_bucket_that_is_on_its_way(patch):
    patch.setattr(device_tasks.AwaitKernels, "is_ready", lambda task, run: True)
    turn_is_posted_before_its_kernels_end(patch)


def host_step_begins_from_old_values(patch):
    patch.setattr(WorkerState, "unload", lambda state, mask=-1: None)


def writer_ignores_pins(patch):
    patch.setattr(Slots, "take", lambda slots: int(slots.newest_slot == 0))


def ticket_is_given_twice(patch):
    def hand_out_again(shipped, tickets, worker, take):
        if (loop := tickets._loops.get(take.loop)) and loop.given == 1 and worker != loop.rank:
            loop.given, loop.rank = 0, worker
        shipped(tickets, worker, take)

    wrap(patch, Tickets, "on_take", hand_out_again)


def step_closes_during_a_snapshot(patch):
    patch.setattr(Votes, "veto_next", lambda votes: None)
    patch.setattr(Exchanges, "is_stepping", False)


def barrier_waits_for_an_observers_snapshot(patch):
    def pass_on(shipped, cuts, is_exchanging):
        heard = cuts._parts.get("stand", {})
        is_snapshot = None in [
            result for part in heard.values() for result in part.results.values()
        ]
        if not is_snapshot or all(map(heard.__contains__, cuts._out.observers)):
            shipped(cuts, is_exchanging)

    def on_shards(shipped, copies, *delivery):
        shipped(copies, *delivery)
        if len(copies.clocks) == len(copies._store.membership.servers):
            copies._transport.send(copies._store.membership.coordinator, Part("stand", {}))

    wrap(patch, Cuts, "pass_on", pass_on)
    wrap(patch, ShardCopies, "on_shards", on_shards)


def barrier_overtakes_average(patch):
    """Both the worker and the tree would have to let it."""

    def pass_on(shipped, own, *arguments):
        running, own.running = own.running, deque()
        shipped(own, *arguments)
        own.running = running

    patch.setattr(Worker, "finish_averages", lambda worker: (_ for _ in ()))
    patch.setattr(Exchanges, "_has_caught_up", lambda exchanges, child: True)
    wrap(patch, Exchanges, "pass_on", pass_on)


def overlook(patch, kind):
    def holds_up(shipped, graph, other, wait):
        return wait.kind != kind and shipped(graph, other, wait)

    wrap(patch, deadlock._Graph, "holds_up", holds_up)


def average_in_a_circle_goes_unnoticed(patch):
    overlook(patch, "average")


def save_is_never_put_off(patch):
    patch.setattr(deadlock.Detector, "blocked_save", lambda *_: None)


def save_takes_workers_at_different_passes(patch):
    patch.setattr(Passes, "_earliest", property(lambda _: 0, lambda *_: None), raising=False)


def result_is_not_copied_out(patch):
    def without_last(shipped, schedule):
        schedule.rounds[-1].from_results.clear()
        return shipped(schedule)

    wrap(patch, Schedule, "tasks", without_last)


def member_goes_on_before_it_has_reduced(patch):
    def without_waits(shipped, schedule):
        made = list(shipped(schedule))
        return made if schedule.streams else [t for t in made if type(t) is not tasks.CopyOut]

    wrap(patch, Schedule, "tasks", without_waits)


def replay_begins_again_when_handed_over(patch):
    patch.setattr(Executor, "adopt", lambda executor, plan, run: None)


def replay_is_not_counted_as_a_step(patch):
    def proceed_but_count_nothing(replay, *given):
        with pytest.MonkeyPatch.context() as meanwhile:
            meanwhile.setattr(replay._state, "count_sync", lambda selection: None)
            return proceed(replay, *given)

    proceed = VoteReplay.proceed
    patch.setattr(VoteReplay, "proceed", proceed_but_count_nothing)


def counter_is_stored_before_the_proposal(patch):
    def propose(shipped, barrier, exchange, *proposal):
        barrier.post(STAGED, exchange, 1)
        shipped(barrier, exchange, *proposal)

    wrap(patch, Barrier, "propose", propose)


def counter_is_stored_before_the_data(patch):
    def stage(shipped, task, run):
        run.barrier.post(STAGED, run.number, task.rounds)
        run.barrier.post = lambda *_: None
        shipped(task, run)
        del run.barrier.post

    wrap(patch, tasks.Stage, "perform", stage)


def data_is_written_between_two_stores_of_the_counter(patch):
    def stage(shipped, task, run):
        if task.proposes:
            run.barrier.propose(run.number, run.signature, run.weight, task.streams)
        run.barrier.post(STAGED, run.number, task.rounds)
        shipped(task, run)  # whose own store of the counter comes after the data, too late

    wrap(patch, tasks.Stage, "perform", stage)


def data_is_written_between_the_counter_and_another_cell(patch):
    counter_is_stored_before_the_data(patch)

    def stage(shipped, task, run):
        shipped(task, run)
        run.barrier.set_total_weight(0.0)  # which nobody reads on one host

    wrap(patch, tasks.Stage, "perform", stage)


def ring_slot_is_reused_too_soon(patch):
    wrap(patch, Workspace, "slots", lambda slots, workspace, owner, _: slots(workspace, owner, 0))


def data_of_lost_vote_is_believed(patch):
    def hear(shipped, task, run):
        for sender in task.links.stale(run.number):
            task.links.rooms[sender][:16].view("int64")[:] = run.number, run.signature
        shipped(task, run)

    for task in tree_tasks.Listen, tree_tasks.AwaitRoom:
        wrap(patch, task, "perform", hear)


def data_of_lost_vote_is_overwritten(patch):
    patch.setattr(tree_tasks.AwaitRoom, "_can_end", lambda task, run: True)


def window_is_ignored(patch):
    patch.setattr(transfers, "WINDOW", 1000)


def sum_follows_placement(patch):
    def init(shipped, chunk_sum, route, *args):
        if isinstance(route.order, tuple) and len(route.order) > 2 and route.parent is None:
            route = route._replace(order=route.order[::-1])
        shipped(chunk_sum, route, *args)

    wrap(patch, ChunkSum, "__init__", init)


def last_pull_is_forgotten_in_barrier(patch):
    patch.setattr(WorkerState, "before_step", lambda state, mask: None)


def old_news_of_wait_is_believed(patch):
    patch.setattr(deadlock.Decided, "ends", lambda decided, wait: False)


def circle_of_waits_goes_unnoticed(patch):
    overlook(patch, "declaration")


def different_calls_meet(patch):
    patch.setattr(exchanges, "clash", lambda calls: None)


def different_calls_win_a_vote(patch):
    patch.setattr(plans, "_signature", lambda *call: 0)


def server_answers_before_its_step_has_closed(patch):
    wrap(patch, Server, "serve", lambda serve, own, min_clock: serve(own, math.inf))


def clock_overtakes_row_pushes(patch):
    def flush(worker):
        yield Block(lambda: not worker._transfers.under_way)

    patch.setattr(AsyncWorker, "_flush", flush)


def request_overtakes_rate_change(patch):
    def on_set_rate(shipped, declarations, *delivery):
        shipped(declarations, *delivery)
        declarations._directory.version -= 1

    wrap(patch, Declarations, "on_set_rate", on_set_rate)


def rows_are_summed_in_order_of_arrival(patch):
    patch.setattr(row_server, "sorted", lambda items, key=None: list(items), raising=False)


def rule_runs_once_for_each_worker(patch):
    def apply_each(shipped, rows, *step):
        staged = rows._staged
        for worker in sorted({worker for worker, _ in staged}) or [0]:
            rows._staged = [each for each in staged if each[0] == worker]
            shipped(rows, *step)

    wrap(patch, RowServer, "apply_step", apply_each)


def table_is_used_before_it_is_filled(patch):
    def on_filled(declarations, sender, message):
        declarations.on_ready(sender, Ready(message.number))

    patch.setattr(Declarations, "on_filled", on_filled)


def rows_are_written_without_lock(patch):
    def init(shipped, shard, *args):
        shipped(shard, *args)
        shard.lock.try_take, shard.lock.release = Lock().try_take, Lock().release

    wrap(patch, FixedShard, "__init__", init)


def row_window_is_ignored(patch):
    patch.setattr(client, "WINDOW", 1000)


def outbox_is_not_emptied(patch):
    def take(shipped, outbox, order):
        note = outbox._notes[order].copy()
        push = shipped(outbox, order)
        outbox._notes[order] = note
        return push

    wrap(patch, Outbox, "take", take)


def outbox_is_reused_before_its_step_is_applied(patch):
    """A server says that it has reduced, and only then reads the outboxes."""

    def reordered(shipped, schedule):
        made = list(shipped(schedule))
        late = [t for t in made if isinstance(getattr(t, "chunk_sum", None), TableUpdate)]
        return [task for task in made if all(task is not each for each in late)] + late

    wrap(patch, Schedule, "tasks", reordered)


def grown_index_is_not_followed(patch):
    def follow(shipped, rows):
        cells = rows._index.cells.array
        shipped(rows)
        if len(cells):
            rows._index.cells.array = cells

    wrap(patch, KeyedRows, "follow", follow)


def open_shard_grows_without_lock(patch):
    patch.setattr(ShardLock, "try_take", Lock.try_take)
    patch.setattr(ShardLock, "release", Lock.release)


def delete_does_not_wait_for_the_steps_end(patch):
    def delete(shipped, tables, *args):
        yield from shipped(tables, *args)
        if not tables._is_sync:
            yield from tables._rows.send_held(1, 0)

    wrap(patch, TableWorker, "delete", delete)


def put_cancels_no_push(patch):
    patch.setattr(merging, "cancelled", lambda table, push, put: push)


def key_counts_once_for_a_step(patch):
    wrap(patch, Bundle, "merge_for_shard", lambda merge, *args: (merge(*args)[0], None))


def new_key_inherits_the_evicted_row(patch):
    def make(shipped, shard, *args):
        shipped(shard, *args, starts=shard.size < shard.rows.capacity)

    wrap(patch, OpenShard, "_make", make)


def bundle_is_applied_to_its_first_table(patch):
    def init(shipped, shards, tables, place):
        shipped(shards, [tables[0]] * len(tables), place)

    wrap(patch, BundledShards, "__init__", init)


def missing_candidate_counts_as_zero(patch):
    patch.setattr(arithmetic, "identity", lambda dtype, _op: np.zeros((), dtype))


def last_candidate_wins(patch):
    def apply(shipped, update, values, total, *args):
        if update.extreme:
            values[...] = np.where(abs(total) < 1e9, total, values)
        shipped(update, values, total, *args)

    wrap(patch, Update, "apply", apply)


def save_holds_back_an_overlapped_step(patch):
    def stop(shipped, loops, *args):
        for block in shipped(loops, *args):
            if block.kind != "step":
                yield block

    wrap(patch, LoopWorker, "stop", stop)


BUGS = {
    missing_candidate_counts_as_zero: "no step explains|nobody has given it",
    last_candidate_wins: "went back from the level",
    save_holds_back_an_overlapped_step: "exactly the earlier pushes",
    send_blocks_until_received: "hangs in silence",
    barrier_overtakes_push: "after a pull .* must hold from",
    barrier_overtakes_last_step: "exactly the earlier pushes",
    step_closes_before_own_worker_ends_it: "no step explains|before what it must wait for",
    leaver_holds_clock_back: "hangs in silence",
    staleness_is_off_by_one: "before what it must wait for",
    request_is_applied_twice: "each push at most once|after a write",
    shard_is_written_without_lock: "without its lock",
    buffer_is_reused_during_send: "an array changed while",
    window_is_ignored: "unanswered chunks",
    sum_follows_placement: "the bits of .* differ",
    last_pull_is_forgotten_in_barrier: "no step explains",
    old_news_of_wait_is_believed: "Error.* where the model has no error",
    circle_of_waits_goes_unnoticed: "hangs in silence",
    different_calls_meet: "before what it must wait for",
    server_answers_before_its_step_has_closed: r"\]\[\d\] is .* exactly the earlier pushes",
    clock_overtakes_row_pushes: r"after a pull .*\] holds a total",
    request_overtakes_rate_change: "the rates on .* add up to",
    rows_are_summed_in_order_of_arrival: r"the bits of .*\] at .* differ",
    rule_runs_once_for_each_worker: "the rule ran",
    table_is_used_before_it_is_filled: r"[STUV]\[\d\]",
    rows_are_written_without_lock: r"wrote [STUV]\[\d\] without its lock",
    row_window_is_ignored: "unanswered chunks",
    outbox_is_not_emptied: r"[STUV]\[\d\].* no step explains",
    outbox_is_reused_before_its_step_is_applied: r"[STUV]\[\d\].* (no step|exactly the)",
    grown_index_is_not_followed: r"[STUV]\[\d\]|[STUV] has .* keys",
    open_shard_grows_without_lock: "wrote [STUV] without its lock",
    delete_does_not_wait_for_the_steps_end: "no order explains",
    put_cancels_no_push: r"[STUV]2?\[\d\]",
    key_counts_once_for_a_step: "no order explains",
    new_key_inherits_the_evicted_row: "no order explains",
    bundle_is_applied_to_its_first_table: r"[STUV]2?\[\d\]",
    worker_reads_before_all_have_reduced: "exactly the earlier pushes|no step explains",
    barrier_does_not_veto_the_vote: "hangs in silence",
    result_is_not_copied_out: "exactly the earlier pushes",
    member_goes_on_before_it_has_reduced: "exactly the earlier pushes|no step explains",
    push_ignores_checkpoint: "while it was being saved|part of a push",
    save_overtakes_push: "part of a push",
    inactive_worker_vetoes_only_once: "hangs in silence",
    counter_is_stored_before_the_proposal: "hangs in silence|no step explains|exactly the earlier",
    counter_is_stored_before_the_data: "after the store that vouches for it",
    data_is_written_between_two_stores_of_the_counter: "after the store that vouches for it",
    data_is_written_between_the_counter_and_another_cell: "after the store that vouches for it",
    ring_slot_is_reused_too_soon: "no step explains|gave worker",
    data_of_lost_vote_is_believed: "hangs in silence|no step explains",
    data_of_lost_vote_is_overwritten: "an array changed while",
    different_calls_win_a_vote: "no step explains|before what it must wait for",
    replay_begins_again_when_handed_over: "hangs in silence|no step explains|exactly the earlier",
    undecided_call_vetoes_only_once: "hangs in silence",
    worker_stays_absent_after_its_barrier: "before what it must wait for",
    barrier_overtakes_average: "an average gave|was told",
    turn_is_posted_before_its_kernels_end: "an average gave|exactly the earlier",
    host_reads_a_bucket_that_is_on_its_way: "an average gave|exactly the earlier",
    host_step_begins_from_old_values: "no step explains|exactly the earlier",
    writer_ignores_pins: "is mixed|an array changed while",
    ticket_is_given_twice: "were given",
    step_closes_during_a_snapshot: "of no one step",
    barrier_waits_for_an_observers_snapshot: "frozen observers hold",
    average_in_a_circle_goes_unnoticed: "hangs in silence",
    save_is_never_put_off: "hangs in silence",
    save_takes_workers_at_different_passes: "at different passes",
    replay_is_not_counted_as_a_step: "hangs in silence|before what it must wait for",
}
# These need a rare job and a rare order, so each has a small job's program and mode.
_RARE = {
    barrier_overtakes_push: ("barrier", "async"),
    clock_overtakes_row_pushes: ("old rows", "stale"),
    request_overtakes_rate_change: ("new rate", "async"),
    push_ignores_checkpoint: ("saved push", "async"),
    save_overtakes_push: ("saved push", "async"),
}
_SYNC = jobs_with.mode("sync")
_BETWEEN_GROUPS = _SYNC, jobs_with.three_groups
_IN_ONE_GROUP = _SYNC, jobs_with.one_group, jobs_with.no_servers
_IN_OUTBOXES = _SYNC, jobs_with.one_group, jobs_with.row_pushed_by(1)
# The jobs in which a bug shows best. Others are skipped.
_JOBS = {
    missing_candidate_counts_as_zero: [_SYNC, jobs_with.extremes],
    last_candidate_wins: [jobs_with.mode("async"), jobs_with.extremes],
    save_holds_back_an_overlapped_step: [_SYNC, jobs_with.op("merge")],
    barrier_overtakes_last_step: _BETWEEN_GROUPS,
    staleness_is_off_by_one: [jobs_with.mode("stale"), jobs_with.three_groups],
    result_is_not_copied_out: _BETWEEN_GROUPS,
    data_of_lost_vote_is_believed: _BETWEEN_GROUPS,
    data_of_lost_vote_is_overwritten: _BETWEEN_GROUPS,
    member_goes_on_before_it_has_reduced: _BETWEEN_GROUPS,
    sum_follows_placement: _BETWEEN_GROUPS,
    server_answers_before_its_step_has_closed: _BETWEEN_GROUPS,
    rows_are_summed_in_order_of_arrival: [_SYNC, jobs_with.row_pushed_by(3)],
    rule_runs_once_for_each_worker: [_SYNC, jobs_with.row_pushed_by(2, rule=True)],
    counter_is_stored_before_the_proposal: _IN_ONE_GROUP,
    counter_is_stored_before_the_data: _IN_ONE_GROUP,
    data_is_written_between_two_stores_of_the_counter: _IN_ONE_GROUP,
    data_is_written_between_the_counter_and_another_cell: _IN_ONE_GROUP,
    inactive_worker_vetoes_only_once: _IN_ONE_GROUP,
    worker_reads_before_all_have_reduced: _IN_ONE_GROUP,
    barrier_does_not_veto_the_vote: _IN_ONE_GROUP,
    turn_is_posted_before_its_kernels_end: [jobs_with.devices],
    host_reads_a_bucket_that_is_on_its_way: [jobs_with.devices],
    host_step_begins_from_old_values: [jobs_with.devices],
    writer_ignores_pins: [jobs_with.observers],
    ticket_is_given_twice: [jobs_with.op("tasks")],
    step_closes_during_a_snapshot: [jobs_with.observers],
    barrier_waits_for_an_observers_snapshot: [jobs_with.observers],
    outbox_is_not_emptied: _IN_OUTBOXES,
    outbox_is_reused_before_its_step_is_applied: _IN_OUTBOXES,
    table_is_used_before_it_is_filled: [jobs_with.table("array"), jobs_with.three_groups],
    grown_index_is_not_followed: [jobs_with.table("open"), jobs_with.one_group],
    open_shard_grows_without_lock: [jobs_with.table("open")],
    delete_does_not_wait_for_the_steps_end: [jobs_with.policy],
    put_cancels_no_push: [jobs_with.push_after_a_put],
    key_counts_once_for_a_step: [jobs_with.policy],
    new_key_inherits_the_evicted_row: [jobs_with.policy],
    different_calls_meet: [jobs_with.error("MismatchError")],
    different_calls_win_a_vote: _IN_ONE_GROUP,
    circle_of_waits_goes_unnoticed: [jobs_with.error("DeadlockError")],
    average_in_a_circle_goes_unnoticed: [jobs_with.op("average"), jobs_with.error("DeadlockError")],
    worker_stays_absent_after_its_barrier: [jobs_with.average_after_a_barrier],
    barrier_overtakes_average: [jobs_with.op("linger")],
    undecided_call_vetoes_only_once: [jobs_with.op("average")],
    save_is_never_put_off: [jobs_with.op("gap")],
    save_takes_workers_at_different_passes: [_SYNC, jobs_with.op("gap")],
    replay_is_not_counted_as_a_step: [_SYNC, jobs_with.steps_in_a_loop],
}


def seeds_for(plant):
    return jobs_with.seeds_of_jobs(jobs_with.no_deaths, *_JOBS.get(plant, ()))


@pytest.mark.parametrize("plant", [plant for plant in BUGS if plant not in _RARE])
def test_seeds_catch_the_bug_and_replay_it(plant, monkeypatch):
    plant(monkeypatch)
    seed, order, message = catch(plant.__name__, BUGS[plant], seeds_for(plant))
    assert f"replay {seed}" in message
    with pytest.raises(Violation) as replay:
        run_seed(seed, lambda line: None, order)
    assert str(replay.value) == message

    monkeypatch.undo()
    run_seed(seed, order=order)


@pytest.mark.parametrize(
    ("plant", "job"),
    [
        (circle_of_waits_goes_unnoticed, SmallJob("circle", "2 workers, 2 hosts", "sync")),
        (
            server_answers_before_its_step_has_closed,
            SmallJob("rows", "2 workers, 2 servers", "sync"),
        ),
        (request_overtakes_rate_change, SmallJob("new rate", "2 workers, 2 servers", "async")),
    ],
)
def test_exploration_catches_the_bug_and_shows_the_way_there(plant, job, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=BUGS[plant]) as caught:
        explore(job.scenario())
    assert "<- rank" in str(caught.value)


@pytest.mark.parametrize("plant", _RARE)
def test_schedules_of_a_small_job_catch_the_bug(plant, monkeypatch):
    program, mode = _RARE[plant]
    job = SmallJob(program, "2 workers, 2 servers", mode).scenario()
    plant(monkeypatch)
    with pytest.raises(Violation, match=BUGS[plant]), simulating():
        for seed in range(3000):
            run_schedule(World(job), random.Random(seed))
