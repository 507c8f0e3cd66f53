"""Moves one step's pushes into the shards, and the new values to every island.

For each parcel, each island's relay sums the island's pushes and sends them to the parcel's
server. The server adds the islands' sums in the order of the tree, and answers with the new
values. An answer is the credit for the next parcel. Both sides derive the list of parcels from
the step's groups, and go through it in order, so the messages need no addresses.

A compressed mean is divided before it travels, as what is held back may join a step with
another total weight.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from psvar._node.context import Context
from psvar._protocol.messages import Group, Partial, Push, Values
from psvar._protocol.placement import WINDOW, Span
from psvar._store import kernels
from psvar._store.bank import Bank
from psvar._store.dtypes import Array
from psvar._transport.base import Buffer

# A parcel's spans, this island's pushers of it with their weights, and the job's total weight.
_Task = tuple[tuple[Span, ...], list[tuple[int, float]], float]


class Fold:
    def __init__(self, context: Context, on_done: Callable[[], None]) -> None:
        layout, rank, island = context.layout, context.rank, context.island
        self._context = context
        self._banks = context.store.banks
        self._on_done = on_done
        self._active = False
        self._in_full = False

        # Each island starts with another server, so that they do not all crowd the same link.
        in_turn = sorted(layout.servers, key=lambda owner: (owner - rank) % layout.size)
        has_workers = island in layout.worker_islands
        relayed = [
            owner
            for owner in in_turn
            if has_workers and owner not in island and layout.relay(island, owner) == rank
        ]
        self._unsent: dict[int, deque[_Task]] = {owner: deque() for owner in relayed}
        self._unanswered: dict[int, deque[_Task]] = {owner: deque() for owner in relayed}
        self._outstanding = 0
        # More than keeps the link busy would only let some servers' chunks fall behind.
        self._window = max(WINDOW // max(len(relayed), 1), 2)

        self._own: deque[_Task] = deque()
        senders = layout.worker_islands if rank in layout.servers else []
        # A partial may come before this rank has heard that the step closes.
        self._partials: dict[int, deque[Sequence[Buffer]]] = {
            layout.relay(other, rank): deque() for other in senders if other != island
        }
        context.handle({Partial: self._on_partial, Values: self._on_values})

    def begin(self, groups: Sequence[Group], pushes: Sequence[Push], in_full: bool) -> None:
        """`in_full` sends all that compression has held back, in both directions."""
        self._in_full = in_full
        directory = self._context.directory
        queues = {**self._unsent, self._context.rank: self._own}
        for mask, weight in groups:
            pushers = [(rank, share) for rank, pushed, share in pushes if pushed & mask]
            for owner, parcels in directory.parcels(mask & ~directory.tree_mask).items():
                if owner in queues:
                    queues[owner].extend((parcel.spans, pushers, weight) for parcel in parcels)
                    self._outstanding += len(parcels)
        self._active = True
        for _ in range(self._window):
            for owner in self._unsent:
                self._send_next(owner)
        self._fold_what_is_here()

    def _send_next(self, owner: int) -> None:
        if not self._unsent[owner]:
            return
        spans, pushers, weight = task = self._unsent[owner].popleft()
        self._unanswered[owner].append(task)
        # An island that has stopped pushing, as its workers have left, sends what it owes in full.
        has_sums = pushers or any(map(self._owes, spans))
        sums = [self._partial(span, pushers, weight) for span in spans if has_sums]
        self._context.send(owner, Partial(), sums)

    def _partial(self, span: Span, pushers: list[tuple[int, float]], weight: float) -> Array:
        segment, start, stop = span
        bank = self._banks[segment]
        total = self._island_sum(bank, pushers, start, np.empty(stop - start, bank.sum_dtype))
        if not bank.feedback or not (pushers or self._owes(span)):
            return total
        return bank.feedback.push(start, total / weight if bank.mean else total, not pushers)

    def _owes(self, span: Span) -> bool:
        """What is owed to an optimizer with state waits for its next update."""
        bank, start = self._banks[span[0]], span[1]
        if bank.feedback is None or bank.feedback.unsent(start) is None:
            return False
        return not self._in_full or bank.update_at(start).is_linear

    @staticmethod
    def _island_sum(bank: Bank, pushers: list[tuple[int, float]], start: int, out: Array) -> Array:
        if pushers:
            return bank.staged_sum(pushers, start, start + len(out), out)
        out.fill(0)
        return out

    def _on_values(self, owner: int, _message: Values, values: Sequence[Buffer]) -> None:
        self._send_next(owner)
        spans, _, _ = self._unanswered[owner].popleft()
        for (segment, start, stop), buffer in zip(spans, values, strict=True):
            self._banks[segment].mirror(start, stop, buffer)
        self._outstanding -= 1
        self._end_if_done()

    def _on_partial(self, relay: int, _message: Partial, sums: Sequence[Buffer]) -> None:
        self._partials[relay].append(sums)
        self._fold_what_is_here()

    def _fold_what_is_here(self) -> None:
        while self._own and all(self._partials.values()):
            self._fold(*self._own.popleft())
            self._outstanding -= 1
        self._end_if_done()

    def _fold(self, spans: Sequence[Span], pushers: list[tuple[int, float]], weight: float) -> None:
        context = self._context
        island_of = context.layout.island
        received = {island_of[relay][0]: queue.popleft() for relay, queue in self._partials.items()}
        answer = []
        for place, (segment, start, stop) in enumerate(spans):
            bank = self._banks[segment]
            sums: dict[int, Array] = {
                leader: bank.received(buffers[place], stop - start, bank.sum_dtype)
                for leader, buffers in received.items()
                if buffers
            }
            if pushers or self._in_full:
                own = self._island_sum(bank, pushers, start, bank.scratch(stop - start))
                sums[context.island[0]] = own / weight if bank.feedback and bank.mean else own
            total = self._subtree_sum(context.layout.coordinator, sums)
            assert total is not None
            answer.append(self._apply(bank, start, total, weight))
        for relay in self._partials:
            context.send(relay, Values(), answer)
        for segment, start, stop in spans:
            self._banks[segment].write_back(start, stop)

    def _apply(self, bank: Bank, start: int, total: Array, weight: float) -> Array:
        """Returns what to send to the other islands."""
        stop = start + len(total)
        values = bank.values[start:stop]
        if not bank.feedback:
            bank.apply(start, stop, total, weight)
            return values
        published = bank.feedback.reveal(start, values)
        if not self._in_full or bank.update_at(start).is_linear:
            bank.apply(start, stop, total, 1, counts=not self._in_full)
        may_lag = bank.is_published[start] and self._partials and not self._in_full
        bank.is_published[start] = True
        return bank.feedback.publish(start, values, published) if may_lag else values

    def _subtree_sum(self, rank: int, sums: dict[int, Array]) -> Array | None:
        terms = [sums.pop(rank)] if rank in sums else []
        children = self._context.layout.children
        for child in children[rank] if sums else ():
            term = self._subtree_sum(child, sums) if children[child] else sums.pop(child, None)
            if term is not None:
                terms.append(term)
        if len(terms) < 2:
            return terms[0] if terms else None
        return kernels.add_up(terms, np.empty_like(terms[0]))

    def _end_if_done(self) -> None:
        if self._active and not self._outstanding:
            self._active = False
            self._on_done()
