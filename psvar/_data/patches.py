"""The exact encoding by which only what has changed crosses the network.

A patch lists the 4-byte words in which an array's bits differ from a base that the receiver has.
Without a base they differ from a background that fills most of the array, and stands for no change:
zero of either sign, or an end of the range, such as an infinity. The bytes of a patch:

    8                 the background
    6 for each word   how many words lie between it and the last one, and its bits
    0 to 3            the array's end, which makes no whole word

A patch is at most half as long as its array, so the length tells which of the two was sent.
This is the reference for `_native/patches.c`.
"""

from typing import Any

import numpy as np

from psvar._data.dtypes import Array, DType

# So that it travels as one message. With 256 KiB it has room for a sixth of the words.
LONGEST_IN_A_REDUCTION = 60 << 10

_ENTRY = np.dtype([("gap", np.uint16), ("bits", np.uint32)])
_LONGEST_GAP = 1 << 16  # so far apart, a word is listed whether it differs or not
_BLOCK = 16 * _LONGEST_GAP  # the words that are compared at once
# Places from 0 to 2**32, spread by the golden ratio so that no width of rows fits them.
_SAMPLES = np.arange(64, dtype=np.uint64) * np.uint64(2654435761) % np.uint64(1 << 32)


def write(room: Array, data: Array, base: Array | None, core: Any) -> int:
    """Writes a patch, and returns its length, or 0 if too much differs. The arrays are bytes."""
    if core:
        return int(core.write_patch(room, data, base))
    most, rest = min(len(room), len(data) // 2), len(data) % 4
    if most < 8 + rest:
        return 0
    places = _SAMPLES * np.uint64(len(data) // 8) >> np.uint64(32)
    samples = _words(data, np.uint64)[places]
    background = np.sort(samples)[32:33] if base is None else np.zeros(1, np.uint64)
    if (samples == (background if base is None else _words(base, np.uint64)[places])).sum() <= 32:
        return 0
    bits = int(background[0])
    if bits & ~0x8000_8000_8000_8000 and ~bits >> 58 & 31:
        return 0
    words, end = _words(data), 8
    room[:end] = background.view(np.uint8)
    filler = np.tile(background, min(len(words), _BLOCK) // 2 + 1).view(np.uint32)
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        differs = block != (filler if base is None else _words(base)[start:])[: len(block)]
        differs[_LONGEST_GAP - 1 :: _LONGEST_GAP] = True
        found = np.flatnonzero(differs)
        if (stop := end + len(found) * _ENTRY.itemsize) + rest > most:
            return 0
        entries, end = room[end:stop].view(_ENTRY), stop
        entries["gap"], entries["bits"] = np.diff(found, prepend=-1) - 1, block[found]
    room[end : end + rest] = data[len(data) - rest :]
    return end + rest


def read(data: Array, patch: Array, has_base: bool, core: Any) -> None:
    """Writes to `data` what the patch stands for. With `has_base`, it holds that base."""
    if core:
        core.read_patch(data, patch, has_base)
        return
    words, rest = _words(data), len(data) % 4
    if not has_base:
        words[0::2], words[1::2] = patch[:8].view(np.uint32)
    entries = patch[8 : len(patch) - rest].view(_ENTRY)
    words[np.cumsum(entries["gap"] + np.int64(1), dtype=np.int64) - 1] = entries["bits"]
    data[len(data) - rest :] = patch[len(patch) - rest :]


def expand(room: Array, length: int) -> None:
    """Replaces the patch at the start of these bytes by what it stands for."""
    read(room, room[:length].copy(), False, None)


def encode(array: Array, core: Any, base: Array | None = None) -> Array:
    """A patch of this flat array, or else the array itself."""
    room = np.empty(array.nbytes // 2, np.uint8)
    length = write(room, array.view(np.uint8), base if base is None else base.view(np.uint8), core)
    return room[:length] if length else array


def decode(buffer: Any, size: int, dtype: DType, core: Any) -> Array:
    """The array of which `encode` has made these bytes, with no base."""
    data = np.frombuffer(buffer, np.uint8)
    if len(data) < size * dtype.itemsize:
        patch, data = data, np.empty(size * dtype.itemsize, np.uint8)
        read(data, patch, False, core)
    return data.view(dtype)


def _words(data: Array, dtype: type[np.generic] = np.uint32) -> Array:
    return np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)
