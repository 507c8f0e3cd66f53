"""Every rank's part in a save. Each writes its own files, through the leader if it must."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psvar._checkpoint import folder, manifest, tensors
from psvar._checkpoint.io_group import IoGroup
from psvar._checkpoint.local_shards import LocalShard, VariableShard
from psvar._checkpoint.loop_series import LoopSeries
from psvar._checkpoint.loop_state import Section, Snapshot, own_prefix
from psvar._checkpoint.manifest import (
    ARRAY,
    OPEN_TABLE,
    VALUES,
    Entry,
    Loop,
    LoopWorker,
    Manifest,
    Piece,
    ShardFile,
    Stretch,
)
from psvar._checkpoint.shard_files import ShardFiles, Written
from psvar._checkpoint.tensors import Tensor
from psvar._data.dtypes import Array, dtype_named
from psvar._data.network import Buffer
from psvar._errors import CheckpointError
from psvar._protocol.membership import Membership

# A smaller checkpoint is written sooner than the training would notice.
_LEAST_BYTES_BEHIND = 16 << 20


class Contents(NamedTuple):
    """What a save holds beside the shards."""

    step: int
    worker_steps: tuple[int, ...]
    clock: int
    own: Snapshot | None  # on a worker
    held_back: Sequence[Tensor] = ()


class _Own(NamedTuple):
    """What a rank has written beside its shards. Its pieces have yet to get their file's number."""

    file: ShardFile | None
    entries: list[Entry]
    nodes: dict[str, dict[str, Any]]  # of each section of its snapshot
    is_finished: bool
    with_nan: set[str]


class _Owed(NamedTuple):
    name: str
    start: int
    dtype: str


class _Stream:
    """A file that the leader writes for this rank."""

    def __init__(self, io: IoGroup, name: str, token: str) -> None:
        self._io = io
        self._file = name, token
        self._chunk = np.empty(io.chunk_bytes + tensors.BLOCK_BYTES, np.uint8)
        self._filled = 0

    def write(self, data: Array) -> None:
        for start in range(0, len(data), tensors.BLOCK_BYTES):
            block = data[start : start + tensors.BLOCK_BYTES]
            self._chunk[self._filled : self._filled + len(block)] = block
            self._filled += len(block)
            if self._filled >= self._io.chunk_bytes:
                self._send(is_last=False)

    def finish(self) -> None:
        self._send(is_last=True)

    def _send(self, is_last: bool) -> None:
        self._io.ask(self._io.leader, (*self._file, is_last), [self._chunk[: self._filled]])
        self._filled = 0


class Behind(NamedTuple):
    """Lets a save copy this rank's arrays, and write them while the training goes on."""

    has_room: Callable[[Mapping[int, int]], bool]  # given the bytes of each rank
    release: Callable[[], None]


class Save:
    def __init__(
        self,
        io: IoGroup,
        membership: Membership,
        shards: Mapping[str, LocalShard],
        path: Path,
        contents: Contents,
    ) -> None:
        self._io = io
        self._servers, self._workers = membership.servers, membership.workers
        self._shards = shards
        self._path = path
        self._contents = contents
        self._snapshot = own = contents.own or Snapshot()
        self._sections = {"state": Section({}), **own.sections}
        if "unsynced" in own.sections:
            self._sections["unsynced"] = own.sections["unsynced"].without(own.synced_since())
        self._sections["held back"] = Section({}, contents.held_back)
        self._with_nan: set[str] = set()  # of the entries
        self._files: dict[str, folder.NewFile] = {}

    def run(self, loop: LoopSeries | None = None, behind: Behind | None = None) -> None:
        io, draft = self._io, folder.Draft(self._path, loop.newest if loop else None)
        io.task, io.serve = f"save the checkpoint at {self._path}", self._serve
        shards = ShardFiles(self._shards, loop.written if loop else None)
        written = Written()
        if loop:  # if this save fails, the next is whole
            loop.written = written

        def prepare() -> tuple[int, int, bool]:
            if self._snapshot.error:
                raise CheckpointError(self._snapshot.error)
            if extra := self._sections.get("extra"):  # too large a one is refused at once
                manifest.dump(Manifest(0, (), extra.nodes["extra"], (), ()))
            self._send_held_back()
            shards.find_changes()
            own = sum(tensor.nbytes for tensor in self._own_tensors())
            return own + shards.whole_bytes, own + shards.nbytes, self._snapshot.has_quit

        def plan(told: dict[int, tuple[int, int, bool]]) -> tuple[int, bool, dict[int, int], int]:
            steps = dict(zip(self._workers, self._contents.worker_steps, strict=True))
            if not (live := [rank for rank in steps if rank in told]):
                raise CheckpointError("all workers are lost.")
            furthest = max(live, key=lambda rank: (steps[rank], not told[rank][2]))
            may_patch = bool(loop and loop.can_be_linked_to())
            sizes = {rank: new if may_patch else whole for rank, (whole, new, _) in told.items()}
            return furthest, may_patch, sizes, sum(whole for whole, _, _ in told.values())

        def begin(checksums: dict[int, Any]) -> tuple[str, Any]:
            if loop:
                loop.make_room(sum(sizes.values()) / max(whole, 1))
            draft.begin()
            return draft.token, checksums.get(furthest)

        def write() -> tuple[Written, _Own]:
            nonlocal written
            if io.rank in self._servers:
                written = shards.write(functools.partial(self._write_shards, token))
            return written, self._write_own(token)

        def commit(results: dict[int, tuple[Written, _Own]]) -> bool:
            shares = [results[rank][0] for rank in self._servers]
            new = self._manifest(shares, {r: own for r, (_, own) in results.items()}, furthest)
            with_nan = results[furthest][1].with_nan.union(*(each.with_nan for each in shares))
            if loop is None:
                draft.commit(new)
                return False
            return loop.commit(draft, new, with_nan)

        try:
            furthest, may_patch, sizes, whole = io.stage(prepare, plan)
            if not may_patch:
                shards.patches.clear()
            if behind and whole >= _LEAST_BYTES_BEHIND and behind.has_room(sizes):
                shards.copy()
                self._sections = {name: each.copied() for name, each in self._sections.items()}
                behind.release()
            state = self._sections["state"]
            ours = state.checksums() if len(self._workers) > 1 else []
            if io.rank == furthest:
                self._with_nan = state.with_nan(self._snapshot.watched)
            token, theirs = io.stage(lambda: ours if io.rank == furthest else None, begin)
            # The furthest worker writes `extra` and `state`, and the others only what differs.
            if theirs is not None and io.rank != furthest and io.rank in self._workers:
                unlike = state.unlike(ours, theirs, own_prefix(self._workers.index(io.rank)))
                self._sections |= {"state": unlike, "extra": Section({})}
            if io.stage(write, commit) and loop:
                loop.written = written
        finally:
            for file in self._files.values():
                file.abandon()
            draft.close()

    def _own_tensors(self) -> list[Tensor]:
        return [tensor for section in self._sections.values() for tensor in section.tensors]

    def _manifest(self, written: list[Written], owns: dict[int, _Own], furthest: int) -> Manifest:
        if furthest not in owns:
            raise CheckpointError(
                f"worker {self._workers.index(furthest)} was lost while it saved."
            )
        files = [file for each in written for file in each.all_files]
        entries = [_entry(shard.entry, written) for shard in self._shards.values()]
        for own in owns.values():
            for entry in own.entries:
                entries.append(entry._replace(pieces=(entry.pieces[0]._replace(file=len(files)),)))
            files += [own.file] if own.file else []
        state, extra = owns[furthest].nodes.pop("state"), owns[furthest].nodes.get("extra", {})
        workers = tuple(
            LoopWorker(
                own.is_finished, *(own.nodes.get(name, {}) for name in LoopWorker._fields[1:])
            )
            for own in (owns.get(rank, _Own(None, [], {}, False, set())) for rank in self._workers)
        )
        step, worker_steps, clock, *_ = self._contents
        loop = Loop(clock, state, workers)
        return Manifest(step, worker_steps, extra.get("extra"), tuple(files), tuple(entries), loop)

    def _send_held_back(self) -> None:
        for name, shard in self._shards.items():
            if isinstance(shard, VariableShard):
                for owner, start, change in shard.held_back():
                    self._io.ask(owner, _Owed(name, start, change.dtype.name), [change])

    def _write_shards(
        self, token: str, arrays: Sequence[Tensor], is_apart: bool
    ) -> tuple[ShardFile, dict[str, Stretch]]:
        """A file's number, modulo the servers, tells a load whose it is."""
        count = len(self._servers)
        first = count * (max(*self._servers, *self._workers) + 2) if is_apart else 0
        return self._write(token, first + self._servers.index(self._io.rank), arrays)

    def _write_own(self, token: str) -> _Own:
        arrays, number = self._own_tensors(), len(self._servers) + self._io.rank
        file, where = self._write(token, number, arrays) if arrays else (None, {})
        entries = [
            Entry(name, ARRAY, shape, dtype, (), None, 0, None, (piece,))
            for name, dtype, shape, _ in arrays
            for piece in [Piece(0, 0, math.prod(shape), {VALUES: where[name]})]
        ]
        nodes = {name: section.nodes for name, section in self._sections.items()}
        return _Own(file, entries, nodes, self._snapshot.is_finished, self._with_nan)

    def _write(
        self, token: str, number: int, arrays: Sequence[Tensor]
    ) -> tuple[ShardFile, dict[str, Stretch]]:
        name = folder.shard_name(token, number)
        file = self._open(name, token)

        def put(data: Array) -> None:
            self._io.serve_waiting()
            file.write(data)

        try:
            header, where = tensors.write(arrays, put)
            file.finish()
        except BaseException:
            # Before the leader hears of it: NFS keeps an open file, and with it the folder.
            if isinstance(file, folder.NewFile):
                file.abandon()
            raise
        nbytes = header.nbytes + sum(stretch.nbytes for stretch in where.values())
        return ShardFile(name, nbytes, header), where

    def _open(self, name: str, token: str) -> folder.NewFile | _Stream:
        with contextlib.suppress(OSError):  # the leader's attempt will tell the cause
            if (self._path / folder.pending_name(token)).exists():
                return self._file(name, token)
        return _Stream(self._io, name, token)

    def _file(self, name: str, token: str) -> folder.NewFile:
        if name not in self._files:
            pending = self._path / folder.pending_name(token)
            self._files[name] = folder.NewFile(self._path / name, pending)
        return self._files[name]

    def _serve(self, _: int, request: Any, buffers: Sequence[Buffer]) -> None:
        if isinstance(request, _Owed):
            shard = self._shards[request.name]
            assert isinstance(shard, VariableShard)
            shard.add_owed(request.start, np.frombuffer(buffers[0], dtype_named(request.dtype)))
            return
        name, token, is_last = request
        self._file(name, token).write(buffers[0])
        if is_last:
            self._files[name].finish()


def _entry(entry: Entry, written: Sequence[Written]) -> Entry:
    def pieces(are_candidates: bool) -> Iterator[Piece]:
        files = 0
        for each in written:
            if piece := each.pieces.get((entry.name, are_candidates)):
                yield piece.renumbered(files.__add__)
            files += len(each.all_files)

    entry = entry._replace(
        updates=max(each.updates[entry.name] for each in written),
        pieces=tuple(sorted(pieces(False), key=lambda piece: piece.start)),
        candidates=tuple(pieces(True)),
    )
    rows = sum(piece.rows for piece in entry.pieces)
    return entry._replace(shape=(rows, *entry.shape[1:])) if entry.kind == OPEN_TABLE else entry
