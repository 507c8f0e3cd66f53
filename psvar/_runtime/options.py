"""Reads the options of a job: arguments first, then the environment, then the defaults."""

import contextlib
import enum
import math
import numbers
from collections.abc import Mapping
from typing import Any

from psvar._errors import UsageError
from psvar._protocol.membership import Servers
from psvar._protocol.options import MODES, Options, Sizes
from psvar._transport import notices


class Unset(enum.Enum):
    """Marks an argument that was not passed, as None has a meaning of its own."""

    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "<default>"


UNSET = Unset.UNSET


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def resolve(arguments: Mapping[str, Any], environ: Mapping[str, str]) -> Options:
    def pick(name: str) -> tuple[Any, str]:
        """The option's value, and how to call it in an error."""
        if arguments[name] is not UNSET:
            return arguments[name], f"{name}={arguments[name]!r}"
        if text := environ.get(variable := f"PSVAR_{name.upper()}", "").strip():
            return _parse(text), f"{variable}={text}"
        return Options._field_defaults[name], name

    mode, source = pick("mode")
    if not isinstance(mode, str) or mode not in MODES:
        raise UsageError(f"{source} is not a mode. Use 'sync', 'stale' or 'async'.")

    staleness, source = pick("staleness")
    if mode == "stale" and not (is_integer(staleness) and staleness >= 0):
        raise UsageError(
            f"mode 'stale' needs staleness (or PSVAR_STALENESS, or --staleness): how many steps, "
            f"0 or more, a worker may run ahead. It is {staleness!r}."
        )
    # The environment may switch a script's mode, or offer a staleness that it has no use for.
    overridden = source.startswith("PSVAR") or pick("mode")[1].startswith("PSVAR")
    if mode != "stale" and staleness is not None and not overridden:
        raise UsageError(f"{source} has no meaning in mode {mode!r}. Pass mode='stale' with it.")

    if not isinstance(check_finite := arguments["check_finite"], bool):
        raise UsageError(f"check_finite={check_finite!r} must be True or False.")
    return Options(
        mode,
        int(staleness) if mode == "stale" else None,
        _servers(*pick("servers")),
        _seconds(*pick("warn_after")),
        _seconds(*pick("timeout")),
        check_finite,
        _counts(environ, "PSVAR_PRETEND_HOSTS"),
        Sizes(*_counts(environ, "_PSVAR_SIZES")),  # lets tests reach the large paths cheaply
        switch(environ, "PSVAR_FAST") is not False,
        switch(environ, "PSVAR_ON_DEVICE") is not False,
        trace=environ.get("PSVAR_TRACE", ""),
        summary=bool(switch(environ, "PSVAR_SUMMARY")),
        observers=_observers(*pick("observers")),
        min_workers=_min_workers(*pick("min_workers")),
        host_timeout=_seconds(*pick("host_timeout")),
        progress=_progress(environ.get("PSVAR_PROGRESS", "").strip()),
        elastic=notices.ELASTIC in environ,
    )


def grace_seconds(environ: Mapping[str, str]) -> float:
    """For a save after SIGTERM. Slurm and Kubernetes allow 30 s by default."""
    text = environ.get("PSVAR_GRACE", "").strip()
    return min(_seconds(_parse(text), f"PSVAR_GRACE={text}"), 1e6) if text else 25.0


def switch(environ: Mapping[str, str], variable: str) -> bool | None:
    """Reads an on/off setting. None leaves the choice to psvar."""
    text = environ.get(variable, "").strip().lower()
    if text in ("", "auto"):
        return None
    if text not in ("1", "on", "true", "yes", "0", "off", "false", "no"):
        raise UsageError(f"{variable}={environ[variable]} is not understood. Use 1, 0 or auto.")
    return text in ("1", "on", "true", "yes")


def _parse(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None if text.lower() == "none" else text.lower()


def _servers(value: Any, source: str) -> Servers:
    if is_integer(value) and value >= 1:
        return int(value)
    if value is None:
        return None
    if isinstance(value, str) and value == "per-node":
        return "per-node"
    raise UsageError(
        f"{source} is not valid. Use a count of 1 or more, 'per-node', or None to have the "
        "workers hold the shards."
    )


def _observers(value: Any, source: str) -> int:
    if not (is_integer(value) and value >= 0):
        raise UsageError(f"{source} is not valid. Use a count of 0 or more.")
    return int(value)


def _min_workers(value: Any, source: str) -> int:
    if not (value is None or (is_integer(value) and value >= 0)):
        raise UsageError(f"{source} is not valid. Use a count, or None to let no worker be lost.")
    return int(value or 0)


def _progress(text: str) -> float | None:
    seconds = _seconds(_parse(text) or None, f"PSVAR_PROGRESS={text}") if text else math.inf
    return None if seconds == math.inf else seconds


def _seconds(value: Any, source: str) -> float:
    if value is None:
        return math.inf
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if float(value) > 0:
                return float(value)
    raise UsageError(f"{source} is not valid. Use a number of seconds above 0, or None for never.")


def _counts(environ: Mapping[str, str], variable: str) -> tuple[int, ...]:
    if not (text := environ.get(variable, "").strip()):
        return ()
    if not all(part.strip().isdecimal() and int(part) > 0 for part in text.split(",")):
        raise UsageError(f"{variable}={text} is not valid. Use counts above 0, such as 2 or 1,3.")
    return tuple(int(part) for part in text.split(","))
