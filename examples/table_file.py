"""Reads a table of text cells, as databases and spreadsheets write it."""

import contextlib
import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from common import SEPARATORS, Array, InputError, open_text, refuse_nul

MOST_TITLE_LINES = 100
CURES = "Remove any title above the table, or name what is between its columns with --separator."
# 1,234 is a thousand or a little over one, and nothing in a file says which.
DECIMAL_COMMA = r"^([+-]?\d*),(\d{1,2}|\d{4,})$"


def read_cells(
    path: Path, roles: Sequence[str], encoding: str | None, separator: str | None
) -> pd.DataFrame:
    """The table as text, by line number, without titles, comments and empty rows."""
    with open_text(path, encoding) as file:
        text = re.sub(r"(?m)^(?:[ \t]+|[#%](?: .*)?)$", "", refuse_nul(path, file.read()))
    for titles, line in enumerate(islice(io.StringIO(text), MOST_TITLE_LINES)):  # noqa: B007
        with contextlib.suppress(csv.Error):  # A line with no separator is a title.
            between = separator or csv.Sniffer().sniff(line, SEPARATORS).delimiter
            if starts_table(line.split(between), len(roles)):
                break
    else:
        raise InputError(f"{path} has no table of {', '.join(roles[:-1])} and {roles[-1]}. {CURES}")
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


def starts_table(row: list[str], columns: int) -> bool:
    """A title fills few cells. A first row that is incomplete must not pass for one."""
    filled = [cell for cell in row if cell.strip(' \n"')]
    return len(filled) >= columns or (len(filled) == columns - 1 and not all(map(is_name, filled)))


def find_columns(
    path: Path,
    first_row: list[str],
    usual_names: dict[str, str],
    asked: Sequence[str] | None,
    may_be_data: bool,
) -> tuple[list[int], bool]:
    """The place of each role, and whether the first row names any."""
    names = [plain(cell) for cell in first_row]
    has_usual_name = any(re.fullmatch("|".join(usual_names.values()), name) for name in names)
    if may_be_data and not (asked or has_usual_name) and len(names) >= len(usual_names):
        return list(range(len(usual_names))), False

    places = []
    patterns = [re.escape(plain(name)) for name in asked] if asked else list(usual_names.values())
    for role, pattern in zip(usual_names, patterns, strict=True):
        if pattern.isdecimal():
            found = [place for place in range(len(names)) if place + 1 == int(pattern)]
        else:
            found = [place for place, name in enumerate(names) if re.fullmatch(pattern, name)]
        if len(found) != 1 or found[0] in places:
            raise InputError(
                f"{path}: cannot tell which of {first_row} is the {role}. Give --columns "
                f"{' '.join(usual_names).upper()}, by name or by number from 1. {CURES}"
            )
        places += found
    return places, has_usual_name or not all(map(str.isdecimal, patterns))


def without_header(path: Path, table: pd.DataFrame, rows: str) -> pd.DataFrame:
    table = table[(table != table.iloc[0]).any(axis=1)]  # Joined files repeat their header.
    if table.empty:
        raise InputError(f"{path} has a header but no {rows}.")
    return table


def refuse_cells(
    path: Path, table: pd.DataFrame, cells: pd.Series, bad: pd.Series, role: str, wanted: str
) -> None:
    if bad.any():
        line, others = bad.idxmax(), f" {CURES}" if bad.mean() >= 0.5 else ""
        raise InputError(
            f"{path}, line {line}: the {role} is {cells[line]!r}, not {wanted}. Mend or "
            f"remove the row {list(table.loc[line])}.{others}"
        )


def number_ids(cells: pd.Series) -> tuple[Array, Array]:
    """Each cell's place in the sorted ids, and those ids. Exports often turn 12 into 12.0."""
    spelled, spellings = pd.factorize(cells)
    tidy = spellings.str.replace(r"^(\d+)\.0$", r"\1", regex=True).str.normalize("NFC")
    ids, places = np.unique(np.array(tidy, object), return_inverse=True)
    return places[spelled], ids


def plain(name: str) -> str:
    """Makes `User ID`, `user_id` and `userId` the same."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_name(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and to_numbers(pd.Series([cell])).isna().all()


def to_numbers(cells: pd.Series) -> pd.Series:
    """NaN where a cell is not a number."""
    spelled = cells.str.replace("\N{MINUS SIGN}", "-")
    return pd.to_numeric(spelled.str.replace(DECIMAL_COMMA, r"\1.\2", regex=True), errors="coerce")
