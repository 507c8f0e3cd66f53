"""The manifest: what a checkpoint holds, and where in its shard files each array lies."""

import io
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from psvar._checkpoint import nodes
from psvar._data.dtypes import OF_TABLES
from psvar._errors import CheckpointError

NAME = "manifest.json"
FORMAT = "psvar-checkpoint"
VERSION = 3
# Room for over a million arrays. Parsing takes several times as much memory.
MAX_BYTES = 256 << 20
_LIMIT = f"a manifest may have {MAX_BYTES >> 20} MiB at most"
# Every other file that psvar writes has such a name. The digits are random for each save.
OWN_FILE = re.compile(r"psvar-([0-9a-f]{32})(-[0-9]{5,}\.safetensors|\.pending)")

VARIABLE, TABLE, OPEN_TABLE = "variable", "table", "open table"
ARRAY = "array"  # of a loop's state
ARRAY_DTYPES = (*OF_TABLES, "bool")
VALUES, KEYS, COUNTS, SCORES, SLOTS = "values", "keys", "counts", "scores", "slots"
# Of the keys that a table has not admitted yet: their pushes, and when the last one came.
CANDIDATE_COLUMNS = {COUNTS: ("int64", 1), SCORES: ("int64", 1), KEYS: ("uint64", 1)}
_BOOKKEEPING = re.compile(r"extra:|rank\d+:|worker\d+:(generators|iterable)/")
_ITEMSIZES = {"bool": 1, "int8": 1, "uint8": 1, "bfloat16": 2, "complex64": 8, "complex128": 16}
GOES_ON = -1  # in place of a checksum, which comes with the array's last part
_CHECKSUM = b'"crc32": '


class DamagedError(CheckpointError):
    """A file is missing, cut or altered, so that an older checkpoint may serve instead."""


class Stretch(NamedTuple):
    """An array's bytes in a shard file."""

    offset: int
    nbytes: int
    crc32: int


class ShardFile(NamedTuple):
    name: str
    nbytes: int
    header: Stretch

    @property
    def number(self) -> int:
        """The one in its name."""
        return int(self.name.rpartition("-")[2].partition(".")[0])


class Patch(NamedTuple):
    """Gives a table's piece the length `rows`, and replaces `size` of those, at its slots."""

    file: int
    rows: int
    size: int
    arrays: dict[str, Stretch]


class Piece(NamedTuple):
    """One server's part: `size` elements of a flat variable from `start` on, or `size` rows."""

    file: int
    start: int
    size: int
    arrays: dict[str, Stretch]  # by role
    patches: tuple[Patch, ...] = ()  # the oldest first

    @property
    def rows(self) -> int:
        return self.patches[-1].rows if self.patches else self.size

    def renumbered(self, new_file: Callable[[int], int]) -> "Piece":
        patches = tuple(each._replace(file=new_file(each.file)) for each in self.patches)
        return self._replace(file=new_file(self.file), patches=patches)


def part_of(layer: Piece | Patch, start: int, stop: int) -> Piece:
    arrays = {}
    for role, (offset, nbytes, crc32) in layer.arrays.items():
        each, last = nbytes // layer.size, crc32 if stop == layer.size else GOES_ON
        arrays[role] = Stretch(offset + start * each, (stop - start) * each, last)
    return Piece(layer.file, 0, stop - start, arrays)


class Entry(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]  # an open table's begins with its number of rows
    dtype: str
    state: tuple[str, ...]  # the dtype of each array kept beside the values
    optimizer: str | None  # its class
    updates: int
    lr: float | None  # if set_learning_rate has replaced the declared one
    pieces: tuple[Piece, ...]
    # These are left out where they have their defaults.
    row_state: tuple[str, ...] = ()  # the dtype of each array with one number for each row
    evict: str | None = None  # what the rows' scores mean, if they have any
    candidates: tuple[Piece, ...] = ()
    init: tuple[Any, ...] = ()  # how a table's rows start. Version 3 has it.

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name!r}"

    @property
    def is_table(self) -> bool:
        return self.kind in (TABLE, OPEN_TABLE)

    @property
    def width(self) -> int:
        """How many elements make one unit of a piece's size."""
        return math.prod(self.shape[1:]) if self.is_table else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)

    def columns(self) -> dict[str, tuple[str, int]]:
        """The dtype and width of each of a piece's arrays, by role."""
        columns = {VALUES: (self.dtype, self.width)}
        columns |= {f"state{slot}": (kind, self.width) for slot, kind in enumerate(self.state)}
        if self.is_table:
            columns |= {f"row_state{n}": (kind, 1) for n, kind in enumerate(self.row_state)}
            columns |= {COUNTS: ("int64", 1)} if self.optimizer else {}
            columns |= {SCORES: ("int64", 1)} if self.evict else {}
            columns[KEYS] = "uint64", 1
        return columns


class LoopWorker(NamedTuple):
    """The dicts have a node for each name. `_api/checkpoints/storable.py` says what a node is."""

    is_finished: bool
    local: dict[str, Any]
    iterable: dict[str, Any]
    unsynced: dict[str, Any]
    gradients: dict[str, Any]
    state: dict[str, Any]  # the entries that differ from the furthest worker's
    generators: dict[str, Any]


class Loop(NamedTuple):
    """Since version 3 a save by hand has it too."""

    clock: int
    state: dict[str, Any]
    workers: tuple[LoopWorker, ...]


class Manifest(NamedTuple):
    step: int
    worker_steps: tuple[int, ...]
    extra: Any  # a node
    files: tuple[ShardFile, ...]
    entries: tuple[Entry, ...]
    loop: Loop | None = None
    before_nan: str | None = None  # if it has a new NaN: the last of its series without

    def position_of(self, worker: int, workers: int) -> int:
        """Where a loop goes on, in a job of so many workers."""
        if not self.loop:  # then the workers' steps are clocks, which barriers have raised
            return self.step
        if len(self.worker_steps) == workers:
            return self.worker_steps[worker]
        each = zip(self.loop.workers, self.worker_steps, strict=True)
        return min((at for own, at in each if not own.is_finished), default=self.step)


def itemsize(dtype: str) -> int:
    return _ITEMSIZES.get(dtype) or int(dtype[-2:]) // 8


def is_listed(entry: Entry) -> bool:
    """Whether it is one of the user's arrays, and not kept for psvar's own use."""
    is_own = _BOOKKEEPING.match(entry.name) or entry.name.endswith(nodes.LIST_SUFFIX)
    return not (entry.kind == ARRAY and is_own)


def dump(manifest: Manifest) -> bytes:
    """Raises CheckpointError rather than give what a load would refuse."""
    data = _encode(manifest)
    if len(data) > MAX_BYTES:
        raise CheckpointError(
            f"the checkpoint's manifest would have {len(data):,} bytes, and {_LIMIT}. Keep large "
            "data in arrays, or use fewer variables, tables or servers."
        )
    parse(data, "the new manifest")
    return data


def _encode(manifest: Manifest) -> bytes:
    """The last field is the checksum of all bytes before it."""
    fields = {"format": FORMAT, "version": VERSION, **manifest._asdict()}
    fields |= {"files": _plain(manifest.files), "entries": _plain(manifest.entries)}
    if loop := fields.pop("loop"):
        fields["loop"] = loop._asdict() | {"workers": [each._asdict() for each in loop.workers]}
    for entry in fields["entries"]:
        if "init" in entry:
            entry["init"] = list(map(nodes.of_number, entry["init"]))
    # An indent would make json several times slower.
    lines = (
        f' "{name}": {json.dumps(value, allow_nan=False)},\n' for name, value in fields.items()
    )
    data = "".join(["{\n", *lines, " "]).encode()
    return data + _CHECKSUM + b"%d\n}\n" % zlib.crc32(data)


def _plain(item: Any) -> Any:
    if isinstance(item, dict) or hasattr(item, "_asdict"):
        fields = item if isinstance(item, dict) else item._asdict()
        optional = getattr(item, "_field_defaults", ())
        return {name: _plain(each) for name, each in fields.items() if each or name not in optional}
    return list(map(_plain, item)) if isinstance(item, tuple) else item


def read(file: io.FileIO) -> bytes:
    if (nbytes := os.fstat(file.fileno()).st_size) > MAX_BYTES:
        raise DamagedError(f"{file.name} is too large: it has {nbytes:,} bytes, and {_LIMIT}.")
    return file.readall()


def parse(data: bytes, path: str) -> Manifest:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is cut or altered: it is not JSON ({error}).") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise DamagedError(f"{path} is not the manifest of a psvar checkpoint.")
    if type(version := fields.get("version")) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this psvar reads up to version {VERSION}. "
            "Install a newer psvar."
        )
    if zlib.crc32(data[: data.rfind(_CHECKSUM)]) != fields.get("crc32"):
        hint = " Its line endings were changed: copy it as binary." if b"\r\n" in data else ""
        raise DamagedError(f"{path} has been altered: its checksum does not match.{hint}")
    try:
        manifest = _manifest(fields)
        fault = next(_faults(manifest), None)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        fault = f"a field is missing or wrong ({error!r})"
    if fault:
        raise DamagedError(f"{path} is not valid: {fault}.")
    return manifest


def _manifest(fields: dict[str, Any]) -> Manifest:
    def layer(kind: Any, arrays: dict[str, Any], **rest: Any) -> Any:
        return kind(arrays={role: Stretch(**where) for role, where in arrays.items()}, **rest)

    def piece(patches: Any = (), **rest: Any) -> Any:
        return layer(Piece, patches=tuple(layer(Patch, **each) for each in patches), **rest)

    def entry(shape: list[int], state: list[str], pieces: list[Any], **rest: Any) -> Entry:
        parts = tuple(piece(**each) for each in pieces)
        rest["row_state"] = tuple(rest.get("row_state", ()))
        rest["candidates"] = tuple(piece(**each) for each in rest.get("candidates", ()))
        rest["init"] = tuple(nodes.plain(each, np.array) for each in rest.get("init", ()))
        return Entry(shape=tuple(shape), state=tuple(state), pieces=parts, **rest)

    def loop(workers: list[Any], **rest: Any) -> Loop:
        return Loop(
            workers=tuple(LoopWorker(**{"state": {}, "generators": {}} | each) for each in workers),
            **rest,
        )

    return Manifest(
        fields["step"],
        tuple(fields["worker_steps"]),
        fields["extra"] if fields["version"] > 2 else {"type": "json", "value": fields["extra"]},
        tuple(ShardFile(f["name"], f["nbytes"], Stretch(**f["header"])) for f in fields["files"]),
        tuple(entry(**each) for each in fields["entries"]),
        loop(**fields["loop"]) if "loop" in fields else None,
        fields.get("before_nan"),
    )


def _are_counts(*numbers: object) -> bool:
    return all(type(number) is int and 0 <= number < 2**63 for number in numbers)


def _faults(manifest: Manifest) -> Iterator[str]:
    if not _are_counts(manifest.step, *manifest.worker_steps):
        yield "a step is no count"
    if not re.fullmatch(r"(step-[0-9]+)?", manifest.before_nan or ""):
        yield "before_nan names no checkpoint"
    if (loop := manifest.loop) and not _is_whole_loop(loop, len(manifest.worker_steps)):
        yield "its loop lacks a part"
    for file in manifest.files:
        if not OWN_FILE.fullmatch(file.name) or file.name.endswith(".pending"):
            yield f"{file.name!r} is not the name of a shard file in its folder"
        if not _lies_in(file.header, file):
            yield f"the header of {file.name} lies outside it"
    if len({entry.name for entry in manifest.entries}) < len(manifest.entries):
        yield "a name comes twice"
    for entry in manifest.entries:
        if not _is_known(entry):
            yield f"{entry.name!r} has an unknown kind, dtype or shape"
        pieces = [(piece, entry.columns()) for piece in entry.pieces]
        pieces += [(piece, CANDIDATE_COLUMNS) for piece in entry.candidates]
        if not all(_is_whole(*each, manifest.files) for each in pieces):
            yield f"an array of {entry.label} has the wrong size or lies outside its file"
        if not _is_covered(entry):
            yield f"the pieces of {entry.label} do not make up its shape"


def _is_whole_loop(loop: Loop, workers: int) -> bool:
    sections = [loop.state, *(section for worker in loop.workers for section in worker[1:])]
    are_dicts = all(isinstance(section, dict) for section in sections)
    return are_dicts and len(loop.workers) == workers > 0 and _are_counts(loop.clock)


def _is_known(entry: Entry) -> bool:
    dtypes = ARRAY_DTYPES if entry.kind == ARRAY else OF_TABLES
    return (
        isinstance(entry.name, str)
        and (entry.kind in (VARIABLE, ARRAY) or (entry.is_table and entry.width > 0))
        and all(kind in dtypes for kind in (entry.dtype, *entry.state, *entry.row_state))
        and entry.evict in (None, "lru", "lfu")
        and (entry.kind == OPEN_TABLE or not (entry.evict or entry.candidates))
        and _are_counts(entry.updates, *entry.shape)
        and (entry.lr is None or 0 <= entry.lr < math.inf)
    )


def _lies_in(stretch: Stretch, file: ShardFile) -> bool:
    return _are_counts(*stretch, file.nbytes) and stretch.offset + stretch.nbytes <= file.nbytes


def _is_whole(
    piece: Piece, columns: dict[str, tuple[str, int]], files: tuple[ShardFile, ...]
) -> bool:
    def fits(layer: Piece | Patch, columns: dict[str, tuple[str, int]]) -> bool:
        return _are_counts(*layer[:3]) and all(
            _lies_in(layer.arrays[role], files[layer.file])
            and layer.arrays[role].nbytes == layer.size * width * itemsize(dtype)
            for role, (dtype, width) in columns.items()
        )

    patched = columns | {SLOTS: ("int64", 1)}
    return (
        fits(piece, columns)
        and all(KEYS in columns and fits(each, patched) for each in piece.patches)
        and piece.rows <= piece.size + sum(each.size for each in piece.patches)
    )


def _is_covered(entry: Entry) -> bool:
    if entry.is_table:
        return sum(piece.rows for piece in entry.pieces) == entry.shape[0]
    ends = itertools.accumulate((piece.size for piece in entry.pieces), initial=0)
    return [*(piece.start for piece in entry.pieces), math.prod(entry.shape)] == list(ends)
