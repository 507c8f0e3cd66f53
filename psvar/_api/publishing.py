"""`publish`, `latest` and `constant`: checks their arguments, and copies to and from the slots."""

import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

from psvar._api import arguments
from psvar._api.context import Context
from psvar._api.values import leaves, packing
from psvar._data.dtypes import Array
from psvar._engine.version_worker import Copier
from psvar._errors import MismatchError, UsageError
from psvar._protocol import wording
from psvar._protocol.calls import Call, Operation
from psvar._protocol.messages import Claim, Topic
from psvar._protocol.topics import CONSTANT
from psvar._runtime import process, sites
from psvar._runtime.options import is_integer

# Even a call with a short timeout waits so long for the answer of a publisher on another host.
_ANSWER_SECONDS = 1.0


def publish(context: Context, tree: Any, name: str) -> int:
    if hasattr(tree, "state_dict"):
        raise UsageError(f"the tree is a {type(tree).__name__}. Pass its state_dict().")
    return _publish(context, packing.Tree(tree), _name(name), "publish")


def latest(
    context: Context, name: str, after: int, timeout: Any, out: Any
) -> tuple[int, Any] | None:
    name, versions = _name(name), context.session.versions
    if not (is_integer(after) and after >= 0):
        raise UsageError(f"after={after!r} is not valid. Pass a version, or 0 for any.")
    is_late, gives_up = _deadline(timeout), _deadline(timeout, _ANSWER_SECONDS) or bool
    if hasattr(out, "state_dict"):
        raise UsageError(f"out is a {type(out).__name__}. Pass its state_dict(), which fills it.")
    destination = None if out is None else packing.Destination(out)
    search = versions.find(name, int(after), is_late, gives_up)
    if not (topic := context.run(search, "latest", name)):
        if is_late is None:
            _warn_if_misspelt(context, name)
        return None
    if destination is None:
        destination = packing.Destination(packing.empty_tree(name, topic.leaves, topic.structure))
    _compare(context, topic, destination, "passed out")
    version = context.run(versions.read(topic, _as_copier(destination.read_from)), "latest", name)
    return version, destination.result()


def constant(context: Context, array: Any, name: str, root: int) -> Array:
    """`array` counts on the root."""
    session, key = context.session, CONSTANT + name
    if root == session.worker.id:
        _publish(context, packing.Tree(array), key, "constant")
    topic = context.run(session.versions.await_topic(key, root), "constant", name)
    if topic and topic.publisher != session.membership.workers[root]:
        raise _second_publisher(context, topic, f"declared it with root={root}")
    if not (topic and context.run(session.versions.find(key, 0, None), "constant", name)):
        raise session.worker.root_is_lost(root, f"given the constant {name!r}")
    found: list[Array] = []  # its one version stays where it is
    context.run(session.versions.read(topic, _as_copier(found.append)), "constant", name)
    view = packing.view_of(found[0], topic.leaves[0])
    view.flags.writeable = False
    return view


def value_of_constant(value: Any, name: str) -> Any:
    value = value() if callable(value) else value
    if isinstance(value, Mapping):
        raise UsageError(f"the constant {name!r} is a dict. Make a constant of each array in it.")
    if leaves.is_tensor(value):
        return leaves.read_numbers(value, name)
    return leaves.read_numbers(arguments.as_array(value, f"the constant {name!r}"), name)


def _publish(context: Context, tree: packing.Tree, name: str, call: str) -> int:
    session, known = context.session, context.session.rank.protocol.topics.by_name
    if not (topic := known.get(name)) or name not in session.rank.versions.slots:
        claim = Claim(name, tree.pickle_objects(None), tree.forms, tree.structure(), sites.caller())
        topic = context.run(session.versions.claim(claim), call, name)
    if topic.publisher != session.rank.number:
        raise _second_publisher(context, topic, "does too")
    _compare(context, topic, tree, "publishes it")
    tree.pickle_objects(topic.nbytes)
    return context.run(session.versions.publish(topic, _as_copier(tree.write_to)), call, name)


def _warn_if_misspelt(context: Context, name: str) -> None:
    known = context.session.rank.protocol.topics.by_name
    others = [other for other in known if not other.startswith(CONSTANT)]
    if others and name not in known:
        process.warn(
            f"latest({name!r}) at {sites.caller()} gave None, as no rank has published that name. "
            f"The job has {wording.names(others, like=name)}."
        )


def _name(name: Any) -> str:
    if (name := arguments.name(name)).startswith(CONSTANT):
        raise UsageError(f"name={name!r} is not free, as constants have those with {CONSTANT!r}.")
    return str(name)


def _deadline(timeout: Any, least: float = 0.0) -> Callable[[], bool] | None:
    if timeout is None:
        return None
    if not (isinstance(timeout, numbers.Real) and arguments.as_float(timeout, "timeout") >= 0):
        raise UsageError(f"timeout={timeout!r} is not valid. Pass seconds, or None for no limit.")
    end = time.monotonic() + max(float(timeout), least)
    return lambda: time.monotonic() >= end


def _as_copier(copy: Callable[[Array], None]) -> Copier:
    def copier(raw: Array) -> Operation[None]:
        copy(raw)
        yield None

    return copier


def _second_publisher(context: Context, topic: Topic, ours: str) -> MismatchError:
    session = context.session
    return MismatchError(
        f"{session.membership.describe(topic.publisher)} publishes {topic.name!r}, at "
        f"{topic.site}, but {session.who} {ours}, at {sites.caller()}. One rank publishes each "
        "name, so put the rank's id into it."
    )


def _compare(context: Context, topic: Topic, tree: packing.Tree, verb: str) -> None:
    if tree.forms != topic.leaves:
        session = context.session
        publisher = session.membership.describe(topic.publisher)
        theirs, ours = wording.first_difference(
            *(Call("", leaves=f) for f in (topic.leaves, tree.forms))
        )
        raise MismatchError(
            f"{publisher} first published {topic.name!r}{theirs}, "
            f"at {topic.site}, but {session.who} {verb}{ours}, at {sites.caller()}. A name keeps "
            "its structure, shapes and dtypes."
        )
