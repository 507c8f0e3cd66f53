"""Lists of names, and the line that shows what a long command is doing."""

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator

_BAR_WIDTH = 12
_ERASE_LINE = "\r\x1b[K"


def name_some(names: Iterable[str]) -> str:
    first, *rest = names
    if len(rest) > 3:
        return f"{first}, {rest[0]}, {rest[1]} and {len(rest) - 2} more"
    return f"{', '.join([first, *rest[:-1]])} and {rest[-1]}" if rest else first


def say(message: str) -> None:
    """A line on stderr, which takes the place of a progress line."""
    erase = _ERASE_LINE if sys.stderr.isatty() else ""
    print(erase + message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(task: str, done: int, total: int, limit: float) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the seconds so far. A log gets one line, and no redrawing."""
    if not sys.stderr.isatty():
        say(f"[{done + 1}/{total}] {task}")
        yield lambda seconds: None
        return

    def draw(seconds: float) -> None:
        bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
        line = f"[{bar}] {done + 1}/{total} {task}: {seconds:.0f} s of at most {limit:g}"
        line = line[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    draw(0)
    try:
        yield draw
    finally:
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
