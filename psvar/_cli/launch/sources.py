"""The files of the user's program, of which each host must have the same copy."""

import ast
import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path


def program_files(script: Sequence[str]) -> list[str]:
    """The script first, then the Python files among its arguments, and its own modules."""
    if script[0] == "-m":
        home = Path.cwd()
        parts = [*script[1].split("."), "__main__"]
        found = (list(_modules(Path(folder), parts)) for folder in [str(home), *sys.path])
        files = next(filter(None, found), [])[::-1]
    elif (path := Path(script[0]).absolute()).is_dir():
        home, files = path, list(_modules(path, ["__main__"]))
    else:
        home, files = path.resolve().parent, [path] if path.is_file() else []
    files += [Path(word) for word in script[1:] if word.endswith(".py") and os.path.isfile(word)]
    known = set(files)
    for file in files:  # which grows
        new = set(_imported_by(file, home)) - known
        known |= new
        files += sorted(new)
    return [str(file.absolute()) for file in files]


def _modules(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """What importing a dotted name from this folder would run."""
    for part in parts:
        folder /= part
        yield from filter(os.path.isfile, [folder / "__init__.py", folder.parent / f"{part}.py"])


def _imported_by(file: Path, home: Path) -> Iterator[Path]:
    # What is wrong with a file is for Python to say, as it runs it.
    with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _modules(home, alias.name.split("."))
            elif isinstance(node, ast.ImportFrom):
                base = Path(os.path.normpath(file / ("../" * node.level))) if node.level else home
                package = node.module.split(".") if node.module else []
                for alias in node.names:
                    yield from _modules(base, [*package, alias.name])
