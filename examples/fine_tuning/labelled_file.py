"""Reads texts with their labels, in fastText's format."""

import re
from pathlib import Path

from common import InputError, open_text

LINE = re.compile(r"__label__(\S+) (?!__label__)(.+)")


def read_labelled(path: Path, encoding: str | None = None) -> tuple[list[str], list[str]]:
    """The labels, and the texts."""
    labels, texts = [], []
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if not (line := " ".join(line.split()).removeprefix("\ufeff")):
                continue
            if not (match := LINE.fullmatch(line)):
                raise InputError(
                    f"{path}, line {number}: expected one label and a text, as in "
                    f"'__label__pos a fine film', but found {line[:40]!r}."
                )
            labels.append(match[1])
            texts.append(match[2])
    if len(set(labels)) < 2:
        raise InputError(f"{path} has {len(set(labels))} different label(s), and needs 2 or more.")
    return labels, texts
