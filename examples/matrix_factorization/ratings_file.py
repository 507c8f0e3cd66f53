"""Reads a table of ratings, as databases, spreadsheets and MovieLens write it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import table_file
from common import Array, InputError
from table_file import is_name

USUAL_NAMES = {
    "user": r"(user|customer|reviewer)(id)?|uid",
    "item": r"(item|movie|product|book|song)(id)?|iid|isbn|asin",
    "rating": r"(rating|score|star)s?",
}


@dataclass
class Ratings:
    user_ids: Array  # As the file spells them, sorted.
    item_ids: Array
    users: Array  # For each rating, its place in user_ids.
    items: Array
    values: Array


def read_ratings(
    path: Path,
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
) -> Ratings:
    """`columns` gives the user, item and rating, each by name or by number from 1."""
    table = table_file.read_cells(path, list(USUAL_NAMES), encoding, separator)
    first = list(table.iloc[0])
    may_be_data = len(first) >= 3 and not is_header(first[:3])
    places, _ = table_file.find_columns(path, first, USUAL_NAMES, columns, may_be_data)
    first = [first[place] for place in places]
    if is_name(first[2]) if columns else is_header(first):
        table = table_file.without_header(path, table, "ratings")
    elif len(table) > 1 and table.iloc[0, -1] and not table.iloc[1:, -1].any():
        raise InputError(f"{path}, line {table.index[0]}: more fields than in any other line.")
    users, items, ratings = (table.iloc[:, place] for place in places)

    values = table_file.to_numbers(ratings)
    for role, cells, bad, wanted in (
        ("user", users, users == "", "an id"),
        ("item", items, items == "", "an id"),
        ("rating", ratings, ~np.isfinite(values), "a number such as 3.5"),
    ):
        table_file.refuse_cells(path, table, cells, bad, role, wanted)

    (user_rows, user_ids), (item_rows, item_ids) = map(table_file.number_ids, (users, items))
    return Ratings(
        user_ids.astype(str),
        item_ids.astype(str),
        user_rows,
        item_rows,
        values.to_numpy(np.float64),
    )


def is_header(cells: list[str]) -> bool:
    """Of the user, item and rating. Two numbers and `n/a` are a bad rating."""
    return is_name(cells[2]) and not (cells[0].isdecimal() and cells[1].isdecimal())
