"""Reads a table of ratings, as databases, spreadsheets and MovieLens write it."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from common import Array, InputError, open_text, separator_in

USUAL_NAMES = {
    "user": r"(user|customer|reviewer)(id)?|uid",
    "item": r"(item|movie|product|book|song)(id)?|iid|isbn|asin",
    "rating": r"(rating|score|star)s?",
}
MOST_TITLE_LINES = 100
CURES = "Remove any title above the table, or name what is between its columns with --separator."
# 1,234 is a thousand or a little over one, and nothing in a file says which.
DECIMAL_COMMA = r"^([+-]?\d*),(\d{1,2}|\d{4,})$"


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
    table = read_cells(path, encoding, separator)
    places = find_columns(path, list(table.iloc[0]), columns)
    first = list(table.iloc[0, places])
    if is_name(first[2]) if columns else is_header(first):
        table = table[(table != table.iloc[0]).any(axis=1)]  # Joined files repeat their header.
    elif len(table) > 1 and table.iloc[0, -1] and not table.iloc[1:, -1].any():
        raise InputError(f"{path}, line {table.index[0]}: more fields than in any other line.")
    if table.empty:
        raise InputError(f"{path} has a header but no ratings.")
    users, items, ratings = (table.iloc[:, place] for place in places)

    values = to_numbers(ratings)
    for role, cells, bad, wanted in (
        ("user", users, users == "", "an id"),
        ("item", items, items == "", "an id"),
        ("rating", ratings, ~np.isfinite(values), "a number such as 3.5"),
    ):
        if bad.any():
            line = bad.idxmax()
            raise InputError(
                f"{path}, line {line}: the {role} is {cells[line]!r}, not {wanted}. Mend or "
                f"remove the row {list(table.loc[line])}."
            )

    (user_rows, user_ids), (item_rows, item_ids) = number_ids(users), number_ids(items)
    return Ratings(user_ids, item_ids, user_rows, item_rows, values.to_numpy(np.float64))


def number_ids(cells: pd.Series) -> tuple[Array, Array]:
    """Each cell's place in the sorted ids, and those ids. Exports often turn 12 into 12.0."""
    places, ids = pd.factorize(cells.str.replace(r"^(\d+)\.0$", r"\1", regex=True), sort=True)
    return places, np.array(list(ids))


def read_cells(path: Path, encoding: str | None, separator: str | None) -> pd.DataFrame:
    """The table as text, by line number, without titles, comments and empty rows."""
    with open_text(path, encoding) as file:
        text = re.sub(r"(?m)^[ \t]+$|^#( .*)?$", "", file.read())
    if "\0" in text:  # pandas would cut a cell there.
        raise InputError(f"{path} holds NUL characters. Export it as plain text.")
    lines = islice(io.StringIO(text), MOST_TITLE_LINES)
    layouts = ((n, line, separator or separator_in(line)) for n, line in enumerate(lines))
    starts = ((n, between) for n, line, between in layouts if starts_table(line.split(between)))
    titles, between = next(starts, (0, ""))
    if not between:
        raise InputError(f"{path} has no table of user, item and rating. {CURES}")
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=r"\s+" if between == " " else between if len(between) == 1 else re.escape(between),
            engine="c" if len(between) == 1 else "python",
            header=None,
            skiprows=titles,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise InputError(f"{path} is not a regular table. {str(error).strip()}. {CURES}") from None
    table.index += titles + 1
    table = table.fillna("").apply(lambda column: column.str.strip())
    return table[(table != "").any(axis=1)]


def starts_table(row: list[str]) -> bool:
    """A title fills few cells. A first rating that is incomplete must not pass for one."""
    filled = [cell for cell in row if cell.strip(' \n"')]
    return len(filled) >= 3 or (len(filled) == 2 and not all(map(is_name, filled)))


def find_columns(path: Path, first_row: list[str], asked: Sequence[str] | None) -> list[int]:
    names = [plain(cell) for cell in first_row]
    if asked:
        patterns = [re.escape(plain(name)) for name in asked]
    else:
        patterns = list(USUAL_NAMES.values())
        has_usual_name = any(re.fullmatch("|".join(patterns), name) for name in names)
        if len(names) >= 3 and not has_usual_name and not is_header(first_row[:3]):
            return [0, 1, 2]

    places = []
    for role, pattern in zip(USUAL_NAMES, patterns, strict=True):
        if pattern.isdecimal():
            found = [place for place in range(len(names)) if place + 1 == int(pattern)]
        else:
            found = [place for place, name in enumerate(names) if re.fullmatch(pattern, name)]
        if len(found) != 1 or found[0] in places:
            raise InputError(
                f"{path}: cannot tell which of {first_row} is the {role}. Give "
                f"--columns USER ITEM RATING, by name or by number from 1. {CURES}"
            )
        places += found
    return places


def plain(name: str) -> str:
    """Makes `User ID`, `user_id` and `userId` the same."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_header(cells: list[str]) -> bool:
    """Of the user, item and rating. Two numbers and `n/a` are a bad rating."""
    return is_name(cells[2]) and not (cells[0].isdecimal() and cells[1].isdecimal())


def is_name(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and to_numbers(pd.Series([cell])).isna().all()


def to_numbers(cells: pd.Series) -> pd.Series:
    """NaN where a cell is not a number."""
    spelled = cells.str.replace("\N{MINUS SIGN}", "-")
    return pd.to_numeric(spelled.str.replace(DECIMAL_COMMA, r"\1.\2", regex=True), errors="coerce")
