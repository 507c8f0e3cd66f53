"""What a job can ask of its ranks at a cut. All of it is as worker 0 gave it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from psvar._checkpoint.manifest import Entry, Manifest
from psvar._data.dtypes import Array
from psvar._errors import Error


class SaveRequest(NamedTuple):
    path: Path


class LoadRequest(NamedTuple):
    path: Path
    strict: bool
    state_names: tuple[str, ...]
    local_names: tuple[str, ...]


class LoopRequest(NamedTuple):
    """Loads the newest checkpoint of a series, and saves to the series from then on."""

    load: LoadRequest
    every: int | None
    seconds: float
    keep: int
    background: bool


class Outcome(NamedTuple):
    """The same on every rank, but for the arrays."""

    error: Error | None = None
    has_changed_values: bool = False
    manifest: Manifest | None = None  # that was loaded
    arrays: Mapping[str, tuple[Entry, Array]] = {}  # those of it that this worker needs, as bytes
