"""One rank's side of a job's checkpoints: when one is due, and the thread that does the work."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from psvar._checkpoint import loop_state, source
from psvar._checkpoint.held_back import HeldBack
from psvar._checkpoint.io_group import Dismissed, IoGroup
from psvar._checkpoint.loading import Load
from psvar._checkpoint.local_shards import LocalShard, local_shards, names_with_nan
from psvar._checkpoint.loop_series import MOST_FAILURES, LoopSeries
from psvar._checkpoint.loop_state import EXTRA_PREFIX, STATE_PREFIX, Snapshot, own_prefix
from psvar._checkpoint.manifest import DamagedError, Manifest
from psvar._checkpoint.requests import LoadRequest, LoopRequest, Outcome, SaveRequest
from psvar._checkpoint.saving import Behind, Contents, Save
from psvar._checkpoint.shard_files import as_loaded
from psvar._checkpoint.stop_signals import StopSignals
from psvar._data.messages import Note
from psvar._data.network import Buffer
from psvar._data.store import Store
from psvar._engine.interfaces import Checkpoints
from psvar._errors import PREEMPTED_STATUS, CheckpointError
from psvar._protocol.messages import BeginCheckpoint, BeginLoop, LoopSave
from psvar._runtime import process

Shards = Mapping[str, LocalShard]


class CheckpointManager(Checkpoints):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self.outcome = Outcome()  # of the last task that was asked for
        self.snapshot: Snapshot | None = None  # of this rank's worker, for a save by hand
        self.loop: LoopSeries | None = None  # the resumable one that has begun last
        self._store = store
        self._membership = store.membership
        self._id = store.membership.worker_id.get(store.rank)
        self._io = IoGroup(store.rank, store.membership, self.outbox)
        self._thread: threading.Thread | None = None
        self._crash: Exception | None = None
        self._signals = StopSignals(saves=not store.membership.is_observer(store.rank))
        self.listen_for_signal = self._signals.listen
        self._is_released = False  # whether the job goes on, although the thread may not have ended

    @property
    def doing(self) -> str:
        is_busy = self._thread and self._thread.is_alive() and not self._io.is_waiting
        return f"waiting for the disk, to {self._io.task}" if is_busy else ""

    def loop_save_is_late(self) -> bool:
        assert self.loop
        is_old = time.monotonic() - self.loop.saved_at >= self.loop.plan.seconds
        return self._signals.have_come or (is_old and not self.is_writing)

    @property
    def is_writing(self) -> bool:
        if not self._is_released:
            return False
        return bool((self._thread and self._thread.is_alive()) or self.outbox or self._crash)

    def end_loop(self) -> None:
        if self.loop and not self.is_writing:
            self.loop.close()

    def forget(self, rank: int) -> None:
        self._io.deliver(rank, Note("lost", None))

    def start(self, task: object, begin: BeginCheckpoint) -> None:
        if isinstance(task, BeginLoop):
            self.listen_for_signal()  # on a dedicated server, which runs no script
        declared = (
            self.loop.declared if self.loop and isinstance(task, LoopSave) else begin.declared
        )
        shards, self._is_released = local_shards(self._store, declared), False
        self._thread = threading.Thread(
            target=self._work, args=(task, begin, shards), name="psvar checkpoint", daemon=True
        )
        self._thread.start()

    def on_message(self, sender: int, message: Any, buffers: Sequence[Buffer]) -> None:
        self._io.deliver(sender, message, buffers)

    def poll(self) -> bool:
        if self._crash and self._is_released:
            raise self._crash
        has_moved, self._io.has_moved = self._io.has_moved, False
        return has_moved

    def is_done(self) -> bool:
        if self._thread and self._thread.is_alive() and not self._is_released:
            return False
        if self._crash:
            raise self._crash
        return True

    def close(self) -> None:
        if self._thread and self._is_released and self._store.membership.size == 1:
            self._thread.join()  # even after a failure, as it needs no other rank
        self._io.dismiss()
        if self.loop:
            self.loop.close()
        self._signals.close()

    @property
    def stop_is_wanted(self) -> bool:
        return self._signals.have_come and bool(self.loop)

    def _work(self, task: object, begin: BeginCheckpoint, shards: Shards) -> None:
        try:
            if isinstance(task, LoopSave):
                self._save_loop(task, begin, shards)
            else:
                self.outcome = self._carry_out(task, begin, shards)
        except Dismissed:
            pass
        except Exception as error:
            self._crash = error

    def _carry_out(self, task: object, begin: BeginCheckpoint, shards: Shards) -> Outcome:
        load = Load(self._io, self._membership.servers, shards)
        try:
            if isinstance(task, BeginLoop):
                return self._begin_loop(load, task.request, begin, shards)
            if isinstance(task, LoadRequest):
                return self._load(
                    load, self._io.decide(lambda: source.find(task.path)), task, begin
                )
            assert isinstance(task, SaveRequest)
            clock = self.first_step + begin.clock
            contents = Contents(clock, (clock,) * len(begin.positions), clock, self.snapshot)
            self._retrying(
                lambda: Save(self._io, self._membership, shards, task.path, contents).run()
            )
            return Outcome()
        except CheckpointError as error:
            return Outcome(error.with_traceback(None), load.has_changed_values)

    # Saving

    def _retrying(self, save: Callable[[], None]) -> None:
        """If a worker was lost in it. Not behind the training, where the state has changed."""
        lost = len(self._io.lost)
        try:
            save()
        except CheckpointError:
            may_retry = self._membership.min_workers and not self._is_released
            if not (may_retry and self._io.decide(lambda: len(self._io.lost) > lost)):
                raise
            self._retrying(save)

    def _save_loop(self, task: LoopSave, begin: BeginCheckpoint, shards: Shards) -> None:
        loop, own = self.loop, self._id or 0
        assert loop is not None
        loop.note_begun(task, own)
        # A save on a signal ends the job only once the workers are at one position.
        stops = begin.stop and len(set(task.running)) <= 1
        must_succeed = stops or not task.running or loop.failures + 1 >= MOST_FAILURES
        must_wait = must_succeed or begin.stop or any(task.are_finished) or not loop.plan.background
        path, held_back = loop.path_for(task), list(HeldBack(self._store, shards).tensors())
        clock = self.first_step + begin.clock
        contents = Contents(task.step, task.positions, clock, loop.snapshot, held_back)
        behind = None if must_wait else Behind(self._has_room, self._release)
        try:
            self._retrying(
                lambda: Save(self._io, self._membership, shards, path, contents).run(loop, behind)
            )
        except CheckpointError as error:
            loop.failures += 1
            if must_succeed:
                which = (
                    f"{loop.failures} saves in a row have"
                    if task.running and not stops
                    else "the loop's last save has"
                )
                loop.error, self._signals.have_come = f"{which} failed: {error}", False
            else:
                self._say(f"step {task.step} was NOT saved, and the job goes on: {error}")
        else:
            loop.saved_position, loop.failures, self.ends_job = task.positions[own], 0, stops
            if stops:
                self._say(f"saved {path}, as asked. Exiting with status {PREEMPTED_STATUS}.")
        loop.saved_at = time.monotonic()
        if not task.running or self.ends_job:
            loop.has_saved_end = True
            loop.close()

    def _has_room(self, sizes: Mapping[int, int]) -> bool:
        """For twice the copies of all ranks on this host, as they all copy now."""
        store, host_of = self._store, self._membership.host_of
        nbytes = sum(n for rank, n in sizes.items() if host_of[rank] == host_of[store.rank])
        return 2 * nbytes < store.allocator.memory.available()

    def _release(self) -> None:
        self._is_released = True

    # Loading

    def _load(
        self,
        load: Load,
        path: Path,
        request: LoadRequest,
        begin: BeginCheckpoint,
        loop: LoopSeries | None = None,
        more_prefixes: Sequence[str] = (),
    ) -> Outcome:
        workers = len(self._membership.workers)

        def misfits(saved: Manifest) -> Iterator[str]:
            if loop:
                loop.refuse_new_nan(saved)
            if request.strict:
                yield from loop_state.misfits(saved.loop, request, workers, bool(loop))

        saved = load.run(path, request.strict, misfits)
        prefixes = [*more_prefixes]
        if (me := self._id) is not None:
            prefixes += [EXTRA_PREFIX, *[STATE_PREFIX] * bool(request.state_names)]
            if len(saved.worker_steps) == workers:
                prefixes += [own_prefix(me)] * bool(
                    loop or request.state_names or request.local_names
                )
            elif loop:
                old = len(saved.worker_steps)
                prefixes += [own_prefix(me % old) + part for part in ("iterable/", "generators/")]
                prefixes += [f"{own_prefix(each)}unsynced/" for each in range(me, old, workers)]
        arrays = loop_state.read_arrays(self._io, source.Source(path, saved), prefixes)
        self.first_step = (saved.loop.clock if saved.loop else saved.step) - begin.clock
        return Outcome(None, True, saved, arrays)

    def _begin_loop(
        self, load: Load, plan: LoopRequest, begin: BeginCheckpoint, shards: Shards
    ) -> Outcome:
        if self.loop:
            self.loop.close()
        io, held_back = self._io, HeldBack(self._store, shards)
        self.loop, loop, position = None, LoopSeries(plan, begin.declared), 0
        io.task = f"keep checkpoints in {loop.path}"
        try:
            path, outcome = self._load_newest(
                loop,
                lambda path: self._load(load, path, plan.load, begin, loop, [held_back.prefix]),
            )
            self.held_back, with_nan = io.stage(
                lambda: (held_back.restore(outcome.arrays), names_with_nan(shards)), _united
            )
            if path and outcome.manifest:
                position = outcome.manifest.position_of(self._id or 0, len(begin.positions))
                loop.note_files(path, outcome.manifest)
                loop.written = as_loaded(shards, outcome.manifest, with_nan)
        except BaseException:
            loop.close()
            raise
        loop.note_start(path, with_nan, position)
        self.loop = loop
        if io.leads:
            text = self._start_in_words(path or loop.path, outcome.manifest)
            print(f"psvar: {text}\n", end="", file=sys.stderr, flush=True)
        return outcome

    def _load_newest(
        self, loop: LoopSeries, load: Callable[[Path], Outcome]
    ) -> tuple[Path | None, Outcome]:
        paths = self._io.decide(loop.open)
        for path, older in zip(paths, [*paths[1:], None], strict=False):
            try:
                return path, load(path)
            except DamagedError as error:
                if older is None:
                    raise CheckpointError(
                        f"{error} No other checkpoint in {loop.path} is whole. To start afresh, "
                        "move that folder away."
                    ) from None
                loop.damaged.add(path)
                self._say(f"{error} Using {older} instead.")
        return None, Outcome()

    def _start_in_words(self, path: Path, saved: Manifest | None) -> str:
        where = f"{path} on {self._membership.host_of[self._io.rank]}"
        if saved is None:
            return f"the loop starts afresh, as {where} has no checkpoint."
        old, new = len(saved.worker_steps), len(self._membership.workers)
        position = saved.step if old == new else saved.position_of(0, new)
        text = f"the loop resumes after {position} iterations, from {where}."
        if old == new:
            return text
        lead = (max(saved.worker_steps) - position) * bool(saved.loop)
        ahead = f" Some were up to {lead} further." * bool(lead)
        has_local = saved.loop and any(worker.local for worker in saved.loop.workers)
        dropped = ", whose local= entries are left out" if has_local else ""
        return f"{text} It was saved by {old} worker(s){dropped}.{ahead}"

    def _say(self, text: str) -> None:
        if self._io.leads:
            process.warn(text)


def _united(told: Mapping[int, tuple[int, set[str]]]) -> tuple[int, set[str]]:
    mask, names = 0, set[str]()
    for its_mask, its_names in told.values():
        mask, names = mask | its_mask, names | its_names
    return mask, names
