"""Warns, once each, of loops that run without an error but don't do what their author meant."""

import zlib
from pathlib import Path

import numpy as np

from psvar._api.checks import has_changed
from psvar._engine.local_copy import LocalCopy, Selection
from psvar._protocol import wording
from psvar._protocol.placement import numbers_in
from psvar._protocol.specs import Spec
from psvar._runtime import process, sites
from psvar._runtime.session import Session

_IN_PLACE = "`W = W - d` makes a plain array that is not shared: write `W -= d`."
_IDLE_SYNCS_BEFORE_WARNING = 5
# Looking for unchanged variables costs a pass over them, so later only a few syncs do it.
_FIRST_LOOKS, _SYNCS_BETWEEN_LOOKS = 16, 97


class Advice:
    def __init__(self, session: Session) -> None:
        self.looks_for_change = session.worker.id == 0  # in a job that may move nothing
        # Where a call that is no sync has ended a step, and the means that were pushed in it.
        self.hidden_step: tuple[str, int] | None = None
        self.refused_broadcasts: set[str] = set()  # their names
        self._session = session
        self._state = session.rank.worker
        self._given: set[str] = set()
        self._idle_syncs = self._bare_syncs = 0
        self._loop_paths: set[Path] = set()
        self._idle_bytes = 0

    # Syncs that move nothing

    def checksum_if_idle(self, selection: Selection) -> int | None:
        """Before a sync, while `looks_for_change`."""
        if self._state.bytes_pushed > self._idle_bytes or any(map(has_changed, selection.copies)):
            self.looks_for_change = False
        return _checksum(selection) if self.looks_for_change and selection.nbytes else None

    def after_idle_sync(self, selection: Selection, checksum: int) -> None:
        self._idle_syncs += 1
        self._idle_bytes = self._state.bytes_pushed
        if checksum != _checksum(selection):  # another worker has changed something
            self.looks_for_change = False
        elif self._idle_syncs == _IDLE_SYNCS_BEFORE_WARNING:
            self.looks_for_change = False
            process.warn(
                f"the first {self._idle_syncs} syncs found nothing changed, at {sites.caller()}. "
                f"If that is a surprise: {_IN_PLACE}"
            )

    def note_dropped(self, copy: LocalCopy) -> None:
        """The script has let go of this variable, after using it only as an operand."""
        if self._session.worker.id == 0 and not has_changed(copy):
            self.looks_for_change = False  # this says more than the warning of idle syncs
            process.warn(
                f"the sync at {sites.caller()} found nothing changed in {copy.spec.label}, which "
                f"seems to have been replaced. {_IN_PLACE}"
            )

    def unchanged_among(self, mask: int) -> int:
        """For a sync with no arguments: which of these this worker has left alone."""
        self._bare_syncs += 1
        if self._bare_syncs > _FIRST_LOOKS and self._bare_syncs % _SYNCS_BETWEEN_LOOKS:
            return 0
        copies = self._state.among(mask & ~self._state.pushed)
        return sum(1 << copy.number for copy in copies if not has_changed(copy))

    # Steps that the script does not know of

    def note_hidden_step(self, call: str, pushed: int) -> None:
        is_sync = self._session.options.mode == "sync"
        means = pushed & self._session.rank.store.directory.mean_mask if is_sync else 0
        if means and "weight" not in self._given:
            means |= self.hidden_step[1] if self.hidden_step else 0
            self.hidden_step = f"{call} at {sites.caller_name()}", means

    def note_sync(self, weight: float, barrier: bool) -> None:
        """While `hidden_step` is set."""
        assert self.hidden_step
        (where, means), self.hidden_step = self.hidden_step, None
        cure = (
            "Move that call behind the sync, or before the pushes (in PyTorch, backward). For "
            "logging, psvar.average ends no step."
        )
        if means and weight != 1:
            variables = self._session.rank.store.directory.variables
            labels = wording.some([variables[n].spec.label for n in numbers_in(means)], 3)
            self._warn_once(
                "weight",
                f"weight={weight:g} of the sync at {sites.caller_name()} does not apply to "
                f"{labels}: the {where} had already ended that step, with a weight of 1. {cure}",
            )

    def note_resumable(self, path: Path) -> None:
        if path in self._loop_paths:
            self._warn_once(
                "loop path",
                f"the loop at {sites.caller_name()} has the path of an earlier loop of this job, "
                "and so skips as many passes as that one has saved. Give each loop a path of its "
                "own, or make one loop over all epochs.",
            )
        self._loop_paths.add(path)

    def note_entry_left_behind(self, label: str) -> None:
        self._warn_once(
            f"left behind: {label}",
            f"{label} of the loop at {sites.caller_name()} holds what it held at the start. If "
            "the loop assigns a new tree to its variable, the checkpoints lack the training. Keep "
            'the tree in a dict of your own, and write model["params"] = new_params.',
        )

    def note_broadcast(self, name: str) -> None:
        """On the root, which alone sees a value that cannot be carried."""
        if name in self.refused_broadcasts and len(self._session.membership.workers) > 1:
            self._warn_once(
                "broadcast",
                f"the broadcast at {sites.caller_name()} follows one with its name that was "
                "refused on the root alone. The other workers take this value for the refused "
                "one. To skip a value, broadcast None in its place.",
            )

    def note_absent_from_gradients(self, count: int) -> None:
        self._warn_once(
            "absent",
            f"the average_gradients at {sites.caller_name()} goes on without {count} worker(s), "
            "which have left or wait in a barrier. Their models stay behind. To keep them equal, "
            "let them go on calling it with weight=0, and stepping, until all are done.",
        )

    def note_different_weights(self, name: str) -> None:
        self._warn_once(
            "weights",
            f"in the average_gradients at {sites.caller_name()}, the workers have different "
            f"weights, as in {name!r}, and their models will stay apart. Build them from one seed, "
            "or call model.load_state_dict(psvar.broadcast(model.state_dict())).",
        )

    def note_declaration(self, spec: Spec) -> None:
        is_in_loop = self._session.rank.protocol.passes.begun > 0
        if is_in_loop and self._session.worker.id == spec.root:
            process.warn(
                f"{spec.label} is declared within a resumable loop, at {sites.caller()}, so a "
                "restart could not load it. Declare it before."
            )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            self._session.warn_once(topic, text)


def _checksum(selection: Selection) -> int:
    checksum = 0
    for copy in selection.copies:
        checksum = zlib.crc32(np.ravel(copy.value).view(np.uint8).data, checksum)
    return checksum
