"""For a job that runs several blocks of the manual, which test_docs.py leaves in blocks.json."""

import contextlib
import json
import os
from pathlib import Path

import psvar

BLOCKS = json.loads(Path("blocks.json").read_text())


@contextlib.contextmanager
def block(words):
    """Gives the one block that has these words, and reports it if the checks pass."""
    [name] = [name for name, text in BLOCKS.items() if words in text]
    yield BLOCKS[name]
    psvar.shutdown()
    os.write(1, f"passed: {name}\n".encode())


def execute(text, **names):
    """Runs the text with only these names, and returns the names as it leaves them."""
    exec(compile(text, "<the page>", "exec"), names)
    return names
