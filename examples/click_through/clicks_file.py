"""Reads a table of clicks: a header, a column of labels, and columns of ids."""

import contextlib
import csv
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from common import SEPARATORS, Array, InputError, open_text, refuse_nul

import psvar

MOST_TITLE_LINES = 100
LABEL_WORDS = {"false": 0, "no": 0, "true": 1, "yes": 1}

Cells = dict[str, Sequence[str]]  # By column.


@dataclass
class Clicks:
    labels: Array
    columns: dict[str, Array]  # The keys. Those of a bag lie end to end.
    bags: dict[str, Array]  # Where each example's keys begin, and where the last one's end.

    def take(self, examples: Array) -> list[list[Array]]:
        """For each column: these examples' keys, and for a bag their offsets."""
        taken = []
        for name, keys in self.columns.items():
            if (bounds := self.bags.get(name)) is None:
                taken.append([keys[examples]])
                continue
            sizes = bounds[examples + 1] - bounds[examples]
            offsets = sizes.cumsum() - sizes
            places = np.arange(sizes.sum()) + (bounds[examples] - offsets).repeat(sizes)
            taken.append([keys[places], offsets])
        return taken


def read_clicks(
    path: Path, label: str = "click", bags: Sequence[str] = (), encoding: str | None = None
) -> Clicks:
    cells = read_cells(path, label, encoding, has_labels=True)
    labels = cells.pop(column_named(path, cells, label))
    bags = [column_named(path, cells, name) for name in bags]
    return hashed(np.float32([*map(to_label, labels)]), cells, bags)


def read_features(
    path: Path, names: Sequence[str], bags: Sequence[str], encoding: str | None = None
) -> Clicks:
    """Only these columns, in this order. The file needs no labels, and they read as NaN."""
    cells = read_cells(path, names[0], encoding, has_labels=False)
    chosen = {name: cells[column_named(path, cells, name)] for name in names}
    return hashed(np.full(len(chosen[names[0]]), np.nan), chosen, bags)


def column_named(path: Path, cells: Cells, name: str) -> str:
    for own in cells:
        if own.casefold() == name.casefold():
            return own
    raise InputError(f"{path} has no column {name!r}. It has {list(cells)}.")


def read_cells(path: Path, name: str, encoding: str | None, has_labels: bool) -> Cells:
    """`name` is a column by which to find the header. With `has_labels` it is theirs."""
    with open_text(path, encoding) as file:
        lines = [unicodedata.normalize("NFKC", refuse_nul(path, line)) for line in file]
    header, *rows = read_rows(path, lines, name, has_labels)
    names = [name.casefold() for name in header]
    if len(set(names)) < len(names) or "" in names:
        raise InputError(f"{path}: each column needs a name of its own, but it has {header}.")
    if not rows:
        raise InputError(f"{path} has a header but no examples.")
    return dict(zip(header, zip(*rows, strict=True), strict=True))


def hashed(labels: Array, cells: Cells, bags: Sequence[str]) -> Clicks:
    clicks = Clicks(labels, {}, {})
    for name, ids in cells.items():
        if name in bags:
            each = [[*filter(None, map(str.strip, cell.split("|")))] for cell in ids]
            clicks.bags[name], ids = np.cumsum([0, *map(len, each)]), [*itertools.chain(*each)]
        clicks.columns[name] = psvar.hash_keys(ids)
    return clicks


def to_label(cell: str) -> int | None:
    with contextlib.suppress(ValueError):
        return {-1.0: 0, 0.0: 0, 1.0: 1}.get(float(cell.replace(",", ".")))
    return LABEL_WORDS.get(cell.casefold())


def read_rows(path: Path, lines: list[str], label: str, has_labels: bool) -> Iterator[list[str]]:
    """The header, and then the examples. Empty rows and repeats of the header are left out."""
    above, separator, header = find_header(path, lines, label, has_labels)
    yield header
    place = [name.casefold() for name in header].index(label.casefold())
    reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in ([cell.strip() for cell in cells] for cells in reader):
            if not any(row) or row[: len(header)] == header:
                continue
            where = f"{path}, line {above + reader.line_num}"
            if len(row) < len(header) or any(row[len(header) :]):
                raise InputError(f"{where}: {len(row)} fields, where the header has {len(header)}.")
            if has_labels and to_label(row[place]) is None:
                raise InputError(f"{where}: the label is {row[place]!r}, not 0 or 1.")
            yield row[: len(header)]
    except csv.Error as error:
        raise InputError(f"{path}, line {above + reader.line_num}: {error}.") from None


def find_header(
    path: Path, lines: list[str], label: str, has_labels: bool
) -> tuple[int, str, list[str]]:
    """The first line that names the label among other columns: its number, separator and names."""
    first = list(enumerate(lines[:MOST_TITLE_LINES], 1))
    for separator, (number, line) in itertools.product(SEPARATORS, first):
        cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        if len(names) > has_labels and label.casefold() in map(str.casefold, names):
            return number, separator, names
    raise InputError(
        f"{path} has no header with a column {label!r} and others, separated by commas, semicolons "
        "or tabs." + " Name the column of labels with --label." * has_labels
    )
