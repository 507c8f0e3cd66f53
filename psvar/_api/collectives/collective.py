"""A call that all workers make, with all that is the same each time."""

from typing import Any

from psvar._api.context import Context
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._engine import replay
from psvar._engine.state import Average
from psvar._engine.worker import Outcome
from psvar._protocol.calls import ArraySpec, Call, Operation
from psvar._protocol.events import Contribute, Enter
from psvar._runtime.interfaces import Label

_MOST_ELEMENTS_AT_ONCE = 1 << 14  # of a call that does not wait. More are left to the background.


class Collective:
    """Its `run` gives an `Outcome` if it is a barrier, and else an `Average`."""

    def __init__(
        self, context: Context, call: Call, specs: tuple[ArraySpec, ...], wait: bool | None
    ) -> None:
        def usual(operands: Operands, weight: float) -> Operation[Any]:
            """No method, as a cycle would keep the job's memory."""
            if wait is None:
                return session.worker.collective(call, None, specs, operands)
            return session.averages.average(call, specs, operands, weight, wait)

        self._context, self._session = context, (session := context.session)
        self._usual, self._is_brief = usual, wait is False
        self._replay: replay.Replay | None = None
        # It is planned only once there are operands, as a size may be beyond all memory.
        size = sum(each.size for each in specs)
        self._wants_replay = not (self._is_brief and size > _MOST_ELEMENTS_AT_ONCE)
        self._label = Label(call.kind, call.name)
        workers = session.membership.workers
        self._proposal = Enter(call, 0, None, specs) if wait is None else Contribute(call, specs)
        self._won = (
            Outcome(None, sum(1 << rank for rank in workers))
            if wait is None
            else Average(-1, call, NO_OPERANDS, present=len(workers))
        )

    def _plan(self) -> replay.Replay | None:
        if self._wants_replay:
            session = self._session
            self._replay = session.plan(replay.of_vote, session.rank, self._proposal, self._usual)
            self._wants_replay = False
            if self._replay:
                self._replay.is_brief = self._is_brief
        return self._replay

    def run(self, operands: Operands, weight: float = 1.0) -> Any:
        if weight and not operands.device and (found := self._replay or self._plan()):
            outcome = self._session.replay(found, operands, weight, self._label)
            if outcome:
                return self._won if outcome is True else outcome
        return self._context.run(self._usual(operands, weight), *self._label)


def collective(
    context: Context, call: Call, specs: tuple[ArraySpec, ...] = (), wait: bool | None = None
) -> Collective:
    """`wait` is for a call that is no barrier."""
    plans, key = context.plans, (call, specs, wait)
    return plans.get(key) or plans.keep(key, Collective(context, call, specs, wait), 2 + len(specs))
