"""The safetensors layout and its checksums. The safetensors package cannot write in blocks."""

import functools
import importlib
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._checkpoint.manifest import Stretch, itemsize
from psvar._data.dtypes import Array

# Small enough to stay in the cache between its checksum and its copy.
BLOCK_BYTES = 512 << 10

_CODES = {
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "complex64": "F32", "complex128": "F64", "int32": "I32", "int64": "I64", "uint64": "U64",
    "bool": "BOOL", "int8": "I8", "int16": "I16", "uint8": "U8", "uint16": "U16", "uint32": "U32",
}  # fmt: skip


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[Array]]  # contiguous, and in order

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)

    def copied(self) -> "Tensor":
        """Into one array, which gets huge pages and goes back to the system afterwards."""
        whole, start = np.empty(self.nbytes, np.uint8), 0
        for block in map(raw, self.blocks()):
            whole[start : (start := start + len(block))] = block
        assert start == len(whole)
        return self._replace(blocks=lambda: [whole])

    def finding_nan(self, on_nan: Callable[[], object]) -> "Tensor":
        """The same tensor. It looks at each block as that passes, while it is in the cache."""

        def blocks() -> Iterator[Array]:
            for block in self.small_blocks():
                if _has_nan(block, self.dtype):
                    on_nan()
                yield block

        return self._replace(blocks=blocks)

    def has_nan(self) -> bool:
        return any(_has_nan(block, self.dtype) for block in self.small_blocks())

    def small_blocks(self) -> Iterator[Array]:
        """As bytes."""
        for data in map(raw, self.blocks()):
            yield from (data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))


def _has_nan(block: Array, dtype: str) -> bool:
    if dtype == "bfloat16":  # which numpy lacks
        return bool((block.view(np.uint16) & 0x7FFF).max() > 0x7F80)
    return dtype.startswith(("float", "complex")) and bool(np.isnan(block.view(dtype)).any())


@functools.cache
def crc32() -> Callable[[Any, int], int]:
    """zlib's CRC-32, from the several times faster zlib-ng where that is installed."""
    try:
        function: Callable[[Any, int], int] = importlib.import_module("zlib_ng.zlib_ng").crc32
    except ImportError:
        return zlib.crc32
    return function


def checksum(tensor: Tensor) -> int:
    return functools.reduce(lambda crc, block: crc32()(raw(block), crc), tensor.blocks(), 0)


def raw(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def write(
    tensors: Sequence[Tensor],
    put: Callable[[Array], object],
    metadata: Mapping[str, str] | None = None,
) -> tuple[Stretch, dict[str, Stretch]]:
    """Passes a whole file's bytes to `put`. Returns where the header and each tensor lie."""
    ordered = sorted(tensors, key=lambda tensor: -itemsize(tensor.dtype))  # so all are aligned
    header = _header(ordered, metadata)
    put(np.frombuffer(header, np.uint8))
    offset, stretches, update = len(header), {}, crc32()
    for tensor in ordered:
        crc, end = 0, offset
        for block in tensor.small_blocks():
            crc, end = update(block, crc), end + len(block)
            put(block)
        assert end - offset == tensor.nbytes
        stretches[tensor.name], offset = Stretch(offset, tensor.nbytes, crc), end
    return Stretch(0, len(header), zlib.crc32(header)), stretches


def _header(tensors: Sequence[Tensor], metadata: Mapping[str, str] | None) -> bytes:
    fields: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for tensor in tensors:
        # A complex number is its two parts, along a last axis.
        shape = [*tensor.shape, 2] if tensor.dtype.startswith("complex") else tensor.shape
        span = offset, offset + tensor.nbytes
        fields[tensor.name] = {"dtype": _CODES[tensor.dtype], "shape": shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
