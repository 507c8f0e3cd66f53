"""The entries of `state` and `local`: how each kind is read and restored."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from psvar._api.checkpoints import generators
from psvar._api.checkpoints.generators import Access
from psvar._api.checkpoints.storable import Decoder, section
from psvar._api.context import Context
from psvar._api.values import leaves
from psvar._checkpoint.loop_state import STATE_PREFIX, Section, own_prefix
from psvar._checkpoint.manifest import Manifest
from psvar._checkpoint.requests import Outcome
from psvar._errors import CheckpointError, UsageError

# The first is for psvar's own classes, whose public state_dict lacks what a resumed run needs.
_OF_OBJECTS = ("_state_for_resuming", "_resume_from"), ("state_dict", "load_state_dict")


_thread = threading.local()


def is_checkpointing() -> bool:
    """Whether psvar is calling an entry's `state_dict` or `load_state_dict`.

    A table module then has its `Table` in place of the rows, which the checkpoint holds anyway.
    """
    return getattr(_thread, "is_checkpointing", False)


@contextlib.contextmanager
def _checkpointing() -> Iterator[None]:
    _thread.is_checkpointing = True
    try:
        yield
    finally:
        _thread.is_checkpointing = False


class Entries:
    def __init__(self, state: Any, local: Any) -> None:
        self.given = {"state": _checked(state, "state"), "local": _checked(local, "local")}
        self._in_place: set[str] = set()  # the labels of those that need no restoring

    def labelled(self) -> Iterator[tuple[str, Any]]:
        for argument, given in self.given.items():
            yield from ((f"{argument}[{name!r}]", item) for name, item in given.items())

    def generators(self) -> dict[str, Access]:
        found = ((label, generators.of(x)) for label, x in self.labelled() if not of_object(x))
        return {label: generator for label, generator in found if generator}

    def values(self) -> list[dict[str, Any]]:
        """Of `state`, and of `local`."""
        return [{n: value_of(item, n) for n, item in each.items()} for each in self.given.values()]

    def sections(self, worker: int) -> dict[str, Section]:
        state, local = self.values()
        return {
            "state": section(STATE_PREFIX, state),
            "local": section(f"{own_prefix(worker)}local/", local),
        }

    def objects_without_nan(self) -> list[str]:
        """Of `state`: a model, say, and not a log, where a NaN may well belong."""
        objects = {n: value_of(x, n) for n, x in self.given["state"].items() if of_object(x)}
        with_nan = section("", objects).with_nan(objects)
        return [name for name in objects if name not in with_nan]

    def check(self, context: Context, has_loaded: bool) -> None:
        for check in context.declared.checkpoint_checks:
            check([item for _, item in self.labelled()], has_loaded)

    @contextlib.contextmanager
    def noting_advances(self) -> Iterator[None]:
        """Around a skip. A loader that it takes along is in place, and a load would move it."""

        def checksums() -> dict[str, Any]:
            loaders = ((label, x) for label, x in self.labelled() if _is_loader(x))
            return {n: section("", {"": value_of(x, n)}).checksums() for n, x in loaders}

        before = checksums()
        yield
        self._in_place = {label for label, now in checksums().items() if now != before[label]}

    def restore(
        self, saved: Manifest, worker: int | None, outcome: Outcome, only_generators: bool = False
    ) -> None:
        """With no `worker`, from the furthest one's state alone."""
        if not saved.loop:
            return
        nodes, arrays = {"state": saved.loop.state, "local": {}}, outcome.arrays
        if worker is not None:
            own, prefix = saved.loop.workers[worker], own_prefix(worker) + STATE_PREFIX
            nodes = {"state": saved.loop.state | own.state, "local": own.local}
            hiding = (name for name in arrays if name.startswith(prefix))
            arrays = {**arrays, **{STATE_PREFIX + n[len(prefix) :]: arrays[n] for n in hiding}}
        labels = set(self.generators() if only_generators else dict(self.labelled()))
        for argument, given in self.given.items():
            for name in filter(nodes[argument].__contains__, given):
                if f"{argument}[{name!r}]" in labels - self._in_place:
                    _restore(given[name], name, nodes[argument][name], arrays)


def _checked(entries: Any, argument: str) -> Mapping[str, Any]:
    if entries is None:
        return {}
    if not (isinstance(entries, Mapping) and all(isinstance(key, str) and key for key in entries)):
        raise UsageError(f'{argument} must be a dict with names as keys, as in {{"model": model}}.')
    return entries


def _is_loader(item: Any) -> bool:
    """torch's loaders and Hugging Face's datasets keep a loaded state for their next epoch."""
    is_known = hasattr(item, "collate_fn") or hasattr(item, "set_epoch")
    return is_known and hasattr(item, "__iter__") and bool(of_object(item))


def of_object(item: Any) -> Access | None:
    if not getattr(item, "use_stateful_dataloader", True):  # accelerate's has the methods anyway
        return None
    if hasattr(type(item), "consolidate_state_dict"):
        return _of_sharded_optimizer(item)
    for names in _OF_OBJECTS:
        if all(callable(getattr(item, name, None)) for name in names):
            return Access(*(getattr(item, name) for name in names))
    return None


def _of_sharded_optimizer(zero: Any) -> Access:
    """ZeroRedundancyOptimizer's own state_dict needs a gather. Each worker keeps its shard."""

    def get() -> dict[str, Any]:
        groups = [{k: v for k, v in each.items() if k != "params"} for each in zero.param_groups]
        return {"workers": zero.world_size, "groups": groups, "shard": zero.optim.state_dict()}

    def set_(state: dict[str, Any]) -> None:
        if state["workers"] != zero.world_size:
            raise CheckpointError(f"it is sharded over {state['workers']} workers. Use as many.")
        zero.optim.load_state_dict(state["shard"])
        for group, saved in zip(zero.param_groups, state["groups"], strict=True):
            group.update(saved)

    return Access(get, set_)


@_checkpointing()
def value_of(item: Any, name: str) -> Any:
    if access := of_object(item) or generators.of(item):
        return access.get()
    is_writable = isinstance(item, np.ndarray) and item.flags.writeable
    if is_writable or isinstance(item, dict | list) or leaves.is_tensor(item):
        return item
    raise UsageError(
        f"the entry {name!r} is a {type(item).__name__}, which cannot be restored in place. Keep "
        "it in a dict, pass that dict, and read and write it there in the loop. Other entries are "
        "lists, writable arrays, generators, and objects with state_dict and load_state_dict."
    )


@contextlib.contextmanager
def restoring(name: str) -> Iterator[None]:
    try:
        with _checkpointing():
            yield
    except Exception as error:  # an object's own method may raise anything
        raise CheckpointError(f"the entry {name!r} cannot be restored: {error}") from error


def _restore(item: Any, name: str, node: Any, arrays: Any) -> None:
    with restoring(name):
        if access := of_object(item) or generators.of(item):
            access.set(Decoder(arrays, in_place=False).decode(node, access.get()))
        elif (value := Decoder(arrays, in_place=True).decode(node, item)) is not item:
            raise CheckpointError(f"it was saved as {_form(value)}, but is now {_form(item)}.")


def _form(value: Any) -> str:
    shape = f" of {value.dtype} and shape {tuple(value.shape)}" if hasattr(value, "dtype") else ""
    return f"a {type(value).__name__}{shape}"
