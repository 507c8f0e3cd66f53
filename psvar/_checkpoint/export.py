"""Writes a checkpoint's arrays, block by block, to one file that other tools read."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

import numpy as np

from psvar._checkpoint import nodes, table_rows, tensors
from psvar._checkpoint.loop_state import STATE_PREFIX
from psvar._checkpoint.manifest import ARRAY, KEYS, OPEN_TABLE, VALUES, Entry
from psvar._checkpoint.reader import Reader
from psvar._checkpoint.replacing import replacing
from psvar._checkpoint.tensors import Tensor
from psvar._data.dtypes import Array
from psvar._errors import CheckpointError
from psvar._protocol import wording

# `psvar.torch.share` declares this in place of a model's frozen parameters. It is 0 without any.
_FROZEN_CHECKSUM = "frozen checksum"
_MAX_ZIP_NAME_BYTES = 0xFFFF


class Chosen(NamedTuple):
    """An array or table of the checkpoint, as it goes into the file."""

    saved_name: str
    name: str
    keys_name: str  # for an open table's keys
    zero_row: int | None = None


def by_name(reader: Reader, names: Sequence[str]) -> list[Chosen]:
    """With none: all but the checksums, which a model would refuse, and each worker's own."""
    names = names or [
        name
        for name, entry in reader.listed.items()
        if not _is_frozen_checksum(reader, name)
        and (entry.kind != ARRAY or name.startswith(STATE_PREFIX))
    ]
    return [Chosen(name, name, f"{name}.keys") for name in dict.fromkeys(names)]


def in_state(reader: Reader, entry: str) -> list[Chosen]:
    """The arrays and tables within one entry of the state, named by their paths in it."""
    found = [
        ("/".join(str(nodes.plain(key, reader.array)) for key in path) or entry, leaf)
        for path, leaf in nodes.leaves(reader.state.get(entry))
    ]
    by_path, chosen = dict(found), dict[str, Chosen]()
    for name, leaf in (pair for pair in found if nodes.is_named(pair[1])):
        while name in chosen:  # as for the keys 1 and "1"
            name += "'"
        chosen[name] = Chosen(leaf["name"], name, f"{name}.keys")
        if leaf["type"] == "table" and (module := name.removesuffix("weight")) != name:
            # A torch table module has its keys and its padding_idx beside its weight.
            padding = by_path.get(f"{module}padding_idx")
            chosen[name] = Chosen(leaf["name"], name, f"{module}keys", padding)
    if not chosen:
        has = wording.names(list(reader.state), like=entry)
        raise CheckpointError(f"the state has no entry {entry!r} with arrays in it. It has {has}.")
    return list(chosen.values())


def what_is_missing(reader: Reader) -> Iterator[str]:
    """A sentence for each model whose frozen parameters the checkpoint lacks."""
    for name, entry in reader.listed.items():
        if _is_frozen_checksum(reader, name) and any(map(np.any, reader.blocks(entry))):
            model = name.rpartition(".")[0]
            yield (
                f"the frozen parameters of the model{f' {model!r}' if model else ''} are missing, "
                "as a checkpoint holds only their checksum. Build the model with the same frozen "
                "weights, and load the rest into it with strict=False."
            )


def tables_left_out(reader: Reader) -> Iterator[str]:
    """Before version 3, which has each table's init, no entry said which tables are its own."""
    if names := [repr(n) for n, each in reader.listed.items() if each.is_table and not each.init]:
        yield (
            "this older checkpoint does not say which entry has the tables "
            f"{wording.some(names, 5)}, so they are left out. Export them by name, or load and "
            "save it with this psvar."
        )


def what_differs(reader: Reader, chosen: Sequence[Chosen]) -> Iterator[str]:
    """A worker has a copy of its own only of those arrays of the state in which it differed."""
    copied = {name.partition(":")[2] for name in reader.listed if f":{STATE_PREFIX}" in name}
    if names := [repr(each.name) for each in chosen if each.saved_name in copied]:
        yield (
            f"the workers had different values of {wording.some(names, 3)}, and the file has one "
            "worker's. That is usual for BatchNorm's statistics. For weights, check that the loop "
            "averages them or their gradients."
        )


def _is_frozen_checksum(reader: Reader, name: str) -> bool:
    entry = reader.entry(name)
    return (name.rpartition(".")[2], entry.shape, entry.dtype) == (_FROZEN_CHECKSUM, (), "int64")


def export(reader: Reader, chosen: Sequence[Chosen], out: Path, replace: bool) -> None:
    write = {".npz": _write_npz, ".safetensors": _write_safetensors}.get(out.suffix.lower())
    if write is None:
        raise CheckpointError(f"{out} must end in .npz or .safetensors, which picks the format.")
    if os.path.lexists(out) and not replace:
        raise CheckpointError(f"{out} exists. Pass --force to replace it.")
    arrays = list(_tensors(reader, chosen, out.parent))
    try:
        with replacing(out) as file:
            write(arrays, file)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror}.") from None


def _tensors(reader: Reader, chosen: Sequence[Chosen], scratch: Path) -> Iterator[Tensor]:
    def blocks(entry: Entry, role: str, zero_row: int | None) -> Iterator[Array]:
        if not entry.is_table:
            yield from reader.blocks(entry)
            return
        for keys, rows in table_rows.in_order(reader, entry, role, scratch):
            if zero_row is not None:
                rows[keys.view(np.uint64) == np.uint64(zero_row % 2**64)] = 0
            yield rows

    names = {each.name for each in chosen}
    for saved_name, name, keys_name, zero_row in chosen:
        entry = reader.entry(saved_name)
        if "\0" in name or name == "__metadata__" or name.encode(errors="ignore").decode() != name:
            raise CheckpointError(f"{name!r} cannot name an array there. Use read_checkpoint.")
        yield Tensor(name, entry.dtype, entry.shape, partial(blocks, entry, VALUES, zero_row))
        if entry.kind == OPEN_TABLE:
            if keys_name in names:
                raise CheckpointError(
                    f"the keys of {name!r} would hide {keys_name!r}. Export each alone."
                )
            yield Tensor(keys_name, "int64", entry.shape[:1], partial(blocks, entry, KEYS, None))


def _write_safetensors(chosen: Sequence[Tensor], file: BinaryIO) -> None:
    # Loaders such as Hugging Face's ask for a format. PyTorch's is the arrays as they are.
    tensors.write(chosen, lambda block: file.write(block.data), {"format": "pt"})


def _write_npz(chosen: Sequence[Tensor], file: BinaryIO) -> None:
    _check_npz_names([tensor.name for tensor in chosen])
    with zipfile.ZipFile(file, "w") as archive:
        for tensor in chosen:
            widens = tensor.dtype == "bfloat16"  # which numpy lacks. It is half of a float32.
            dtype = np.dtype("float32" if widens else tensor.dtype)
            header = {"descr": dtype.str, "fortran_order": False, "shape": tensor.shape}
            with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for data in map(tensors.raw, tensor.blocks()):
                    block = data.view(np.uint16).astype(np.uint32) << 16 if widens else data
                    member.write(tensors.raw(block).data)


def _check_npz_names(names: Sequence[str]) -> None:
    known = set(names)
    for name in names:
        # np.load takes the name of a member, such as a.npy, for that member's array.
        if (member := f"{name}.npy") in known:
            raise CheckpointError(
                f"in an .npz file, numpy would read {name!r} in place of {member!r}. Export to "
                ".safetensors, or export each alone."
            )
        if (path := PureWindowsPath(member)).anchor or ".." in path.parts:
            raise CheckpointError(
                f"unzipping an .npz file would take {name!r} for a path outside its folder. Export "
                "to .safetensors."
            )
        if len(member.encode()) > _MAX_ZIP_NAME_BYTES:
            raise CheckpointError(
                f"the name that begins {name[:40]!r} is too long for an .npz file. Export to "
                ".safetensors."
            )
