"""What a checkpoint holds beside variables and tables: the entries, and each rank's own arrays."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._checkpoint import nodes, tensors
from psvar._checkpoint.io_group import IoGroup
from psvar._checkpoint.manifest import ARRAY, VALUES, Entry, Loop
from psvar._checkpoint.requests import LoadRequest
from psvar._checkpoint.source import Source
from psvar._checkpoint.tensors import Tensor
from psvar._data.dtypes import Array
from psvar._data.network import Buffer
from psvar._protocol import wording

STATE_PREFIX, EXTRA_PREFIX = "state:", "extra:"


def own_prefix(worker: int) -> str:
    return f"worker{worker}:"


class Section(NamedTuple):
    """Values as JSON, which names the arrays among them."""

    nodes: dict[str, Any]
    tensors: Sequence[Tensor] = ()

    def copied(self) -> "Section":
        return Section(self.nodes, [each.copied() for each in self.tensors])

    def without(self, names: set[str]) -> "Section":
        rest = {name: node for name, node in self.nodes.items() if name not in names}
        found = (leaf for node in rest.values() for _, leaf in nodes.leaves(node))
        kept = {leaf.get("name") for leaf in found if isinstance(leaf, dict)}
        return Section(rest, [tensor for tensor in self.tensors if tensor.name in kept])

    def with_nan(self, names: Iterable[str]) -> set[str]:
        """Those among these whose arrays have one."""
        arrays = {each.name: each for each in self.tensors}
        return {
            name
            for name in names
            for _, leaf in nodes.leaves(self.nodes.get(name))
            if nodes.is_named(leaf) and leaf["type"] == "array" and arrays[leaf["name"]].has_nan()
        }

    def checksums(self) -> list[dict[str, Any]]:
        """Of the nodes, and of the tensors."""
        return [
            {name: zlib.crc32(json.dumps(node).encode()) for name, node in self.nodes.items()},
            {each.name: (each.dtype, each.shape, tensors.checksum(each)) for each in self.tensors},
        ]

    def unlike(self, ours: list[Any], theirs: list[Any], prefix: str) -> "Section":
        """What differs, by the checksums. Its arrays get the prefix, and then hide the others."""
        names, arrays = (
            {name for name in own if own[name] != other.get(name)}
            for own, other in zip(ours, theirs, strict=True)
        )
        return Section(
            {name: node for name, node in self.nodes.items() if name in names},
            [
                each._replace(name=prefix + each.name)
                for each in self.tensors
                if each.name in arrays
            ],
        )


class Snapshot(NamedTuple):
    """One worker at a save."""

    # Named as the fields of `LoopWorker`, and "extra".
    sections: Mapping[str, Section] = {}
    is_finished: bool = False  # whether its iterable has run out
    has_quit: bool = False
    synced_since: Callable[[], set[str]] = set  # the names in "unsynced" that are out of date
    watched: Sequence[str] = ()  # the entries of "state" to look through for a NaN
    error: str = ""  # if it could not be taken

    def copied(self) -> "Snapshot":
        """Or else its arrays must stay as they are until they are written."""
        return self._replace(sections={name: each.copied() for name, each in self.sections.items()})


def read_arrays(
    io: IoGroup, source: Source, prefixes: Sequence[str]
) -> dict[str, tuple[Entry, Array]]:
    """Those whose names begin so, as bytes. All ranks call it, each with its own prefixes.

    The leader reads for a rank that cannot see the files.
    """

    def needed(prefixes: Sequence[str]) -> list[Entry]:
        entries, starts = source.manifest.entries, tuple(prefixes)
        return [each for each in entries if each.kind == ARRAY and each.name.startswith(starts)]

    def put(_reader: int, request: Any, buffers: Sequence[Buffer]) -> None:
        (name, start), block = request, np.frombuffer(buffers[0], np.uint8)
        arrays[name][1][start : start + len(block)] = block

    def read(wishes: Mapping[int, Sequence[str]]) -> None:
        for rank, entry in ((r, each) for r in wishes for each in needed(wishes[r])):
            for piece in entry.pieces:
                with source.shard(piece.file, io.serve_waiting) as reader:
                    start = 0
                    for block in reader.blocks(piece.arrays[VALUES], entry.label):
                        io.ask(rank, (entry.name, start), [block])
                        start += len(block)

    arrays = {entry.name: (entry, np.empty(entry.nbytes, np.uint8)) for entry in needed(prefixes)}
    files, io.serve = {piece.file for entry, _ in arrays.values() for piece in entry.pieces}, put
    blind = io.stage(
        lambda: () if all(map(source.has, files)) else prefixes,
        lambda wishes: {rank: each for rank, each in wishes.items() if each},
    )
    own = {} if io.rank in blind else {io.rank: prefixes}
    io.stage(lambda: read(own | (blind if io.leads else {})))
    return arrays


def misfits(loop: Loop | None, request: LoadRequest, workers: int, is_loop: bool) -> Iterator[str]:
    """For a strict load. One by hand may leave out `local` as a whole."""
    sides: dict[str, tuple[Iterable[str], Iterable[str]]] = {
        "state": (loop.state if loop else {}, request.state_names)
    }
    is_alike = loop is None or len(loop.workers) == workers
    if is_alike and (is_loop or request.local_names):
        locals_ = (worker.local for worker in (loop.workers if loop else ()))  # a lost one has none
        sides["local"] = next(filter(None, locals_), {}), request.local_names
    elif request.local_names and not is_loop:
        yield "another number of workers has saved it, so its local fits none. Leave out local."
    for argument, (saved, given) in sides.items():
        for side, names in {
            f"in the checkpoint's {argument} but not given": set(saved) - set(given),
            f"given as {argument} but not in the checkpoint": set(given) - set(saved),
        }.items():
            if names:
                yield (
                    f"{side}: {wording.some(sorted(map(repr, names)), 8)}. Pass the same names as "
                    f"{argument}=, or strict=False to skip these."
                )
