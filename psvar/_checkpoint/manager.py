"""One rank's side of a job's checkpoints: when one is due, and the thread that does the work."""

import functools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from psvar._checkpoint import folder, loop_state, nodes, series, source
from psvar._checkpoint.io_group import Dismissed, IoGroup
from psvar._checkpoint.loading import Load, Misfits
from psvar._checkpoint.local_shards import LocalShard, local_shards
from psvar._checkpoint.loop_series import LoopSeries, step_of
from psvar._checkpoint.loop_state import LoadedArrays
from psvar._checkpoint.manifest import DamagedError, Manifest
from psvar._checkpoint.requests import LoadRequest, LoopRequest, Outcome, ResumeRequest, SaveRequest
from psvar._checkpoint.saving import Behind, Save
from psvar._checkpoint.stop_signals import StopSignals
from psvar._data.messages import Note
from psvar._data.network import Buffer, Transport
from psvar._data.store import Store
from psvar._engine.interfaces import Checkpoints
from psvar._errors import PREEMPTED_STATUS, CheckpointError
from psvar._protocol.messages import BeginCheckpoint, BeginLoop, LoopSave
from psvar._runtime import process


class CheckpointManager(Checkpoints):
    def __init__(self, store: Store, transport: Transport) -> None:
        self.outcome = Outcome()  # of the last task that was asked for
        self.loop: LoopSeries | None = None  # the resumable one that has begun last
        self._store = store
        self._servers = store.membership.servers
        self._io = IoGroup(store.rank, store.membership, transport)
        self._thread: threading.Thread | None = None
        self._crash: Exception | None = None
        self._ends_job = False
        self._signals = StopSignals(saves=not store.membership.is_observer(store.rank))
        self.listen_for_signal = self._signals.listen
        self._is_released = False  # whether the job goes on, although the thread may not have ended
        self._damaged: set[Path] = set()
        self._saved_at = 0.0

    @property
    def doing(self) -> str:
        is_busy = self._thread and self._thread.is_alive() and not self._io.is_waiting
        return f"waiting for the disk, to {self._io.task}" if is_busy else ""

    def loop_save_is_late(self) -> bool:
        assert self.loop
        return self._signals.have_come or self._is_older_than(self.loop.plan.seconds)

    def _is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self._saved_at >= seconds and not self.is_writing

    @property
    def is_writing(self) -> bool:
        if not self._is_released:
            return False
        return bool((self._thread and self._thread.is_alive()) or self._io.has_notes or self._crash)

    def forget(self, rank: int) -> None:
        self._io.forget(rank)

    def start(self, task: object, begin: BeginCheckpoint) -> None:
        if isinstance(task, BeginLoop):
            self.listen_for_signal()  # on a dedicated server, which runs no script
        shards, self._is_released = local_shards(self._store, begin.declared), False
        self._thread = threading.Thread(
            target=self._work, args=(task, begin, shards), name="psvar checkpoint", daemon=True
        )
        self._thread.start()

    def on_note(self, sender: int, note: Note, buffers: Sequence[Buffer]) -> None:
        self._io.deliver(sender, note, buffers)

    def poll(self) -> bool:
        if self._crash and self._is_released:
            raise self._crash
        return self._io.carry()

    def is_done(self) -> bool:
        if self._thread and self._thread.is_alive() and not self._is_released:
            return False
        if self._crash:
            raise self._crash
        self._io.carry()
        return True

    @property
    def ends_job(self) -> bool:
        return self._ends_job

    def close(self) -> None:
        if self._thread and self._is_released and self._store.membership.size == 1:
            self._thread.join()  # even after a failure, as it needs no other rank
        self._io.dismiss()
        if self.loop:
            self.loop.snapshot = None
        self._signals.close()

    @property
    def stop_is_wanted(self) -> bool:
        return self._signals.have_come and bool(self.loop)

    def _work(self, task: object, begin: BeginCheckpoint, shards: Mapping[str, LocalShard]) -> None:
        try:
            if isinstance(task, LoopSave):
                self._save_loop(task, begin, shards)
            else:
                self.outcome = self._carry_out(task, begin, shards)
        except Dismissed:
            pass
        except Exception as error:
            self._crash = error

    def _carry_out(
        self, task: object, begin: BeginCheckpoint, shards: Mapping[str, LocalShard]
    ) -> Outcome:
        load = Load(self._io, self._servers, shards)
        try:
            if isinstance(task, SaveRequest):
                self._save(begin, shards, task.path, task.extra)
                return Outcome()
            if isinstance(task, LoadRequest):
                loaded = load.run(self._io.decide(lambda: source.find(task.path)), task.strict)
                self.first_step = _clock_of(loaded) - begin.clock
                return Outcome(
                    has_changed_values=True, extra=nodes.plain(loaded.extra, {}.__getitem__)
                )
            assert isinstance(task, BeginLoop)
            return self._begin_loop(load, task.request, begin)
        except CheckpointError as error:
            return Outcome(str(error), load.has_changed_values)

    def _save(
        self,
        begin: BeginCheckpoint,
        shards: Mapping[str, LocalShard],
        path: Path,
        extra: Any,
    ) -> None:
        steps = tuple(self.first_step + each.clock for each in begin.positions)
        save = Save(self._io, self._servers, shards, path)
        save.run(self.first_step + begin.clock, steps, {"type": "json", "value": extra})

    def _behind(self, plan: ResumeRequest, is_last: bool) -> Behind | None:
        def has_room(sizes: Mapping[int, int]) -> bool:
            """For twice the copies of all ranks on this host, as they all copy now."""
            store, host_of = self._store, self._store.membership.host_of
            nbytes = sum(n for rank, n in sizes.items() if host_of[rank] == host_of[store.rank])
            return 2 * nbytes < store.allocator.memory.available()

        def release() -> None:
            self._is_released = True

        return Behind(has_room, release) if plan.background and not is_last else None

    def _begin_loop(self, load: Load, request: LoopRequest, begin: BeginCheckpoint) -> Outcome:
        plan, rank, membership = request.plan, self._store.rank, self._store.membership
        workers, self.loop, outcome = membership.workers, None, Outcome()

        def misfits(saved: Manifest) -> Iterator[str]:
            yield from loop_state.misfits(saved.loop, request, len(workers)) if plan.strict else ()

        if newest := self._load_newest(load, plan, misfits):
            arrays = LoadedArrays(newest.manifest, membership.worker_id.get(rank), len(workers))
            arrays.fill(self._io, newest, workers)
            self.first_step = _clock_of(newest.manifest) - begin.clock
            outcome = Outcome(has_changed_values=True, manifest=newest.manifest, arrays=arrays)
        self.loop, self._saved_at = LoopSeries(plan, rank, membership, newest), time.monotonic()
        return outcome

    def _save_loop(
        self, task: LoopSave, begin: BeginCheckpoint, shards: Mapping[str, LocalShard]
    ) -> None:
        loop = self.loop
        assert loop is not None

        behind = self._behind(loop.plan, begin.stop or any(task.are_finished))

        def save(path: Path, task: LoopSave = task) -> None:
            contents = loop.contents(task, self.first_step + begin.clock)
            try:
                Save(self._io, self._servers, shards, path).run(
                    step_of(task), task.positions, None, contents, behind
                )
            except CheckpointError:
                # Behind the training, the state has changed by now, and a further save will come.
                may_retry = self._store.membership.min_workers and not behind
                again = may_retry and self._io.decide(lambda: loop.without(task, self._io.lost))
                if not again:
                    raise
                save(path, again)
            loop.note_saved(task)

        self._save_in_series(loop.plan, loop.folder_number(task), begin.stop, save)
        loop.note_tried(task)

    def _save_in_series(
        self, plan: ResumeRequest, step: int, stops: bool, save: Callable[[Path], None]
    ) -> None:
        path = series.path_of(plan.path, step)
        try:
            save(path)
            self._damaged.discard(path)
            self._io.decide(lambda: series.prune(plan.path, step, plan.keep, self._damaged))
        except CheckpointError as error:
            if stops:
                self._signals.have_come = False
            self._say(f"step {step} was NOT saved, and the job goes on: {error}")
        else:
            self._ends_job = stops
            if stops:
                then = f"Exiting with status {PREEMPTED_STATUS}."
                self._say(f"saved {path} after SIGUSR1 or SIGTERM. {then}")
        self._saved_at = time.monotonic()

    def _load_newest(
        self, load: Load, plan: ResumeRequest, misfits: Misfits
    ) -> source.Source | None:
        self._io.task = f"keep checkpoints in {plan.path}"
        paths = self._io.decide(functools.partial(_candidates, plan.path))
        for path, older in zip(paths, [*paths[1:], None], strict=False):
            try:
                return source.Source(path, load.run(path, plan.strict, misfits))
            except DamagedError as error:
                if older is None:
                    raise CheckpointError(
                        f"{error} No other checkpoint in {plan.path} is whole. To start afresh, "
                        "move that folder away."
                    ) from None
                self._damaged.add(path)
                self._say(f"{error} Using {older} instead.")
        return None

    def _say(self, text: str) -> None:
        if self._io.leads:
            process.warn(text)


def _clock_of(saved: Manifest) -> int:
    return saved.loop.clock if saved.loop else saved.step


def _candidates(path: Path) -> list[Path]:
    """Also makes sure, before any training, that the folder can be written to."""
    if series.is_member(path):
        raise CheckpointError(f"{path} is one checkpoint of a series. Resume from {path.parent}.")
    folder.make_folder(path)
    with tempfile.TemporaryFile(dir=path):
        pass
    return source.newest_first(path)
