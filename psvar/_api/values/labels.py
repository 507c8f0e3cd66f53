"""Makes sure that labels, which psvar drops, say the same of each position on every worker."""

import sys
import zlib
from typing import Any

import numpy as np

from psvar._api.context import Context
from psvar._api.values.convertible import axes_of, is_pandas
from psvar._errors import UsageError
from psvar._protocol.messages import Claim
from psvar._protocol.specs import Spec
from psvar._protocol.topics import CONSTANT
from psvar._runtime import sites


def check(context: Context, spec: Spec, x: Any) -> None:
    """The first labels that any worker gives a variable, or a table's columns, hold for all."""
    axes = axes_of(x)
    axes = axes[len(axes) - len(spec.shape) + 1 :] if spec.is_table else axes
    if all(map(_is_plain, axes)):
        return
    known = context.declared.labels.get(spec.name, ())
    if len(known) == len(axes) and all(a.equals(b) for a, b in zip(axes, known, strict=True)):
        return
    own = b"%d" % zlib.crc32(ascii([axis.tolist() for axis in axes]).encode())
    claim = Claim(f"{CONSTANT}labels of {spec.label}", 0, (), own, sites.caller())
    first = context.run(context.session.versions.claim(claim), "declare", spec.name)
    if first.structure != own:
        raise UsageError(
            f"this {type(x).__name__} has other labels, or another order, than the one that "
            f"{context.session.membership.describe(first.publisher)} gave {spec.label} at "
            f"{first.site}. psvar matches elements by position, so give all the same labels (in "
            "pandas, x.reindex(labels, fill_value=0))."
        )
    context.declared.labels[spec.name] = axes


def check_rows(spec: Spec, rows: Any, x: Any) -> None:
    """Values that are labelled with the rows themselves must be in their order."""
    if not is_pandas(x) or (is_pandas(rows) and rows.index.equals(x.index)) or _is_plain(x.index):
        return
    given, labels = np.ravel(rows), x.index.to_numpy()
    if (
        labels.dtype.kind in "iu"
        and np.array_equal(np.sort(given), np.sort(labels))
        and (given != labels).any()
    ):
        raise UsageError(
            f"this {type(x).__name__} has the rows of {spec.label} as its labels, but in another "
            "order. psvar matches them by position, so pass x.index as the rows."
        )


def _is_plain(axis: Any) -> bool:
    """Whether pandas has made it up. Labels that happen to be 0, 1, 2 may differ elsewhere."""
    return isinstance(axis, sys.modules["pandas"].RangeIndex) and (axis.start, axis.step) == (0, 1)
