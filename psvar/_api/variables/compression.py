"""The `compress` argument of `psvar.shared`."""

import numbers
from dataclasses import dataclass
from typing import Any

from psvar._data.arithmetic import EXTREMES
from psvar._data.codecs import NAMED
from psvar._errors import UsageError
from psvar._protocol.specs import Spec


@dataclass(frozen=True)
class TopK:
    """For `compress=`: only the elements of a change with the largest magnitude travel.

    `fraction` is their share, above 0 and at most 1. The rest is kept, and sent later.

    >>> W = psvar.shared(np.zeros(1000), "W", compress=psvar.TopK(0.01))
    """

    __module__ = "psvar"
    fraction: float

    def __post_init__(self) -> None:
        if not isinstance(self.fraction, numbers.Real) or not 0 < self.fraction <= 1:
            raise UsageError(f"fraction={self.fraction!r} is not valid. Pass 0 < fraction <= 1.")


def with_compression(spec: Spec, compress: Any) -> Spec:
    if compress is None:
        return spec
    if not (isinstance(compress, TopK) or (isinstance(compress, str) and compress in NAMED)):
        raise UsageError(
            f"compress={compress!r} is not known. Use {', '.join(map(repr, NAMED))} or "
            "psvar.TopK(fraction)."
        )
    if spec.reduce in EXTREMES:
        raise UsageError(f"{spec.label} has reduce={spec.reduce!r}, which cannot be compressed.")
    if spec.dtype.startswith("int"):
        raise UsageError(f"compress needs a float dtype, but {spec.label} is {spec.dtype}.")
    return spec._replace(
        compress=float(compress.fraction) if isinstance(compress, TopK) else str(compress)
    )
