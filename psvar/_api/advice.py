"""Warns, once each, of loops that run without an error but don't do what their author meant."""

from pathlib import Path

from psvar._protocol.specs import Spec
from psvar._runtime import process, sites
from psvar._runtime.session import Session


class Advice:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._given: set[str] = set()
        self._loop_paths: set[Path] = set()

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
