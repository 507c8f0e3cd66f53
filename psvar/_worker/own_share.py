"""Plans a sync in sync mode, in which this rank's share of each large variable skips the stage.

That share is what the rank sums itself, as a server or a relay. It reads those chunks from the
user's array when their turn comes, and writes their result back while it is in the cache. On a
slow link, that work then hides behind the other chunks' transfer.
"""

import itertools
from collections.abc import Iterable, Iterator

from psvar._node.context import Context
from psvar._store import kernels
from psvar._store.bank import Bank
from psvar._store.dtypes import Array
from psvar._worker.replica import Replica


class OwnShare:
    """Holds only while the island's copy is each replica's last pull."""

    def __init__(self, context: Context, replicas: Iterable[Replica]) -> None:
        self._context = context
        self._staged: list[tuple[Array, Array, Array]] = []  # stage, user's array, island's copy
        self._unstaged: dict[Bank, dict[int, Array]] = {}
        for replica in replicas:
            self._staged += self._split(replica)

    def begin(self) -> None:
        kernels.write_changes(self._staged)
        for bank, chunks in self._unstaged.items():
            bank.unstaged = chunks

    def finish(self) -> None:
        """Once the step has closed."""
        for bank in self._unstaged:
            bank.unstaged = {}
        for _, value, shared in self._staged:
            value[...] = shared

    def abandon(self) -> None:
        """The user has the arrays back, but the step may still close for the other workers."""
        for bank, chunks in self._unstaged.items():
            bank.unstaged = {}
            for start, value in chunks.items():
                part = slice(start, start + len(value))
                kernels.write_change(bank.outgoing[part], value, bank.values[part])

    def _split(self, replica: Replica) -> Iterator[tuple[Array, Array, Array]]:
        """Notes the chunks of the own share, and yields the rest."""
        directory = self._context.directory
        placed = directory.variables[replica.number]
        segment, origin, _ = placed.span
        bank = self._context.store.banks[segment]
        is_plain = bank.dtype == bank.sum_dtype and not bank.feedback
        if not (is_plain and directory.is_large(placed.spec) and replica.value.flags.c_contiguous):
            yield replica.outgoing, replica.value, replica.shared
            return
        value, parcels = replica.value.reshape(-1), directory.parcels(1 << replica.number)
        for owner in filter(self._sums_for, parcels):
            chunks = self._unstaged.setdefault(bank, {})
            for _, start, stop in (span for parcel in parcels[owner] for span in parcel.spans):
                chunks[start] = value[start - origin : stop - origin]
        # Neighbours are staged as one, since a long copy bypasses the cache and is faster for it.
        for is_own, shards in itertools.groupby(placed.shards, lambda s: self._sums_for(s[0])):
            if not is_own:
                _, starts, stops = zip(*(span for _, span in shards), strict=True)
                first, end = starts[0], stops[-1]
                part = slice(first, end)
                yield bank.outgoing[part], value[first - origin : end - origin], bank.values[part]

    def _sums_for(self, owner: int) -> bool:
        island, layout = self._context.island, self._context.layout
        return self._context.rank == (owner if owner in island else layout.relay(island, owner))
