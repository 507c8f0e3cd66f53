"""One rank's side of a job's checkpoints: when one is due, and the thread that does the work."""

import functools
import signal
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from psvar._checkpoint import folder, series, source
from psvar._checkpoint.crew import Crew, Dismissed
from psvar._checkpoint.holdings import Holding, holdings_of
from psvar._checkpoint.loading import Load
from psvar._checkpoint.manifest import DamagedError
from psvar._checkpoint.requests import LoadRequest, Outcome, ResumeRequest, SaveRequest
from psvar._checkpoint.saving import Save
from psvar._errors import PREEMPTED_STATUS, CheckpointError
from psvar._node.node import Node
from psvar._node.pauses import Chores
from psvar._protocol.messages import Cut
from psvar._runtime import process


class Keeper(Chores):
    def __init__(self, node: Node) -> None:
        self.outcome = Outcome()  # of the last chore that was asked for
        self.first_step = 0  # the step that clock 0 stands for
        self._node = node
        self._servers = node.context.layout.servers
        self._crew = Crew(node.context)
        self._thread: threading.Thread | None = None
        self._crash: Exception | None = None
        self._ends_job = False
        self._is_signalled = False
        self._series: ResumeRequest | None = None
        self._damaged: set[Path] = set()
        # At the last save: the step of the worker that was furthest, and of this rank's.
        self._furthest_step = self._own_step = 0
        self._saved_at = 0.0
        self._previous_handler: Any = None

    @property
    def doing(self) -> str:
        is_busy = self._thread and self._thread.is_alive() and not self._crew.is_waiting
        return f"waiting for the disk, to {self._crew.task}" if is_busy else ""

    @property
    def keeps_series(self) -> bool:
        return self._series is not None

    def is_due(self, clock: int) -> bool:
        if (plan := self._series) is None:
            return False
        step = self.first_step + clock
        if plan.every and (
            step // plan.every > self._furthest_step // plan.every
            or step - self._own_step >= plan.every  # the furthest may have left
        ):
            return True
        return self.stop_is_wanted or time.monotonic() - self._saved_at >= plan.seconds

    def listen_for_signal(self) -> None:
        """Python lets only the main thread do this."""
        if self._previous_handler is None and threading.current_thread() is threading.main_thread():
            self._previous_handler = (
                signal.signal(signal.SIGUSR1, self._on_signal) or signal.SIG_DFL
            )

    def start(self, chore: object, cut: Cut) -> None:
        if isinstance(chore, ResumeRequest):
            self.listen_for_signal()  # on a dedicated server, which never calls resume
        holdings = holdings_of(self._node, cut.declared)
        self._thread = threading.Thread(
            target=self._work, args=(chore, cut, holdings), name="psvar checkpoint", daemon=True
        )
        self._thread.start()

    def poll(self) -> bool:
        return self._crew.carry()

    def is_done(self) -> bool:
        if self._thread and self._thread.is_alive():
            return False
        if self._crash:
            raise self._crash
        self._crew.carry()
        return True

    def finish(self) -> bool:
        return self._ends_job

    def close(self) -> None:
        self._crew.dismiss()
        # From here on the signal does nothing, rather than end a program that is nearly done.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGUSR1) == self._on_signal:
            was_fatal = self._previous_handler == signal.SIG_DFL
            signal.signal(
                signal.SIGUSR1, (lambda *_: None) if was_fatal else self._previous_handler
            )

    def _on_signal(self, number: int, frame: object) -> None:
        self._is_signalled = True
        if callable(self._previous_handler):
            self._previous_handler(number, frame)

    @property
    def stop_is_wanted(self) -> bool:
        return self._is_signalled and self.keeps_series

    def _work(self, chore: object, cut: Cut, holdings: Mapping[str, Holding]) -> None:
        try:
            if chore is None:
                self._save_periodically(cut, holdings)
            else:
                self.outcome = self._carry_out(chore, cut, holdings)
        except Dismissed:
            pass
        except Exception as error:
            self._crash = error

    def _carry_out(self, chore: object, cut: Cut, holdings: Mapping[str, Holding]) -> Outcome:
        load = Load(self._crew, self._servers, holdings)
        try:
            if isinstance(chore, SaveRequest):
                self._save(cut, holdings, chore.path, chore.extra)
                return Outcome()
            if isinstance(chore, LoadRequest):
                loaded = load.run(self._crew.decide(lambda: source.find(chore.path)), chore.strict)
                # A series' steps only grow, so that the highest is the newest.
                if not self.keeps_series:
                    self.first_step = loaded.step - cut.clock
                return Outcome(has_changed_values=True, extra=loaded.extra)
            assert isinstance(chore, ResumeRequest)
            self._furthest_step = self._own_step = step = self._load_newest(load, chore)
            self._series, self._saved_at = chore, time.monotonic()
            self.first_step = step - cut.clock
            return Outcome(has_changed_values=load.has_changed_values)
        except CheckpointError as error:
            return Outcome(str(error), load.has_changed_values)

    def _save(self, cut: Cut, holdings: Mapping[str, Holding], path: Path, extra: Any) -> None:
        steps = tuple(self.first_step + each.clock for each in cut.standings)
        save = Save(self._crew, self._servers, holdings, path)
        save.run(self.first_step + cut.clock, steps, extra)

    def _save_periodically(self, cut: Cut, holdings: Mapping[str, Holding]) -> None:
        assert self._series is not None
        step, plan = self.first_step + cut.clock, self._series
        path = series.path_of(plan.path, step)
        try:
            self._save(cut, holdings, path, None)
            self._damaged.discard(path)
            self._crew.decide(lambda: series.prune(plan.path, step, plan.keep, self._damaged))
        except CheckpointError as error:
            self._is_signalled &= not cut.stop
            self._say(f"step {step} was NOT saved, and the job goes on: {error}")
        else:
            self._ends_job = cut.stop
            if cut.stop:
                self._say(f"saved {path} after SIGUSR1. Exiting with status {PREEMPTED_STATUS}.")
        own = self._node.context.layout.worker_id.get(self._crew.rank, 0)
        self._own_step = self.first_step + max(cut.standings[own].clock, cut.clock)
        self._furthest_step = self.first_step + max(each.clock for each in cut.standings)
        self._saved_at = time.monotonic()

    def _load_newest(self, load: Load, plan: ResumeRequest) -> int:
        """Returns its step, or 0 if there is none."""
        self._crew.task = f"keep checkpoints in {plan.path}"
        paths = self._crew.decide(functools.partial(_candidates, plan.path))
        for path, older in zip(paths, [*paths[1:], None], strict=False):
            try:
                return load.run(path, plan.strict).step
            except DamagedError as error:
                if older is None:
                    raise CheckpointError(
                        f"{error} No other checkpoint in {plan.path} is whole. To start afresh, "
                        "move that folder away."
                    ) from None
                self._damaged.add(path)
                self._say(f"{error} Using {older} instead.")
        return 0

    def _say(self, text: str) -> None:
        if self._crew.leads:
            process.warn(text)


def _candidates(path: Path) -> list[Path]:
    """Also makes sure, before any training, that the folder can be written to."""
    if series.is_member(path):
        raise CheckpointError(f"{path} is one checkpoint of a series. Resume from {path.parent}.")
    folder.make_folder(path)
    with tempfile.TemporaryFile(dir=path):
        pass
    return source.newest_first(path)
