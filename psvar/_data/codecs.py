"""Lossy encodings of flat float arrays, for slow links.

An encoding is used only if it is shorter than the array, so the length tells which was sent.
"""

import abc
import math
from typing import Any

import numpy as np

from psvar._data.dtypes import Array, DType, as_real

_GROUP = 256  # elements that share a scale
_FLOAT = np.dtype(np.float32)


def _peak(real: Array) -> float:
    return float(np.maximum(real.max(), -real.min()))


class Codec(abc.ABC):
    def __init__(self, core: Any = None) -> None:
        self._core = core

    def encode(self, array: Array) -> Array | None:
        """Bytes, or None if the array is better sent as it is."""
        real = as_real(array).astype(_FLOAT, copy=False)
        if self._nbytes(len(real)) >= array.nbytes or not _peak(real) < 1e30:  # or is NaN
            return None
        return np.concatenate([part.reshape(-1).view(np.uint8) for part in self._encode(real)])

    def decode(self, buffer: Any, size: int, dtype: DType) -> Array:
        data = np.frombuffer(buffer, np.uint8)
        if len(data) == size * dtype.itemsize:
            return data.view(dtype)
        real = np.empty(0, dtype).real.dtype
        decoded = self._decode(data, size * dtype.itemsize // real.itemsize)
        return decoded.astype(real, copy=False).view(dtype)

    @abc.abstractmethod
    def _nbytes(self, size: int) -> int: ...

    @abc.abstractmethod
    def _encode(self, real: Array) -> tuple[Array, ...]: ...

    @abc.abstractmethod
    def _decode(self, data: Array, size: int) -> Array: ...


class Float16(Codec):
    """Scaled by a power of two, so that small changes do not vanish nor large ones overflow."""

    def _nbytes(self, size: int) -> int:
        return 4 + 2 * size

    def _encode(self, real: Array) -> tuple[Array, ...]:
        exponent = max(math.frexp(_peak(real))[1] - 15, -120)
        scale = np.array([2.0**exponent], _FLOAT)
        return scale, self._convert(real * (1 / scale), np.float16)

    def _decode(self, data: Array, size: int) -> Array:
        return self._convert(data[4:].view(np.float16), np.float32) * data[:4].view(_FLOAT)

    def _convert(self, array: Array, dtype: type[np.generic]) -> Array:
        if not (self._core and self._core.CONVERTS_FLOAT16):
            return array.astype(dtype)
        self._core.convert_float16(out := np.empty(len(array), dtype), array)
        return out


class BFloat16(Codec):
    """The upper half of a float32, rounded."""

    def _nbytes(self, size: int) -> int:
        return 2 * size

    def _encode(self, real: Array) -> tuple[Array, ...]:
        return (((real.view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)).astype(np.uint16),)

    def _decode(self, data: Array, size: int) -> Array:
        return (data.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(_FLOAT)


def _groups(size: int) -> int:
    return -(-size // _GROUP)


def _spread(scales: Array, size: int) -> Array:
    return scales.repeat(_GROUP)[:size]


class Int8(Codec):
    def _nbytes(self, size: int) -> int:
        return 4 * _groups(size) + size

    def _encode(self, real: Array) -> tuple[Array, ...]:
        peaks = np.maximum.reduceat(np.abs(real), np.arange(0, len(real), _GROUP))
        scales = np.maximum(peaks / np.float32(127), np.finfo(_FLOAT).tiny)
        return scales, np.rint(real / _spread(scales, len(real))).astype(np.int8)

    def _decode(self, data: Array, size: int) -> Array:
        return data[-size:].view(np.int8) * _spread(data[:-size].view(_FLOAT), size)


class Sign(Codec):
    """A bit for each element, and each group's mean magnitude."""

    def _nbytes(self, size: int) -> int:
        return 4 * _groups(size) + -(-size // 8)

    def _encode(self, real: Array) -> tuple[Array, ...]:
        starts = np.arange(0, len(real), _GROUP)
        means = np.add.reduceat(np.abs(real), starts) / np.diff(starts, append=len(real))
        return means.astype(_FLOAT), np.packbits(real < 0)

    def _decode(self, data: Array, size: int) -> Array:
        means, bits = np.split(data, [4 * _groups(size)])
        signs = 1 - 2 * np.unpackbits(bits, count=size).view(np.int8)
        return signs * _spread(means.view(_FLOAT), size)


class Largest(Codec):
    def __init__(self, fraction: float) -> None:
        self._fraction = fraction

    def _plan(self, size: int) -> tuple[int, DType]:
        return math.ceil(self._fraction * size), np.dtype(np.uint16 if size <= 2**16 else np.uint32)

    def _nbytes(self, size: int) -> int:
        count, index = self._plan(size)
        return count * (4 + index.itemsize)

    def _encode(self, real: Array) -> tuple[Array, ...]:
        count, index = self._plan(len(real))
        # Magnitudes with their positions, as numpy's partition is 20 times slower among ties.
        ranked = np.abs(real).view(np.uint32).astype(np.int64)
        ranked <<= 32
        ranked |= np.arange(len(real))
        ranked.partition(-count)
        chosen = ranked[-count:].astype(index)
        return real[chosen], chosen

    def _decode(self, data: Array, size: int) -> Array:
        count, index = self._plan(size)
        out = np.zeros(size, _FLOAT)
        out[data[4 * count :].view(index)] = data[: 4 * count].view(_FLOAT)
        return out


NAMED: dict[str, type[Codec]] = {"fp16": Float16, "bf16": BFloat16, "int8": Int8, "sign": Sign}


def codec_for(compress: str | float | None, core: Any = None) -> Codec | None:
    """A number is the fraction of `TopK`."""
    if compress is None:
        return None
    return NAMED[compress](core) if isinstance(compress, str) else Largest(compress)
