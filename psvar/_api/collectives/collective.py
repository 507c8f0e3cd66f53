"""A call that all workers make, with all that is the same each time."""

import functools
from typing import Any

from psvar._api.context import Context
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._engine import replay
from psvar._engine.state import Average
from psvar._engine.worker import Outcome
from psvar._protocol.calls import ArraySpec, Call, Operation
from psvar._protocol.events import Contribute, Enter
from psvar._runtime.interfaces import Label


class Collective:
    """Either a barrier, whose `run` gives an `Outcome`, or none, and then an `Average`."""

    def __init__(
        self, context: Context, call: Call, specs: tuple[ArraySpec, ...], is_barrier: bool
    ) -> None:
        def usual(operands: Operands, weight: float, wait: bool = True) -> Operation[Any]:
            """No method, as a cycle would keep the job's memory."""
            if is_barrier:
                return session.worker.collective(call, None, specs, operands)
            return session.averages.average(call, specs, operands, weight, wait)

        self._context, self._session = context, (session := context.session)
        self._usual = usual
        self._label = Label(call.kind, call.name)
        workers = session.membership.workers
        self._proposal = Enter(call, 0, None, specs) if is_barrier else Contribute(call, specs)
        self._won = (
            Outcome(None, sum(1 << rank for rank in workers))
            if is_barrier
            else Average(-1, call, NO_OPERANDS, present=len(workers))
        )

    @functools.cached_property
    def _replay(self) -> replay.Replay | None:
        """Planned only once there are operands, as a size may be beyond all memory."""
        return replay.of_vote(self._session.rank, self._proposal, self._usual)

    def run(self, operands: Operands, weight: float = 1.0, wait: bool = True) -> Any:
        if weight and wait and not operands.device and (found := self._replay):
            outcome = self._session.replay(found, operands, weight, self._label)
            if outcome:
                return self._won if outcome is True else outcome
        return self._context.run(self._usual(operands, weight, wait), *self._label)


def collective(
    context: Context, call: Call, specs: tuple[ArraySpec, ...] = (), is_barrier: bool = True
) -> Collective:
    plans, key = context.plans, (call, specs)
    return plans.get(key) or plans.keep(
        key, Collective(context, call, specs, is_barrier), 2 + len(specs)
    )
