"""What a job can ask of its ranks while it is quiesced. All of it is as worker 0 gave it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from psvar._checkpoint.manifest import Entry, Manifest
from psvar._data.dtypes import Array


class SaveRequest(NamedTuple):
    path: Path
    extra: Any


class LoadRequest(NamedTuple):
    path: Path
    strict: bool


class ResumeRequest(NamedTuple):
    """Loads the newest checkpoint of a series, and saves to the series from then on."""

    path: Path
    strict: bool
    every: int | None
    seconds: float
    keep: int
    background: bool = False


class LoopRequest(NamedTuple):
    """The same for a resumable loop, whose `every` counts passes."""

    plan: ResumeRequest
    state_names: tuple[str, ...]
    local_names: tuple[str, ...]


Request = SaveRequest | LoadRequest | LoopRequest


class Outcome(NamedTuple):
    """The same on every rank, but for the arrays."""

    error: str = ""
    has_changed_values: bool = False
    extra: Any = None
    manifest: Manifest | None = None  # that a loop goes on from
    arrays: Mapping[str, tuple[Entry, Array]] = {}  # those of it that this worker needs, as bytes
