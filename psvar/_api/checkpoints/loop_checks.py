"""Refuses a resumable loop whose checkpoints would lack part of its training."""

import contextlib
import gc
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import numpy as np

from psvar._api.checkpoints.entries import Entries
from psvar._api.checkpoints.loop_items import mark
from psvar._api.values import leaves
from psvar._api.values.structure import is_jax_array, sample, split_by_jax
from psvar._errors import UsageError
from psvar._runtime import sites

_MOST_KEYS, _MOST_CHILDREN, _DEEPEST = 256, 4096, 12


class ReboundEntries:
    """psvar saves the object that it was given, which `w = w - d` leaves behind."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        # Not the frame itself, which would keep the loop from ending at a `break`.
        frame = sites.outside_psvar(sys._getframe())
        self._code: CodeType | None = frame and frame.f_code
        self._named: dict[str, tuple[int, list[str]]] = {}  # by path: its id, and its variables
        self._reachable: dict[str, int] = {}

    def note_start(self) -> None:
        variables = self._variables()
        for path, key, item in self._all():
            # Within a dict, one of another name may well be a record, as {"best": params} is.
            names = [n for n in ([key] if key else variables) if variables.get(n) is item]
            self._named |= {path: (id(item), names)} if names else {}
        item = None
        del variables
        self._reachable = {path: number for path, number, is_held in self._tops() if is_held}

    def check(self) -> None:
        variables = self._variables()  # before Python 3.13, this also frees their earlier values
        held = {id(item) for _, _, item in self._all()} if self._named else ()
        for path, _, item in self._all() if self._named else ():
            number, names = self._named.get(path, (0, ()))
            for now in (variables.get(name) for name in names if number == id(item)):
                if id(now) not in held and type(now) is type(item) and _differ(now, item):
                    raise _refusal(path)
        variables = item = now = None  # type: ignore[assignment]
        for path, number, is_held in self._tops():
            if not is_held and self._reachable.get(path) == number:
                raise _refusal(path)

    def _variables(self) -> Mapping[str, Any]:
        frame: FrameType | None = sys._getframe().f_back
        while frame and frame.f_code is not self._code:
            frame = frame.f_back
        return {**frame.f_globals, **frame.f_locals} if frame else {}

    def _all(self) -> Iterator[tuple[str, Any, Any]]:
        """The entries, and what those that are dicts hold with its key, each with its path."""
        for argument, given in self._entries.given.items():
            for name, entry in given.items():
                inner = entry.items() if isinstance(entry, dict) else ()
                found = [(f"{argument}[{name!r}]", None, entry)]
                found += [
                    (f"{found[0][0]}[{k!r}]", k, x) for k, x in itertools.islice(inner, _MOST_KEYS)
                ]
                yield from (each for each in found if _is_data(each[2]))

    def _tops(self) -> Iterator[tuple[str, int, bool]]:
        """Each entry's path and id, and whether the script can still reach it."""
        given = self._entries.given
        for argument in given:
            is_held = sys.getrefcount(given[argument]) > 2
            for name in given[argument]:
                if _is_data(given[argument][name]):
                    count = sys.getrefcount(given[argument][name])
                    yield f"{argument}[{name!r}]", id(given[argument][name]), is_held or count > 2


def _is_data(item: Any) -> bool:
    is_array = isinstance(item, np.ndarray) or leaves.is_tensor(item) or is_jax_array(item)
    return is_array or isinstance(item, dict | list | tuple) or bool(split_by_jax(item))


def _differ(first: Any, second: Any) -> bool:
    """Unless the script has written its new value back into the entry."""
    old, new = sample(first, _DEEPEST), sample(second, _DEEPEST)
    return old.keys() != new.keys() or any(
        old[path] is not new[path] and _mark(old[path]) != _mark(new[path]) for path in old
    )


def _mark(leaf: Any) -> int:
    with contextlib.suppress(UsageError):  # a random key, or an array that was donated
        return mark(leaves.read(leaf, "") if hasattr(leaf, "shape") else leaf)
    return -1


def _refusal(path: str) -> UsageError:
    return UsageError(
        f"the loop has replaced {path} in its variable, so the checkpoints would hold its starting "
        'value. Change it in place, as in `w -= d`, or keep it in a dict of your own: `model["w"] '
        '= model["w"] - d`, with state={"model": model}.'
    )


class StrayOptimizers:
    """Finds a torch optimizer or scheduler that keeps state, and that no entry saves."""

    def __init__(self) -> None:
        self.position = 0
        self.has_seen_step = False  # and until then, there is nothing to check
        self._first_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._saved: weakref.WeakSet[Any] = weakref.WeakSet()
        self._due: weakref.WeakSet[Any] = weakref.WeakSet()
        # By optimizer: its first step, until its schedulers have been looked for.
        self._scheduled: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        self._epochs: dict[Any, int] = {}  # of their schedulers, before the loop's body
        module = sys.modules.get("torch.optim.optimizer")
        self._hooks = [module.register_optimizer_step_post_hook(self._on_step)] if module else []

    def _on_step(self, optimizer: Any, *_: object) -> None:
        self.has_seen_step = True
        # One that lives within an iteration needs no entry.
        is_lasting = self._scheduled.setdefault(optimizer, self.position) not in (
            None,
            self.position,
        )
        if is_lasting and hasattr(optimizer.step, "_wrapped_by_lr_sched"):
            self._scheduled[optimizer] = None
            self._epochs |= {each: each.last_epoch for each in _schedulers_of(optimizer)}
        if optimizer in self._saved or not vars(optimizer).get("state"):
            return
        if optimizer not in self._first_steps:
            self._hooks.append(optimizer.register_state_dict_pre_hook(self._saved.add))
        if self._first_steps.setdefault(optimizer, self.position) != self.position:
            self._due.add(optimizer)

    def before_body(self) -> None:
        """A scheduler that the iterable steps is stepped again when that is skipped through."""
        for scheduler in self._epochs:
            self._epochs[scheduler] = scheduler.last_epoch

    def check(self, entries: Entries) -> None:
        for scheduler in [each for each, at in self._epochs.items() if each.last_epoch != at]:
            del self._epochs[scheduler]
            saved = sample(entries.values(), _DEEPEST, _MOST_CHILDREN)
            if not any("last_epoch" in path for path in saved):
                raise UsageError(
                    f"the loop steps a scheduler ({type(scheduler).__name__}) that is no entry, so "
                    'a restart would begin its schedule anew. Add "scheduler": scheduler to state.'
                )
        if not self._due:
            return
        entries.values()  # a wrapper's state_dict calls that of its optimizer
        for optimizer in set(self._due).difference(self._saved):
            if any(
                p.numel() and any(v is not None for v in s.values())
                for p, s in optimizer.state.items()
            ):
                raise UsageError(
                    f"the loop steps an optimizer ({type(optimizer).__name__}) that is no entry, "
                    'so a restart would lose its state. Add "optimizer": optimizer to state.'
                )
        self._saved.update(self._due)
        self._due.clear()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _schedulers_of(optimizer: Any) -> Iterator[Any]:
    """An optimizer has no link to them. ExponentialLR needs only the optimizer's own rate."""
    module = sys.modules["torch.optim.lr_scheduler"]
    for item in gc.get_objects():
        is_scheduler = module.LRScheduler in type(item).__mro__
        is_its = is_scheduler and vars(item).get("optimizer") is optimizer
        if is_its and type(item) is not module.ExponentialLR and hasattr(item, "last_epoch"):
            yield item
