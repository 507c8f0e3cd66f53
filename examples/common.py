"""What the applications share: options, opening files, and the training loop."""

import argparse
import bz2
import contextlib
import gzip
import lzma
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import psvar

Array = NDArray[Any]
Item = TypeVar("Item")

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SEPARATORS = ",;\t| "
NAME_THE_ENCODING = "Name its encoding, as in --encoding cp1252 or utf-16."


class InputError(Exception):
    """A fault in the user's files or options. Its message is all that the user sees."""


def number(kind: type, wanted: str, accepts: Callable[[Any], bool]) -> Callable[[str], Any]:
    """An argparse type."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if accepts(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


count = number(int, "a whole number above 0", lambda value: value > 0)
natural = number(int, "a whole number of 0 or more", lambda value: value >= 0)
positive = number(float, "a number above 0", lambda value: 0 < value < math.inf)
not_negative = number(float, "a number of 0 or more", lambda value: 0 <= value < math.inf)
fraction = number(float, "a number above 0 and below 1", lambda value: 0 < value < 1)


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a known encoding") from None
    return name


def picture(name: str) -> Path:
    if Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{name!r} does not end in .png, .svg or .pdf")
    return Path(name)


def parser_for(
    summary: str, epochs: int, batch: int, held_out: float = 0
) -> argparse.ArgumentParser:
    """A parser with the options that every application has."""
    parser = argparse.ArgumentParser(
        description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--save", type=Path, metavar="FILE", help="where to write the result")
    add("--epochs", type=count, default=epochs, help="passes over the data")
    add("--batch", type=count, default=batch, help="examples in a step, of all workers together")
    if held_out:
        add("--held-out", type=fraction, default=held_out, help="share of the data for the score")
    add("--seed", type=natural, default=0, help="of everything that is random")
    add("--encoding", type=known_encoding, help="of files that are not UTF-8")
    add_checkpoint_options(parser)
    return parser


def add_checkpoint_options(parser: argparse.ArgumentParser, every: int = 100) -> None:
    add = parser.add_argument
    add("--checkpoints", type=Path, metavar="FOLDER", help="save there, and resume from there")
    add("--every", type=count, default=every, help="steps between checkpoints")


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Opens a text file, compressed or not. Any failure to read it becomes an InputError."""
    opener, name = OPENERS.get(path.suffix.lower(), open), encoding or "UTF-8"
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise InputError(f"{path} is not {name} text. {NAME_THE_ENCODING}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


def refuse_nul(path: Path, text: str) -> str:
    if "\0" in text:
        raise InputError(f"{path} has NUL characters, which text does not. {NAME_THE_ENCODING}")
    return text


def check_destination(path: Path, inputs: Sequence[Path], option: str = "--save") -> None:
    if any(path.resolve() == source.resolve() for source in inputs):
        raise InputError(f"{option} {path} would overwrite the input.")
    if path.is_dir():
        raise InputError(f"{option} {path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise InputError(f"{option} {path}: there is no folder {path.parent}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{option} {path}: no permission to write there.")


def prepare(
    read: Callable[[], Item], inputs: Sequence[Path], save: Path | None, plot: Path | None = None
) -> Item:
    """Returns `read()`. Bad input, even on one host only, ends the job with a single message."""
    sys.stdout.reconfigure(errors="backslashreplace")  # for words that the locale cannot show
    me, workers = psvar.worker_id(), psvar.num_workers()
    problem = None
    try:
        for option, path in ("--save", save), ("--plot", plot):
            if path and me == 0:  # Better known now than after the training.
                check_destination(path, inputs, option)
        data = read()
    except InputError as error:
        problem = f"error: {error}"
    first_to_fail = psvar.allreduce(me if problem else workers, "min")
    if first_to_fail < workers:
        sys.exit(problem if me == first_to_fail else 0)
    return data


def split(examples: int, held_out: float, seed: int) -> tuple[Array, Array]:
    """The indices to train on and those to hold out, the same on every worker."""
    kept = round(examples * held_out)
    if not 0 < kept < examples:
        raise InputError(f"{examples} examples are too few to hold out {held_out:g} of them.")
    order = np.random.default_rng(seed).permutation(examples)
    return np.sort(order[kept:]), np.sort(order[:kept])


def save_arrays(path: Path, **arrays: Any) -> None:
    with path.open("wb") as file:  # Given a name, numpy would add ".npz" to it.
        np.savez(file, **arrays)


class Training:
    """The loop over all epochs. Worker 0 shows a bar, with the mean loss of the last epoch."""

    def __init__(self, size: int, batch: int, args: argparse.Namespace) -> None:
        self.batches = psvar.batches(size, batch, epochs=args.epochs, seed=args.seed)
        self.steps_in_epoch = len(self.batches) // args.epochs
        self.losses: dict[int, float] = {}  # By epoch, from 1.
        self._args = args
        self._loss_and_examples = np.zeros(2)

    def steps(self, items: Iterable[Any] = (), **entries: Any) -> Iterator[tuple[int, Any]]:
        """Numbers the batches that are left, or `items` if there is one for each batch."""
        args, steps = self._args, enumerate(items) if items else self.batches
        if args.checkpoints:
            steps = psvar.resumable(steps, args.checkpoints, every=args.every, **entries)
        if not items:  # Unwrapped, they also resume exactly where some workers were ahead.
            steps = ((self.batches.number, rows) for rows in steps)
        layout = "{l_bar}{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
        is_quiet = psvar.worker_id() != 0
        with tqdm(total=args.epochs, bar_format=layout, miniters=0, disable=is_quiet) as bar:
            for step, item in steps:
                yield step, item
                if (step + 1) % self.steps_in_epoch == 0:
                    # A barrier: in every mode, later pulls see all that the epoch has pushed.
                    loss, examples = psvar.allreduce(self._loss_and_examples)
                    self._loss_and_examples[:] = 0
                    self.losses[(step + 1) // self.steps_in_epoch] = mean = loss / (examples or 1)
                    bar.set_postfix(loss=f"{mean:.4f}", refresh=False)
                bar.n = (step + 1) / self.steps_in_epoch
                bar.update(0)

    def add(self, loss: float, examples: float) -> None:
        self._loss_and_examples += loss, examples
