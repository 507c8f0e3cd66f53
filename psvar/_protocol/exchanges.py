"""How the workers agree on an exchange: a step of sync mode, an average, or a barrier.

Where all make the same call, a vote settles it (`votes.py`), and this file only counts it. Else:

1. A worker offers its call. Each kind has a lane, in which calls match in their order.
2. A rank sends one `Offer` up, once each branch below it has offered its next call or is absent.
   A branch is absent while all its workers wait in a barrier. Leaving is a barrier without end.
3. The coordinator sends the `Decision` down, and every rank runs the exchange.

An offer of a barrier also vouches that all ranks below have run all earlier exchanges. So each
decision makes it void, and it is sent again. Ranks that only serve give an empty one.

A worker waits for its own averages before it becomes absent. So who takes part in an exchange
follows from the programs, and not from timing.
"""

import functools
from collections import deque
from typing import Any

from psvar._protocol import steps, wording
from psvar._protocol.actions import RunExchange
from psvar._protocol.calls import LEAVE, Errand, Kind, Path, clash, joint
from psvar._protocol.events import Contribute, EndStep, Enter, HeldBack, Leave, Proposal
from psvar._protocol.messages import Decision, Failure, Offer, Share, WorkersLeft
from psvar._protocol.outbox import Outbox
from psvar._protocol.placement import Directory
from psvar._protocol.votes import Votes

_ALL_ARRAYS = -1


class Lane:
    def __init__(self) -> None:
        self.decided = 0
        self.done = 0  # how many of those this rank has run
        self.offers: dict[int, deque[Offer]] = {}  # by branch, until their decision. None is empty.
        self.forwarded = 0  # how many of each branch's have gone up

    def take(self) -> dict[int, Offer]:
        """Each branch's oldest."""
        taken = {branch: queue.popleft() for branch, queue in self.offers.items()}
        self.offers = {branch: queue for branch, queue in self.offers.items() if queue}
        self.forwarded = max(self.forwarded - 1, 0)
        return taken


class Exchanges:
    def __init__(self, out: Outbox, directory: Directory, votes: Votes) -> None:
        self.lanes = self.steps, self.averages, self.barriers = Lane(), Lane(), Lane()  # by Kind
        self.running: deque[Decision] = deque()
        self.last_barrier = self._unanimous = Offer(Kind.BARRIER, present=out.view.worker_bits)
        self.clock = 0  # that of all workers after that barrier
        self.is_assigning = False  # between the two barriers of an `assign`
        self.held_back = 0  # the variables of which compression may have held something back
        self.has_begun_on_device = False  # whether a part of the next step is done there
        self._out = out
        self._directory = directory
        self._votes = votes
        self._group = out.membership.group_of[out.rank]
        self._is_observer = out.membership.is_observer(out.rank)
        self._last_decided = 0

    @property
    def has_offers(self) -> bool:
        return bool(self.steps.offers or self.averages.offers or self.barriers.offers)

    @property
    def is_stepping(self) -> bool:
        """Whether the shared values are changing."""
        return any(each.offer.kind is Kind.STEP for each in self.running)

    def has_left(self, branch: int) -> bool:
        return any(offer.call.kind == LEAVE.kind for offer in self.barriers.offers.get(branch, ()))

    # Offers

    def offer(self, call: Proposal | Leave) -> None:
        """That of this rank's worker."""
        rank = self._out.rank
        if isinstance(call, EndStep):
            offer = steps.offer(call, rank, self._directory)
        elif isinstance(call, Contribute):
            sets = ((_ALL_ARRAYS, call.weight),) if call.weight else ()
            path = call.path or Path.HOST
            offer = Offer(
                Kind.AVERAGE, call.call, 1 << rank, sets, call.arrays, path=path, site=call.site
            )
        elif isinstance(call, Enter):
            gives = call.arrays and call.call.root in (None, self._out.membership.worker_id[rank])
            sets = ((_ALL_ARRAYS, 1.0),) if gives else ()
            offer = Offer(
                Kind.BARRIER, call.call, 1 << rank, sets, call.arrays, call.value, call.clock
            )
        else:
            offer = Offer(Kind.BARRIER, LEAVE, 1 << rank)
        self.on_offer(rank, offer._replace(speaker=rank))

    def on_offer(self, branch: int, offer: Offer) -> None:
        lane = self.lanes[offer.kind]
        if lane is self.barriers:
            lane.offers.pop(branch, None)
            lane.forwarded = 0
        lane.offers.setdefault(branch, deque()).append(offer)

    def pass_on(self, is_held: bool, failure: Failure | None) -> None:
        """While the coordinator `is_held`, it decides only averages. A failed job can only end."""
        if self._votes.proposal or self._is_observer:  # a branch may be one vote ahead
            return
        lanes = [self.averages] if is_held else [self.averages, self.steps]
        for lane in () if failure else lanes:
            while lane.offers and (offers := self._next_offers(lane)):
                if not self._pass_on_sum(lane, offers):
                    break
            if self._out.to_self:  # a decision or a failure comes first
                return
        if not self.barriers.forwarded and (failure or not (is_held or self.running)):
            self._pass_on_barrier(failure)

    def _next_offers(self, lane: Lane) -> list[Offer]:
        """Those of the branches that are not absent, or none if one is still to come."""
        offers = []
        for branch in self._out.branches:
            if len(queue := lane.offers.get(branch, ())) > lane.forwarded:
                offers.append(queue[lane.forwarded])
            elif branch not in self.barriers.offers:
                return []
        return offers

    def _pass_on_sum(self, lane: Lane, offers: list[Offer]) -> bool:
        """Returns whether it has gone up."""
        out = self._out
        if pair := clash(calls := [offer.call for offer in offers]):
            out.send_to_all(self._mismatch(*(offers[calls.index(call)] for call in pair)))
            return False
        offer = _joined(offers)
        if out.parent is not None:
            lane.forwarded += 1
            out.send(out.parent, offer)
            return True
        verdict: Offer | Failure | None = offer
        if lane is self.steps:
            verdict = steps.judge(offer, out.membership, self._directory)
        elif offer.present.bit_count() < len(out.membership.workers):
            verdict = self._judge_short(offer)
        if isinstance(verdict, Offer):
            self._decide(verdict)
        elif verdict:
            out.send_to_all(verdict)
        return False

    def _judge_short(self, offer: Offer) -> Offer | Failure | None:
        """Of an average that lacks a worker. With None, `deadlock.py` tells who is missing."""
        view, call = self._out.view, offer.call
        if call.kind == "average":
            absent = [rank for rank in view.workers if not offer.present >> rank & 1]
            if not (call.needs_all and absent):
                return offer._replace(path=Path.HOST)  # on the device every worker sums a share
            if not call.refusal:
                return None
            # A refuser's wait does not show that the call has arrays, and it may be the only one.
            who = wording.ranks(view.membership, absent)
            text = f"{call} can never return without {who}, in a barrier or gone. {call.refusal}"
            return Failure("DeadlockError", text, offer.speaker)
        if view.has_all_workers:
            return None
        who = wording.ranks(view.membership, view.lost.intersection(view.membership.workers))
        return Failure(
            "Error", f"{call} needs all workers, but the job has lost {who}.", offer.speaker
        )

    def _pass_on_barrier(self, failure: Failure | None) -> None:
        out, lane = self._out, self.barriers
        if not all(map(lane.offers.__contains__, out.branches)):
            return
        offers = [lane.offers[branch][0] for branch in out.branches]
        if failure:
            if not all(map(self.has_left, out.branches)):
                return
            offer = Offer(Kind.BARRIER, LEAVE, value=failure)
        elif not all(map(self._has_caught_up, out.children)) or clash(o.call for o in offers):
            return  # Callers that differ tell the coordinator of their waits, and it names them.
        else:
            offer = _joined(offers) if offers else Offer(Kind.BARRIER, LEAVE)
        if out.parent is not None:
            lane.forwarded = 1
            out.send(out.parent, offer._replace(after=self._last_decided))
        elif self.held_back and not failure:
            self._decide(Offer(Kind.STEP, push_sets=((self.held_back, 1.0),)))
        elif offer.call.kind == LEAVE.kind:
            lane.forwarded = 1
            out.to_self.append(WorkersLeft())
        else:  # a lost worker may have been ahead of all
            self._decide(offer._replace(clock=max(offer.clock, self.steps.decided)))

    def _has_caught_up(self, child: int) -> bool:
        return any(o.after == self._last_decided for o in self.barriers.offers.get(child, ()))

    def _mismatch(self, first: Offer, other: Offer) -> Failure:
        describe = self._out.membership.describe
        sides = (
            f"{describe(offer.speaker)} called {offer.call}{leaf} at {offer.site}"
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
        return Failure("MismatchError", text, other.speaker)

    # Decisions

    def _decide(self, offer: Offer) -> None:
        """It skips the number of the vote that has failed."""
        self._out.to_self.append(Decision(self._votes.next + 1, offer))

    def on_decision(self, decision: Decision) -> None:
        out, offer = self._out, decision.offer
        lane = self.lanes[offer.kind]
        own = lane.take()
        for leader in out.membership.child_leaders(out.rank):
            out.send(leader, decision)
        if out.rank == self._group[0]:
            decision = decision._replace(shares=self._shares(own, offer))
            for member in self._group[1:]:
                out.send(member, decision)
        self._last_decided, self.barriers.forwarded = decision.exchange, 0
        self._votes.next = decision.exchange + 1
        if lane is self.barriers:
            self.last_barrier, self.clock = offer, offer.clock
            self.is_assigning ^= offer.call.kind == "assign" and not offer.call.refusal
        elif lane is self.steps and offer.present:
            self._note_step(steps.union(offer.push_sets))
        elif lane is self.steps:
            self.held_back = 0
        lane.decided += bool(offer.present)
        out.actions.append(RunExchange(decision))
        if decision.is_reduction:
            self.running.append(decision)
        else:
            lane.done += 1

    def on_done(self) -> None:
        offer = self.running.popleft().offer
        self.lanes[offer.kind].done += bool(offer.present)

    def on_won(self, call: Proposal, clock: int) -> None:
        """In place of all the above. A replay calls it in place of `Submit` and `ExchangeDone`."""
        votes = self._votes
        votes.proposal = None
        votes.next += 1
        if type(call) is Contribute:
            lane = self.averages
        elif type(call) is EndStep:
            lane = self.steps
            self._note_step(call.mask)
        elif type(call) is Enter:
            lane, self.last_barrier, self.clock = self.barriers, self._unanimous, clock
        else:
            self.has_begun_on_device = True
            votes.agreed += 1
            return
        lane.decided += 1
        lane.done += 1

    def on_held_back(self, _own: int, event: HeldBack) -> None:
        self.held_back |= event.mask

    def _note_step(self, pushed: int) -> None:
        self.has_begun_on_device = False
        self.held_back |= pushed & self._directory.compressed_mask

    def _shares(self, offers: dict[int, Offer], decided: Offer) -> tuple[Share, ...]:
        """The group's, in the order of the sum. A member's offer is its own worker's."""
        return tuple(
            (rank, *push_set, offers[rank].streams)
            for rank in self._group
            if decided.present >> rank & 1
            for push_set in steps.sets_that_count(offers[rank], decided)
        )


def _joined(offers: list[Offer]) -> Offer:
    """Of calls that meet. Their weights add up in the order of a vote's sum."""
    if len(offers) == 1:
        return offers[0]
    values = [offer.value for offer in offers if offer.value is not None]
    return offers[0]._replace(
        call=joint([offer.call for offer in offers]),
        present=sum(offer.present for offer in offers),
        push_sets=functools.reduce(steps.split_and_add, (offer.push_sets for offer in offers)),
        arrays=max((offer.arrays for offer in offers), key=len),
        value=functools.reduce(_joined_values, values) if values else None,
        clock=max(offer.clock for offer in offers),
        path=min(offer.path for offer in offers),
    )


def _joined_values(first: Any, second: Any) -> Any:
    if isinstance(first, steps.Doubts):
        return first.join(second)
    if isinstance(first, Errand):
        return first if first.worker < second.worker else second
    return first | second  # by worker
