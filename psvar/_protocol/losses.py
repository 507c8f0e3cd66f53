"""Tells all ranks of a worker or observer that has died, in a job with `min_workers`.

Such a rank is a leaf of the tree, and only its parent acts on its death. `Lost` goes up and then
comes down, in order with all else on the tree. So a rank knows of every loss that came before a
decision, and each part of the protocol only has to look at the new view.
"""

from collections.abc import Collection

from psvar._protocol import wording
from psvar._protocol.actions import Warn
from psvar._protocol.messages import Failure, Lost
from psvar._protocol.options import Options
from psvar._protocol.outbox import Outbox
from psvar._protocol.topics import BATCHES


class Losses:
    def __init__(self, out: Outbox, options: Options, topics: Collection[str]) -> None:
        self._out = out
        # Steps without a lost worker's samples cannot be made up for, but a restart can undo them.
        self._redoes_batches = options.elastic and options.mode == "sync"
        self._topics = topics
        self._membership = out.membership
        self._missed = 0  # on the coordinator: the workers that were lost before they left

    def on_died(self, rank: int, had_left: bool) -> None:
        """As this rank's MPI has seen."""
        if rank in self._membership.dedicated:
            text = f"{self._membership.describe(rank)} has died, and its shards with it."
            self._out.to_self.append(Failure("StallError", text, self._out.rank))
        elif self._membership.parent[rank] == self._out.rank:
            self._out.to_self.append(Lost(rank, had_left))

    def on_lost(self, lost: Lost) -> None:
        """The coordinator says whether the job goes on."""
        out, membership = self._out, self._membership
        if out.parent is not None:
            return
        self._missed += lost.rank in membership.worker_id and not lost.had_left
        who, left = membership.describe(lost.rank), len(membership.workers) - self._missed
        has_batches = any(name.startswith(BATCHES) for name in self._topics)
        if self._missed and self._redoes_batches and has_batches:
            text = f"{who} is lost with its part of a batch. Going back to the last checkpoint."
        elif left < membership.min_workers:
            text = f"{who} is lost, which leaves {left} of min_workers={membership.min_workers}."
        else:
            out.actions.append(Warn(f"{who} is lost. The job goes on with {left} worker(s)."))
            return
        speaker = next(iter(out.view.workers), out.rank)
        out.send_to_all(Failure("Error", text, speaker, spoils_values=True))

    def on_finish(self) -> None:
        if self._out.lost and self._out.parent is None:
            lost = wording.ranks(self._membership, self._out.lost)
            self._out.actions.append(Warn(f"the job has ended. It lost {lost}."))
