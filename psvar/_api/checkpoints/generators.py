"""Random generators: their states, and how an iterable draws the same numbers after a restart."""

import ctypes
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from psvar._api.values import leaves

Item = TypeVar("Item")

_MOST_RECORDS = 1000
_MT19937_BYTES = 2500


class Access(NamedTuple):
    """To the state of an entry. Only a generator has the last two."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object] | None = None
    glance: Callable[[], object] = object  # quick to compare, but blind to a cached normal number


def of(item: Any) -> Access | None:
    if isinstance(item, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(item, "bit_generator", item)

        def put(state: Any) -> None:
            bits.state = state

        return Access(
            lambda: bits.state, put, lambda n: put(type(bits)(n).state), lambda: _bytes(bits.state)
        )
    for names in (("get_state", "set_state"), ("getstate", "setstate")):
        if all(callable(getattr(item, name, None)) for name in names):
            get, set_ = (getattr(item, name) for name in names)
            seed = getattr(item, "manual_seed", None) or getattr(item, "seed", None)
            return Access(get, set_, seed, _glance(item, get))
    return None


def _glance(item: Any, get: Callable[[], Any]) -> Callable[[], object]:
    """Copying out a Mersenne Twister's state would cost each iteration 50 microseconds."""
    if item is random:
        owner: Any = random.getstate.__self__  # type: ignore[attr-defined]
        address = id(owner) + object.__basicsize__
    elif item is np.random and type(owner := item.get_bit_generator()) is np.random.MT19937:
        address = owner.ctypes.state_address
    else:
        return lambda: _bytes(get())
    return lambda: owner and ctypes.string_at(address, _MT19937_BYTES)  # which keeps it alive


def _bytes(state: Any) -> bytes:
    return bytes(state.numpy().data) if leaves.is_tensor(state) else pickle.dumps(state)


def checksum(generator: Access) -> int:
    """Equal in any process for equal states."""
    state = generator.get()
    with np.printoptions(threshold=sys.maxsize, legacy="1.21"):
        return zlib.crc32(_bytes(state) if leaves.is_tensor(state) else repr(state).encode())


def global_ones() -> dict[str, Access]:
    items: dict[str, Any] = {"random": random, "numpy": np.random}
    if torch := sys.modules.get("torch"):
        items["torch"] = torch.default_generator
        if torch.cuda.is_initialized():
            items["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return {name: generator for name, item in items.items() if (generator := of(item))}


class Draws:
    """A shuffling loader may draw from the generator that dropout uses too.

    Skipped iterations draw nothing, so the state is recorded wherever the iterable draws after
    they have. Once the records are many, the iterable gets a stream of its own, which needs none.
    """

    def __init__(self, generators: Mapping[str, Access]) -> None:
        # By the number of the item, with -1 for the making of the iterator: the states before it.
        self.records: dict[int, dict[str, Any]] = {}
        self._generators = generators
        self._seen: dict[str, tuple[object, Any]] = {}  # the state before the item, as bytes too
        self._left_at: dict[str, object] = {}  # the state after the iterable's last draw
        self._own: dict[str, Any] = {}  # the states of its own streams

    def watch(self, number: int, fetch: Callable[[], Item], names: Any = None) -> Item:
        """`names` has the generators that it may draw from, where those are known."""
        watched = [pair for pair in self._generators.items() if names is None or pair[0] in names]
        for name, generator in watched:
            if name in self._left_at:
                self._seen[name] = _bytes(state := generator.get()), state
            elif self._seen.get(name, (None,))[0] != (glance := generator.glance()):
                self._seen[name] = glance, generator.get()
        for name, state in self._own.items():
            self._generators[name].set(state)
        item = fetch()
        # One generator may have two names, so all are read before any is changed.
        drawn = [
            (name, each, _bytes(each.get()))
            for name, each in watched
            if name in self._left_at or each.glance() != self._seen[name][0]
        ]
        self._own = {name: self._generators[name].get() for name in self._own}
        for name in self._own:
            self._generators[name].set(self._seen[name][1])
        for name, generator, end in drawn:
            if end == self._seen[name][0]:
                continue
            if name not in self._own and self._seen[name][0] != self._left_at.get(name):
                self._record(number, name, generator)
            self._left_at[name] = end
        return item

    def repeat(self, number: int, fetch: Callable[[], Item], saved: Any, names: Any) -> Item:
        """With the records of an earlier run, which this makes again."""
        for name, state in saved.get(number, {}).items():
            if name in self._generators:
                self._generators[name].set(state)
        return self.watch(number, fetch, names)

    def _record(self, number: int, name: str, generator: Access) -> None:
        self.records.setdefault(number, {})[name] = self._seen[name][1]
        if len(self.records) >= _MOST_RECORDS and generator.seed:
            state = generator.get()
            generator.seed(checksum(generator))
            self._own[name] = generator.get()
            generator.set(state)
