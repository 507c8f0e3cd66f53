"""Writes a checkpoint's arrays to one file that other tools read. One array at a time is held."""

import functools
import os
import secrets
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from psvar._checkpoint import tensors
from psvar._checkpoint.manifest import OPEN_TABLE
from psvar._checkpoint.reader import Checkpoint
from psvar._checkpoint.tensors import Tensor
from psvar._errors import CheckpointError
from psvar._store.dtypes import Array


def export(checkpoint: Checkpoint, names: Sequence[str], out: Path, replace: bool) -> None:
    write = {".npz": _write_npz, ".safetensors": _write_safetensors}.get(out.suffix.lower())
    if write is None:
        raise CheckpointError(f"{out} must end in .npz or .safetensors, which picks the format.")
    if os.path.lexists(out) and not replace:
        raise CheckpointError(f"{out} exists. Pass --force to replace it.")
    chosen = list(_tensors(checkpoint, names))
    unfinished = out.with_name(f"psvar-{secrets.token_hex(8)}.unfinished")
    try:
        with unfinished.open("xb") as file:
            write(chosen, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, out)
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror}.") from None
    finally:
        if unfinished.exists():
            unfinished.unlink()


def _tensors(checkpoint: Checkpoint, names: Sequence[str]) -> Iterator[Tensor]:
    def whole(read: Callable[[str], Array], name: str) -> list[Array]:
        return [read(name)]

    for name in dict.fromkeys(names):
        entry = checkpoint._entry(name)
        if "\0" in name or name == "__metadata__" or name.encode(errors="ignore").decode() != name:
            raise CheckpointError(f"{name!r} cannot name an array there. Use read_checkpoint.")
        values = functools.partial(whole, checkpoint.__getitem__, name)
        yield Tensor(name, entry.dtype, entry.shape, values)
        if entry.kind == OPEN_TABLE:
            if (label := f"{name}.keys") in names:
                raise CheckpointError(
                    f"the keys of {name!r} would hide {label!r}. Export each alone."
                )
            keys = functools.partial(whole, checkpoint.row_keys, name)
            yield Tensor(label, "int64", entry.shape[:1], keys)


def _write_safetensors(chosen: Sequence[Tensor], file: BinaryIO) -> None:
    tensors.write(chosen, lambda block: file.write(block.data))


def _write_npz(chosen: Sequence[Tensor], file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for tensor in chosen:
            (array,) = tensor.blocks()
            if tensor.dtype == "bfloat16":  # which numpy lacks; float32 holds it exactly
                array = array.astype(np.float32)
            with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
            del array
