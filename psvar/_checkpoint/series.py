"""A folder of periodic checkpoints, each in a folder named after its step."""

import contextlib
import re
from pathlib import Path

from psvar._checkpoint import folder, manifest
from psvar._errors import CheckpointError

MEMBER = re.compile(r"step-([0-9]{9,})")


def path_of(series: Path, step: int) -> Path:
    return series / f"step-{step:09}"


def step_of(path: Path) -> int:
    """By its name, and 0 for a checkpoint that is no member."""
    return int(match[1]) if (match := MEMBER.fullmatch(path.name)) else 0


def finished(series: Path) -> list[tuple[int, Path]]:
    """With their steps, the highest first. Damaged ones count."""
    return [(step, path) for step, path in _steps(series) if not _is_unfinished(path)]


def clear_unfinished(series: Path) -> dict[int, Path]:
    """Returns the others by their steps, less the links."""
    others = {}
    for step, path in _steps(series):
        with contextlib.suppress(OSError, CheckpointError):
            if path.is_symlink():
                continue
            if _is_unfinished(path):
                folder.remove_checkpoint(path)
            else:
                others[step] = path
    return others


def _steps(series: Path) -> list[tuple[int, Path]]:
    found = ((MEMBER.fullmatch(path.name), path) for path in series.iterdir())
    steps = [(int(match[1]), path) for match, path in found if match and path.is_dir()]
    return sorted(steps, reverse=True)


def _is_unfinished(path: Path) -> bool:
    if (path / manifest.NAME).exists():
        return False
    suffixes = {file.suffix for file in folder.own_files(path)}
    return not suffixes or ".pending" in suffixes
