"""Reads a list of edges, as SNAP, KONECT, databases and spreadsheets write it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from common import Array, InputError
from table_file import find_columns, is_name, number_ids, read_cells, refuse_cells, without_header

USUAL_NAMES = {
    "source": r"(source|src|from|start)(node)?(id)?|node1|id1",
    "target": r"(target|dst|dest|destination|to|end)(node)?(id)?|node2|id2",
}


@dataclass
class Edges:
    ids: Array  # Of the nodes, as the file spells them, sorted.
    sources: Array  # For each edge, a place in ids.
    targets: Array


def read_edges(
    path: Path,
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
) -> Edges:
    """`columns` gives the source and the target, by name, or by number if no header names them."""
    table = read_cells(path, list(USUAL_NAMES), encoding, separator)
    first = list(table.iloc[0])
    if not separator and re.search(r"[;\t|]|^\d+ \d+ ", "".join(first[:2])):
        raise InputError(f"{path}: its first row reads as {first}. Give the right --separator.")
    places, is_named = find_columns(path, first, USUAL_NAMES, columns, may_be_data=True)
    table = without_header(path, table, "edges") if is_named else table
    ends = [table.iloc[:, place] for place in places]
    for role, cells in zip(USUAL_NAMES, ends, strict=True):
        refuse_cells(path, table, cells, cells == "", role, "an id")

    nodes, ids = number_ids(pd.concat(ends))
    sources, targets = nodes.reshape(2, -1)
    is_alone = all((nodes == node).sum() == 1 for node in (sources[0], targets[0]))
    if is_alone and not (is_named or columns) and any(is_name(first[place]) for place in places):
        raise InputError(
            f"{path}, line {table.index[0]}: cannot tell whether {first} is a header or an edge. "
            "Give --columns SOURCE TARGET: the names for a header, or 1 2 for an edge. Remove the "
            "line if it is a title."
        )
    return Edges(ids, sources, targets)
