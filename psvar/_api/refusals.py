"""Makes a call that one worker must refuse raise on all, so that later calls still match."""

import contextlib
from collections.abc import Iterator

from psvar._api.context import TOO_LARGE, Context, too_large
from psvar._data.tasks import NO_OPERANDS
from psvar._errors import UsageError
from psvar._protocol.calls import Call


@contextlib.contextmanager
def refusing_on_all(context: Context, kind: str, name: str) -> Iterator[None]:
    """Around the checks of a call's arguments. If they fail, the worker takes part to say so."""
    context.refuse_on_observer(kind)
    try:
        try:
            yield
        except TOO_LARGE as error:
            raise too_large(error) from error
    except UsageError as error:
        session = context.session
        call = Call(kind, name, refusal=f"{session.who} cannot make this call of {kind}: {error}")
        if kind == "average":
            context.run(session.averages.average(call, (), NO_OPERANDS, 0, wait=False), kind, name)
        else:
            context.run(session.worker.collective(call), kind, name)
        raise
