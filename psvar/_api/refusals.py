"""Makes a call that one worker must refuse raise on all, so that later calls still match."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from psvar._api.context import TOO_LARGE, Context, too_large
from psvar._data.tasks import NO_OPERANDS
from psvar._errors import UsageError
from psvar._protocol.calls import Call

REFUSED = UsageError, *TOO_LARGE  # what the checks of a call's arguments may raise


def refuse(context: Context, kind: str, name: str, error: BaseException) -> NoReturn:
    """The worker takes part in the call to say so, and raises."""
    session, ours = context.session, error if isinstance(error, UsageError) else too_large(error)
    call = Call(kind, name, refusal=f"{session.who} cannot make this call of {kind}: {ours}")
    if kind == "average":
        context.run(session.averages.average(call, (), NO_OPERANDS, 0, wait=False), kind, name)
    else:
        context.run(session.worker.collective(call), kind, name)
    try:
        raise ours
    finally:
        del error, ours  # or the traceback forms a cycle that keeps the caller's arrays


@contextlib.contextmanager
def refusing_on_all(context: Context, kind: str, name: str) -> Iterator[None]:
    """Around the checks of a call's arguments."""
    context.refuse_on_observer(kind)
    try:
        yield
    except REFUSED as error:
        refuse(context, kind, name, error)
