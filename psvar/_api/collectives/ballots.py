"""Lets a replay carry the small pickles of a `broadcast` or an `allgather`.

Each giver writes its own into its slot of an array of zeros, and the vote joins the arrays' bits.
If a pickle has outgrown its slot, or the vote is lost, they travel with the call as ever.
"""

from typing import Any

import numpy as np

from psvar._api.context import Context
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._engine import replay
from psvar._engine.worker import Outcome
from psvar._protocol.calls import ArraySpec, Call, Operation
from psvar._protocol.events import Enter

# By worker. None stands for a value that is too large to travel with the call.
Pickles = dict[int, bytes | None]

_LEAST_SLOT = 64
_MOST_BYTES = 64 << 10


def carry(
    context: Context,
    call: Call,
    own: Pickles,
    specs: tuple[ArraySpec, ...] = (),
    operands: Operands = NO_OPERANDS,
) -> Outcome:
    """Makes the call. The outcome's value has all workers' pickles, if there are any."""
    outcome: Any = False
    if (ballot := context.replays.get(call)) and ballot.put(own):
        outcome = context.replay_within_call(ballot.replay, ballot.operands)
        if outcome is True or (outcome and outcome.value is None):
            return Outcome(ballot.get(), {}, 0)
    if outcome is False:
        operation = context.session.worker.collective(call, own, specs, operands)
        outcome = context.run(operation, call.kind, call.name)
    assert isinstance(outcome, Outcome)
    pickles, is_known = outcome.value, context.replays.pop(call, False) is not False
    if pickles and None not in pickles.values():
        # A plan pays only for a call that comes again. All workers size it by the same pickles.
        context.remember(call, lambda: _ballot_for(context, call, pickles) if is_known else None)
    return outcome


class _Ballot:
    def __init__(self, vote: replay.Replay, own: Pickles, givers: list[int], slot: int) -> None:
        self.replay = vote
        source, result = np.zeros((2, len(givers) * slot), np.uint8)
        self.operands = Operands({0: source}, {0: result})
        self._own = own
        self._slot = slot
        self._starts = {giver: place * slot for place, giver in enumerate(givers)}
        self._source, self._result = source.data, result.data

    def put(self, own: Pickles) -> bool:
        self._own.update(own)
        for giver, data in own.items():
            if data is None or len(data) > self._slot:
                return False
            self._source[self._starts[giver] : self._starts[giver] + len(data)] = data
        return True

    def get(self) -> Pickles:
        """A pickle marks its own end, so what an earlier one has left behind it does no harm."""
        return {
            giver: self._result[start : start + self._slot].tobytes()
            for giver, start in self._starts.items()
        }


def _ballot_for(context: Context, call: Call, pickles: Pickles) -> _Ballot | None:
    longest = max(len(data or b"") for data in pickles.values())
    # Rounded up by at most a half, so that few sizes need a plan.
    step = max(1 << longest.bit_length() >> 2, _LEAST_SLOT)
    slot = (longest // step + 1) * step
    session, specs = context.session, (ArraySpec(slot * len(pickles), "uint8"),)
    subject = Call(call.kind, call.name, "or", dtype=f"from {call.root}")
    own: Pickles = {}  # and not the ballot, as a cycle would keep the job's memory

    def usual(operands: Operands, _: float) -> Operation[Outcome]:
        return session.worker.collective(call, dict(own), specs, operands, subject)

    if slot * len(pickles) > _MOST_BYTES:
        return None
    found = replay.of_vote(session.rank, Enter(call, 0, None, specs, subject), usual)
    return _Ballot(found, own, sorted(pickles), slot) if found else None
