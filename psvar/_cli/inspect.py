"""`psvar inspect`."""

import argparse
import json

from psvar._api.checkpoints.read_checkpoint import read_checkpoint
from psvar._checkpoint.export import what_is_missing
from psvar._protocol import wording

SUMMARY = "List what a checkpoint holds."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint, or the folder of a series")
    parser.add_argument("--verify", action="store_true", help="read it all, and check the sums")


def execute(args: argparse.Namespace) -> int:
    checkpoint = read_checkpoint(args.path)
    reader = checkpoint._reader
    source, manifest = reader.source, reader.manifest
    on_disk = wording.size(sum(file.nbytes for file in manifest.files))
    print(f"{source.folder}: step {manifest.step}, {on_disk} in {len(manifest.files)} file(s)")
    if (extra := checkpoint.extra) is not None:
        print(f"extra: {json.dumps(extra, default=repr)}")
    if loop := manifest.loop:
        if finished := sum(worker.is_finished for worker in loop.workers):
            print(f"{finished} of {len(loop.workers)} worker(s) have finished the loop")
        for label, names in {"state": loop.state, "local": loop.workers[0].local}.items():
            if names:
                print(f"{label}: {json.dumps(list(names))}")
    rows = [
        (
            entry.name if entry.name.isprintable() else ascii(entry.name),
            entry.kind, str(entry.shape), entry.dtype, wording.size(entry.nbytes),
            entry.optimizer or "",
        )
        for entry in reader.listed.values()
    ]  # fmt: skip
    print(wording.columns([("name", "kind", "shape", "dtype", "size", "optimizer"), *rows]))
    for text in what_is_missing(reader):
        print(f"note: {text}")
    if args.verify:
        source.verify(range(len(manifest.files)))
        print("All checksums match.")
    return 0
