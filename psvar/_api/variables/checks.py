"""Looks at a worker's arrays for changes that would go wrong, or nowhere."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from psvar._data import arithmetic
from psvar._data.dtypes import Array
from psvar._engine.local_copy import NARROW, LocalCopy
from psvar._errors import UsageError
from psvar._protocol import wording
from psvar._protocol.placement import numbers_in
from psvar._protocol.specs import Spec
from psvar._runtime import process
from psvar._runtime.session import Session

_LARGEST_FLOAT16 = 65504


def check_finite(session: Session, spec: Spec, blocks: Iterable[Array]) -> None:
    """A candidate for a minimum or a maximum may be an infinity."""
    is_valid = (lambda x: x == x) if spec.reduce in arithmetic.EXTREMES else np.isfinite
    with np.errstate(all="ignore"):
        if not all(is_valid(block).all() for block in blocks):
            raise UsageError(
                f"{session.who} would push a NaN or an infinity to {spec.label} at step "
                f"{session.rank.worker.clock}. Nothing was sent. Check the learning rate and the "
                "data; pull() discards a local change."
            )


def check_finite_change(session: Session, copy: LocalCopy) -> None:
    """An infinity that stays is no change, and a mean of sync mode may replace one."""
    may_replace = copy.buffer.replaces_infinities and session.options.mode == "sync"
    parts = arithmetic.changes(copy.value, copy.last, copy.value, copy.last)
    changes = (
        change[np.isfinite(old) | ~np.isfinite(new)] if may_replace else change
        for change, new, old in parts
    )
    check_finite(session, copy.spec, changes)


def check_change_fits(session: Session, copy: LocalCopy, delta: Array | None = None) -> None:
    """A change travels in the variable's dtype, whose values may lie further apart than that holds.

    It is `delta`, or else the one since the last pull. In sync mode it joins the step's pushes.
    """
    terms = [copy.value, copy.last] if delta is None else [delta]
    if session.options.mode == "sync" and session.worker.has_pushed(copy.number):
        terms.append(copy.outgoing)
    if not copy.value.size:
        return
    limit, largest = NARROW[copy.spec.dtype], _largest(terms[0])
    if len(terms) == 2 and copy.spec.dtype == "float16" and largest + _LARGEST_FLOAT16 < limit:
        return
    if largest + sum(map(_largest, terms[1:])) < limit:
        return
    for first, *others in arithmetic.blocks(*terms):
        with np.errstate(all="ignore"):
            change = first.astype(float) - (others.pop(0) if delta is None else 0) + sum(others)
        refuse_overflow(change, copy.spec)


def refuse_overflow(change: Array, spec: Spec) -> None:
    if spec.dtype in NARROW and ((abs(change) >= NARROW[spec.dtype]) & np.isfinite(change)).any():
        raise UsageError(
            f"the change of {spec.label} goes beyond what {spec.dtype} holds. Declare it with a "
            "wider dtype."
        )


def _largest(array: Array) -> float:
    """In magnitude. float16 is compared by its bits, as numpy computes with it slowly."""
    if array.dtype != np.float16:
        return max(float(array.max()), -float(array.min()))
    bits = max(int(array.view(np.int16).max()), int(array.view(np.uint16).max()) & 0x7FFF)
    return float(np.array(bits, np.uint16).view(np.float16))


class Split(NamedTuple):
    """A step that `len` or `keys` has ended. The counts say whether the next is still open."""

    steps: int
    bytes_pulled: int
    pushed: int  # those for which two updates differ from one
    site: str


def refuse_split_update(session: Session, split: Split) -> None:
    """Before the next step ends in another way. With a pull between them, the two are apart."""
    state = session.rank.worker
    if split[:2] == (state.steps, state.bytes_pulled) and (mask := split.pushed & state.pushed):
        spec = session.rank.store.directory.variables[next(numbers_in(mask))].spec
        raise UsageError(
            f"the len or keys at {split.site} has ended the step between two pushes to "
            f"{spec.label}, which makes two updates of one. Move it behind the step's end, or "
            "count the rows with psvar.stats()['tables']. For two updates, call psvar.step() first."
        )


def warn_of_unsynced_changes(session: Session) -> None:
    copies = session.rank.worker.copies.values()
    if names := [repr(copy.spec.name) for copy in copies if copy.has_changed]:
        process.warn(
            f"{session.who} leaves with local changes that were never synced, to "
            f"{wording.some(names, 5)}. Call psvar.sync() first to share them."
        )
