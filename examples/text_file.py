"""Reads a text as a stream of numbered words."""

import re
import unicodedata
from array import array
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from common import Array, InputError, open_text, refuse_nul

COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")  # In text that was saved from a terminal.


@dataclass
class Text:
    words: Array  # Places in the vocabulary.
    lines: Array  # For each word, the number of its line.

    def __len__(self) -> int:
        return len(self.words)

    def take(self, chosen: Array) -> "Text":
        return Text(self.words[chosen], self.lines[chosen])


class Spacing(dict[int, str]):
    """For str.translate. Unlike the pattern \\w, it keeps the vowel signs of Indic scripts."""

    def __missing__(self, code: int) -> str:
        category = unicodedata.category(chr(code))
        invisible = category == "Cf" and chr(code) != "\N{ZERO WIDTH SPACE}"  # A soft hyphen, say.
        self[code] = chr(code) if category[0] in "LMN" else "" if invisible else " "
        return self[code]


def read_text(
    path: Path, min_count: int, verbatim: bool = False, encoding: str | None = None
) -> tuple[list[str], Text]:
    """The vocabulary, most frequent word first, and the text without its rarer words."""
    numbers: dict[str, int] = defaultdict(count().__next__)
    words, lengths, spacing = array("i"), array("i"), Spacing()
    with open_text(path, encoding) as file:
        for line in file:
            refuse_nul(path, line)
            if not verbatim:
                line = COLOUR_CODE.sub("", line)
                line = unicodedata.normalize("NFKC", line).lower().translate(spacing)
            if found := line.split():
                words.extend(map(numbers.__getitem__, found))
                lengths.append(len(found))
    if not words:
        raise InputError(f"{path} has no words.")

    counts = np.bincount(words)
    frequent = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= min_count)]
    if len(frequent) < 2:
        raise InputError(
            f"{path} has fewer than two words that occur {min_count} times. Lower --min-count, "
            "or give more text."
        )
    places = np.full(len(counts), -1, np.int32)
    places[frequent] = np.arange(len(frequent))
    text = Text(places[np.asarray(words)], np.arange(len(lengths), dtype=np.int32).repeat(lengths))
    spellings = list(numbers)
    return [spellings[number] for number in frequent], text.take(text.words >= 0)
