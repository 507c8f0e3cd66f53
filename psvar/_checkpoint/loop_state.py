"""What a resumable loop adds to a checkpoint: each worker's position and its own arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._checkpoint.io_group import IoGroup
from psvar._checkpoint.manifest import ARRAY, VALUES, Entry, Loop, Manifest
from psvar._checkpoint.requests import LoopRequest
from psvar._checkpoint.source import Source
from psvar._checkpoint.tensors import Tensor
from psvar._data.dtypes import Array
from psvar._data.network import Buffer
from psvar._protocol import wording

STATE_PREFIX = "state:"


def own_prefix(worker: int) -> str:
    return f"worker{worker}:"


class Section(NamedTuple):
    """Values as JSON, which names the arrays among them."""

    nodes: dict[str, Any]
    tensors: Sequence[Tensor] = ()

    def without(self, names: set[str]) -> "Section":
        nodes = {name: node for name, node in self.nodes.items() if name not in names}
        kept = set(_arrays_in(nodes.values()))
        return Section(nodes, [tensor for tensor in self.tensors if tensor.name in kept])


def _arrays_in(nodes: Iterable[Any]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, dict):
            yield from (
                [node["name"]] if node["type"] == "array" else _arrays_in(node.get("items", ()))
            )


class Snapshot(NamedTuple):
    """One worker between two passes."""

    state: Section = Section({})
    local: Section = Section({})
    iterable: Section = Section({})
    unsynced: Section = Section({})
    gradients: Section = Section({})
    synced_since: Callable[[], set[str]] = set  # the names in `unsynced` that are out of date
    error: str = ""  # if it could not be taken


class LoadedArrays(Mapping[str, tuple[Entry, Array]]):
    """Those that one worker needs of a checkpoint, as bytes."""

    def __init__(self, manifest: Manifest, worker: int | None, workers: int) -> None:
        is_alike = manifest.loop is not None and len(manifest.loop.workers) == workers
        self._prefixes = {
            each: (STATE_PREFIX, *[own_prefix(each)] * is_alike) for each in range(workers)
        }
        self._entries = [entry for entry in manifest.entries if entry.kind == ARRAY]
        self._arrays = {
            entry.name: (entry, np.empty(entry.nbytes, np.uint8))
            for entry in (() if worker is None else self._needed_by(worker))
        }

    def __getitem__(self, name: str) -> tuple[Entry, Array]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def fill(self, io: IoGroup, source: Source, workers: Sequence[int]) -> None:
        """All ranks call it. The leader reads for a worker that cannot see the files."""
        io.serve = self._put
        files = {piece.file for entry, _ in self.values() for piece in entry.pieces}
        blind = io.stage(
            lambda: not all(map(source.has, files)),
            lambda answers: [rank for rank, is_blind in answers.items() if is_blind],
        )
        served = blind if io.leads else []

        def read() -> None:
            for rank in dict.fromkeys(
                [io.rank] * (io.rank in workers and io.rank not in blind) + served
            ):
                for entry in self._needed_by(workers.index(rank)):
                    self._read(io, source, entry, rank)

        io.stage(read)

    def _needed_by(self, worker: int) -> list[Entry]:
        return [each for each in self._entries if each.name.startswith(self._prefixes[worker])]

    def _read(self, io: IoGroup, source: Source, entry: Entry, rank: int) -> None:
        for piece in entry.pieces:
            stretch = piece.arrays[VALUES]
            with source.shard(piece.file, io.serve_waiting) as reader:
                if rank == io.rank:
                    reader.check(stretch, entry.label, self[entry.name][1])
                    continue
                start = 0
                for block in reader.blocks(stretch, entry.label):
                    io.ask(rank, (entry.name, start), [block])
                    start += len(block)

    def _put(self, _reader: int, request: Any, buffers: Sequence[Buffer]) -> None:
        name, start = request
        block = np.frombuffer(buffers[0], np.uint8)
        self[name][1][start : start + len(block)] = block


def misfits(loop: Loop | None, request: LoopRequest, workers: int) -> Iterator[str]:
    """For a strict load."""
    sides = {"state": (loop.state if loop else {}, request.state_names)}
    if loop is None or len(loop.workers) == workers:
        locals_ = (worker.local for worker in (loop.workers if loop else ()))  # a lost one has none
        sides["local"] = next(filter(None, locals_), {}), request.local_names
    for argument, (saved, given) in sides.items():
        for side, names in {
            f"in the checkpoint's {argument} but not given": saved.keys() - set(given),
            f"given as {argument} but not in the checkpoint": set(given) - saved.keys(),
        }.items():
            if names:
                yield (
                    f"{side}: {wording.some(sorted(map(repr, names)), 8)}. Give the same names, or "
                    "pass strict=False to skip these."
                )
