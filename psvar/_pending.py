"""A sync that runs while its worker computes."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psvar._job import Job


class PendingSync:
    """Made by `psvar.sync(wait=False)`."""

    __module__ = "psvar"

    def __init__(self, job: "Job") -> None:
        self._job = job
        self._is_merged = False

    def wait(self) -> None:
        """Merges the result into the variables, and keeps the local changes made meanwhile.

        The worker's next call that pushes, pulls or waits does the same first.
        """
        if not self._is_merged:
            self._job._merge()
