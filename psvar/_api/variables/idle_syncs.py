"""Warns once if a job's first syncs move nothing, which no right result needs."""

import zlib

import numpy as np

from psvar._engine.local_copy import Selection
from psvar._runtime import process, sites
from psvar._runtime.session import Session

_SYNCS_BEFORE_WARNING = 5


class IdleSyncs:
    def __init__(self, session: Session) -> None:
        self.is_looking = session.worker.id == 0
        self._count = self._bytes_pushed = 0

    def before_sync(self, session: Session, selection: Selection) -> int | None:
        """Returns a checksum of the variables if this worker has nothing for them."""
        has_pushed = session.rank.worker.bytes_pushed > self._bytes_pushed
        self.is_looking = not (has_pushed or any(copy.has_changed for copy in selection.copies))
        return _checksum(selection) if self.is_looking and selection.nbytes else None

    def after_sync(self, session: Session, selection: Selection, checksum: int) -> None:
        self._count += 1
        self._bytes_pushed = session.rank.worker.bytes_pushed
        self.is_looking = checksum == _checksum(selection)  # or another worker has a change
        if self.is_looking and self._count == _SYNCS_BEFORE_WARNING:
            self.is_looking = False
            process.warn(
                f"the first {self._count} syncs found nothing changed, at {sites.caller()}. psvar "
                "sees changes that are made in place, as by `w -= d`, and not `w = w - d`."
            )


def _checksum(selection: Selection) -> int:
    checksum = 0
    for copy in selection.copies:
        checksum = zlib.crc32(np.ravel(copy.value).view(np.uint8).data, checksum)
    return checksum
