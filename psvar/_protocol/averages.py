"""The reductions that are no barrier and no step: `average`, and a process group's calls.

A blocking one is put to a vote (`votes.py`). Otherwise:

1. A worker offers its call (`Contribute`), and may go on to offer more.
2. A rank sends one `Offer` up, once each branch below it has offered its next call or is absent.
   A branch is absent from when it enters a barrier or leaves. Only numbers go on without it.
3. The coordinator sends `Combine` down, and each rank runs the exchange.

A worker waits for its own averages before it becomes absent. So every rank hears of all that it
has missed before the barrier ends, and all ranks count the averages alike.
"""

from collections import deque

from psvar._protocol import wording
from psvar._protocol.actions import RunAverage
from psvar._protocol.calls import Call, Path, clash, joint
from psvar._protocol.events import Contribute
from psvar._protocol.messages import Combine, Failure, Offer
from psvar._protocol.outbox import Outbox
from psvar._protocol.votes import Votes


class Averages:
    def __init__(self, out: Outbox, votes: Votes) -> None:
        self.passed = 0  # how many have been decided
        self.done = 0  # how many of those this rank has run
        self._out = out
        self._votes = votes
        self._group = out.membership.group_of[out.rank]
        self._offers = {rank: deque[Offer]() for rank in out.membership.worker_branches(out.rank)}
        self._offer_count = 0
        self._absent: set[int] = set()
        # For each offer that has gone up: this group's workers that count in it, with weights.
        self._sent: deque[tuple[tuple[int, float], ...]] = deque()
        self._exchanges: deque[int] = deque()  # those under way

    @property
    def is_running(self) -> bool:
        return self.done < self.passed

    def on_contribute(self, rank: int, event: Contribute) -> None:
        call, arrays, weight, _, site, path = event
        self.on_offer(rank, Offer(call, arrays, weight, 1 << rank, rank, site, path or Path.HOST))

    def on_offer(self, sender: int, offer: Offer) -> None:
        self._offers[sender].append(offer)
        self._offer_count += 1

    def on_absent(self, branch: int) -> None:
        self._absent.add(branch)

    def drop(self, branches: list[int]) -> None:
        for branch in branches:
            self._offer_count -= len(self._offers.pop(branch, ()))

    def on_release(self) -> None:
        self._absent.clear()

    def pass_on(self) -> None:
        out = self._out
        while self._offer_count and (offers := self._next_offers()):
            first, *others = offers.values()
            calls = [each.call for each in offers.values()]
            if pair := clash(calls):
                sides = ((first, *others)[calls.index(call)] for call in pair)
                out.send_to_all(self._mismatch(*sides))
                return
            call, arrays = joint(calls), max((each.arrays for each in offers.values()), key=len)
            present = sum(each.present for each in offers.values())
            is_short = out.parent is None and present.bit_count() < len(out.membership.workers)
            if is_short and call.needs_all and not self._may_lack(call, present, first.rank):
                return  # for ever: `deadlock.py` tells who is missing
            for rank in offers:
                self._offers[rank].popleft()
            self._offer_count -= len(offers)
            weight = first.weight
            for each in others:  # in the order of a vote's sum
                weight += each.weight
            own = ((rank, offers[rank].weight) for rank in self._group if rank in offers)
            self._sent.append(tuple(part for part in own if part[1]))
            # Every worker sums a share on the device, so none may be absent.
            path = Path.HOST if is_short else min(each.path for each in offers.values())
            if out.parent is None:
                number, weight = self._votes.number_for_decision, 0 if call.refusal else weight
                self.on_combine(out.rank, Combine(number, call, arrays, weight, present, path))
            else:
                out.send(
                    out.parent, Offer(call, arrays, weight, present, first.rank, first.site, path)
                )

    def on_combine(self, _parent: int, combine: Combine) -> None:
        out = self._out
        sent = self._sent.popleft() if self._sent else ()
        parts = tuple(part for part in sent if combine.present >> part[0] & 1)
        for leader in out.membership.child_leaders(out.rank):
            out.send(leader, combine)
        if out.rank == self._group[0]:
            combine = combine._replace(parts=parts)
            for member in self._group[1:]:
                out.send(member, combine)
        self._exchanges.append(combine.exchange)
        self._votes.on_decision(combine.exchange, Contribute)
        out.actions.append(RunAverage(combine))
        self.passed += 1

    def on_exchange_done(self, exchange: int) -> None:
        if self._exchanges and exchange == self._exchanges[0]:
            self._exchanges.popleft()
            self.done += 1

    def on_passed_by_vote(self) -> None:
        self.passed += 1
        self.done += 1

    def _may_lack(self, call: Call, present: int, speaker: int) -> bool:
        """An average goes on without lost workers. A process group's call fails the job."""
        out, workers = self._out, self._out.membership.workers
        if call.kind == "average":
            return all(present >> rank & 1 or rank in out.lost for rank in workers)
        if lost := out.lost.intersection(workers):
            who = wording.ranks(out.membership, lost)
            text = f"{call} needs all workers, but the job has lost {who}."
            out.send_to_all(Failure("Error", text, speaker))
        return False

    def _next_offers(self) -> dict[int, Offer]:
        """Each branch's next offer, or nothing if one is still to come."""
        offers = {rank: queue[0] for rank, queue in self._offers.items() if queue}
        return {} if self._offers.keys() - offers.keys() - self._absent else offers

    def _mismatch(self, first: Offer, other: Offer) -> Failure:
        describe = self._out.membership.describe
        sides = (
            f"{describe(offer.rank)} called {offer.call}{leaf} at {offer.site}"
            for offer, leaf in zip(
                (first, other), wording.first_difference(first.call, other.call), strict=True
            )
        )
        text = (
            f"{', but '.join(sides)}. These calls match in their order, so every worker must make "
            "the same ones, with the same name, op, structure, shapes and dtypes."
        )
        if first.call.kind == other.call.kind == "average":
            text += " Calls on different lines meet only if they pass the same name=."
        else:
            text += f" {wording.UNDER_DDP}"
        return Failure("MismatchError", text, other.rank)
