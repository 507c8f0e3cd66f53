"""One rank's record of a resumable loop's checkpoints. The leader also keeps their folder."""

import contextlib
import os
import re
import tempfile
import time
import zlib
from pathlib import Path

from psvar._checkpoint import folder, lock, series, source
from psvar._checkpoint.loop_state import Snapshot
from psvar._checkpoint.manifest import Manifest
from psvar._checkpoint.requests import LoopRequest
from psvar._checkpoint.shard_files import MOST_GROWTH, Written
from psvar._errors import CheckpointError
from psvar._protocol import wording
from psvar._protocol.messages import LoopSave
from psvar._runtime import process
from psvar._transport import notices

MOST_FAILURES = 3  # in a row


def _host() -> str:
    return re.sub(r"[^\w.-]", "_", os.uname().nodename, flags=re.ASCII)  # as a notice may have it


class LoopSeries:
    def __init__(self, plan: LoopRequest, declared: int) -> None:
        self.plan = plan
        self.path = plan.load.path
        self.declared = declared  # before the loop: a restart could load no others
        self.snapshot: Snapshot | None = None  # of this rank's worker, for the next save
        self.saved_position: int | None = None  # of that worker, in the newest checkpoint
        self.saved_at = time.monotonic()
        self.has_saved_end = False  # whether a save has had all workers at the end of the loop
        self.failures = 0  # of the last saves
        self.error = ""  # that the workers are to raise
        self.damaged: set[Path] = set()
        self.written = Written()  # by this rank in the last save, if the next one may patch that
        self.newest: Path | None = None  # as saved or loaded
        self._its_files: set[str] = set()
        self._has_links = True  # whether the file system does
        self._loaded_step = 0
        self._own_at = self._furthest_at = 0  # the positions when a save last began
        self._held = contextlib.ExitStack()
        self._known: dict[int, Path] = {}  # by number, so that no save lists the folder
        # The last checkpoint with no new NaN, and the names that had one by then.
        self._sound: Path | None = None
        self._with_nan: set[str] = set()
        self._has_told_of_nan = False

    # On every rank

    def note_start(self, loaded: Path | None, with_nan: set[str], position: int) -> None:
        self._sound, self._loaded_step = loaded, series.step_of(loaded or self.path)
        self._with_nan, self.saved_at = with_nan, time.monotonic()
        self._own_at = self._furthest_at = position
        self.saved_position = position if loaded else None

    def is_due(self, position: int) -> bool:
        """The first worker to reach a multiple asks for the save. That one may have finished."""
        every = self.plan.every
        if not every or position % every:
            return False
        return position > self._furthest_at or position - self._own_at >= every

    def note_begun(self, task: LoopSave, worker: int) -> None:
        self._own_at, self._furthest_at = task.positions[worker], max(task.running, default=0)

    def path_for(self, task: LoopSave) -> Path:
        """The highest is the newest, also where a finished loop was ahead and others go on."""
        return series.path_of(self.path, max(task.step, self._loaded_step))

    def close(self) -> None:
        self.snapshot = None
        self._held.close()

    # On the leader

    def open(self) -> list[Path]:
        """Takes the folder for this job, and returns its checkpoints, the newest first."""
        if series.MEMBER.fullmatch(self.path.name):
            raise CheckpointError(
                f"{self.path} is one checkpoint of a series. Resume from {self.path.parent}."
            )
        folder.make_folder(self.path)
        with tempfile.TemporaryFile(dir=self.path):  # fails before any training
            pass
        self._held.enter_context(lock.locked(self.path, lock.OF_LOOP))
        self._known = series.clear_unfinished(self.path)
        if paths := source.newest_first(self.path):
            notices.send(notices.SAVED, self._mark + _host())
        else:
            self._refuse_other_folder()
        return paths

    @property
    def _mark(self) -> str:
        return f"{zlib.crc32(os.fsencode(self.path)):08x}-"

    def _refuse_other_folder(self) -> None:
        """On the same host, the script or its user has emptied the folder."""
        saves = os.environ.get(notices.EARLIER_SAVES, "").split(",")
        hosts = sorted(s.removeprefix(self._mark) for s in saves if s.startswith(self._mark))
        if hosts and _host() not in hosts:
            raise CheckpointError(
                f"{self.path} on {_host()} has no checkpoint, though {hosts[0]} had one, so the "
                "loop would lose its work. --elastic needs a folder that all hosts share: copy "
                f"that of {hosts[0]} to such a place, and resume from there."
            )

    def refuse_new_nan(self, saved: Manifest) -> None:
        if saved.before_nan and (sound := self.path / saved.before_nan).exists():
            raise CheckpointError(
                f"the newest checkpoint in {self.path} has a NaN that is new. The last "
                f"one without is {sound}. To go on from there, mend the cause and delete the later "
                "ones. To go on with the NaN, move that one away."
            )

    def note_files(self, path: Path, saved: Manifest) -> None:
        self.newest, self._its_files = path, {file.name for file in saved.files}

    def can_be_linked_to(self) -> bool:
        """Whether the last save is still there."""
        with contextlib.suppress(OSError):
            if self.newest and self._has_links:
                return self._its_files.issubset(os.listdir(self.newest))
        return False

    def make_room(self, share: float) -> None:
        """Before a save writes that share of a checkpoint: the disk holds at most three."""
        kept = sorted(self._known)
        if not (share + MOST_GROWTH > 2 == len(kept) == self.plan.keep):
            return
        older, newer = (self._known[number] for number in kept)
        with contextlib.suppress(OSError, CheckpointError):
            saved = source.read_manifest(older)
            has_patches = any(piece.patches for each in saved.entries for piece in each.pieces)
            if has_patches and newer == self._sound:
                folder.remove_checkpoint(self._known.pop(kept[0]))

    def commit(self, draft: folder.Draft, new: Manifest, with_nan: set[str]) -> bool:
        """Returns whether the next save may patch it. A patch could not tell that a NaN is gone."""
        path, sound, is_sound = draft.folder, self._sound, with_nan <= self._with_nan
        if sound and not (is_sound or sound in (path, self.path)):
            new = new._replace(before_nan=sound.name)
        if self.newest:
            self._has_links &= draft.take_over(self.newest, new.files)
        draft.commit(new)
        notices.send(notices.SAVED, self._mark + _host())
        self.note_files(path, new)
        with contextlib.suppress(OSError):
            self._prune(path, with_nan)
        return is_sound

    def _prune(self, path: Path, with_nan: set[str]) -> None:
        """After the save to this path. Later ones stay, and so does what a link leads to."""
        if with_nan <= self._with_nan:
            self._sound, self._with_nan, self._has_told_of_nan = path, with_nan, False
        elif not self._has_told_of_nan:
            self._has_told_of_nan = True
            names = wording.some(sorted(map(repr, with_nan - self._with_nan)), 3)
            kept = f" {self._sound} has none there, and is kept." if self._sound else ""
            process.warn(f"{path} has a NaN in {names}.{kept}")
        self._known[newest := series.step_of(path)] = path
        self.damaged.discard(path)
        older = sorted((number for number in self._known if number <= newest), reverse=True)
        damaged = {series.step_of(each) for each in self.damaged}.intersection(older)
        for number in [
            *damaged,
            *[each for each in older if each not in damaged][self.plan.keep :],
        ]:
            if self._known[number] != self._sound:
                with contextlib.suppress(OSError, CheckpointError):
                    folder.remove_checkpoint(self._known.pop(number))
