"""`psvar export`."""

import argparse
import contextlib
import resource
import sys
from pathlib import Path

from psvar._checkpoint.export import (
    by_name,
    export,
    in_state,
    tables_left_out,
    what_differs,
    what_is_missing,
)
from psvar._checkpoint.reader import open_newest
from psvar._cli.errors import CommandError

SUMMARY = "Write a checkpoint's arrays to one .npz or .safetensors file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint, or the folder of a series")
    parser.add_argument("out", metavar="OUT", type=Path, help="the file to write")
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help="these arrays only")
    parser.add_argument("--state", metavar="ENTRY", help="this entry of the state, such as a model")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")


def execute(args: argparse.Namespace) -> int:
    if args.state and args.names:
        raise CommandError("pass names or --state, not both.")
    # The servers' files are read side by side, and a large job has more than the usual limit.
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    reader = open_newest(args.path)
    chosen = in_state(reader, args.state) if args.state else by_name(reader, args.names)
    missing = (
        [] if args.names else list((tables_left_out if args.state else what_is_missing)(reader))
    )
    try:
        export(reader, chosen, args.out, args.force)
    except KeyError as error:
        raise CommandError(error.args[0]) from None
    print(f"Wrote step {reader.manifest.step} to {args.out}")
    for text in [*missing, *what_differs(reader, chosen)]:
        print(f"psvar export: warning: {text}", file=sys.stderr)
    return 0
