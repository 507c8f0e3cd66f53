"""Multiverso's job, and the names that make its tables match by order of creation."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psvar
from psvar._adapting import is_integer


@dataclass
class Session:
    """Outlives its job, as scripts ask for their ids after `shutdown`."""

    is_sync: bool
    worker_id: int
    workers: int
    created: int = 0
    is_in_own_call: bool = False

    @contextlib.contextmanager
    def own_call(self) -> Iterator[None]:
        """Keeps psvar from reading and writing the models, and so from running a script's code."""
        self.is_in_own_call = True
        try:
            yield
        finally:
            self.is_in_own_call = False

    def next_name(self) -> str:
        self.created += 1
        return f"multiverso/{self.created - 1}"


current: Session | None = None
shared_vars: list[Any] = []  # `mv_shared.shared_vars`, which a new job empties


def session() -> Session:
    if current is None:
        raise psvar.UsageError("there is no Multiverso job yet. Call mv.init() first.")
    return current


def barrier_at(name: str, news: bool = False) -> bool:
    """A barrier that only the creation of `name` matches. Returns the master's `news`."""
    return bool(psvar.broadcast(news, name=f"the creation of {name}"))


def positive_count(value: Any, what: str) -> int:
    if not is_integer(value) or value < 1:
        raise psvar.UsageError(f"{what}={value!r} is not valid. Pass an integer above 0.")
    return int(value)
