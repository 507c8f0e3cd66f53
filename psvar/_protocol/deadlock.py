"""Finds, at the coordinator, the waits that can never end.

Only the coordinator ends a wait for a step, a barrier or a declaration. So it knows exactly
which of the waits that it was told of still stand, however late the news came.
"""

from collections.abc import Mapping
from typing import NamedTuple

from psvar._protocol import wording
from psvar._protocol.layout import Layout
from psvar._protocol.messages import Failure, Wait
from psvar._protocol.placement import Placed


class Decided(NamedTuple):
    """What the coordinator has announced so far."""

    floor: int
    barriers: int
    variables: Mapping[str, Placed]

    def ends(self, wait: Wait) -> bool:
        if wait.kind == "step":
            return wait.target <= self.floor
        if wait.kind == "barrier":
            return wait.target < self.barriers
        if wait.kind == "declaration":
            return wait.subject in self.variables
        return wait.kind != "leave"


def diagnose(layout: Layout, told: Mapping[int, Wait], decided: Decided) -> Failure | None:
    """`told` maps ranks to the last wait that each has told of."""
    waits = {rank: wait for rank, wait in sorted(told.items()) if not decided.ends(wait)}
    for error, check in (
        ("MismatchError", _different_calls),
        ("MismatchError", _different_roots),
        ("DeadlockError", _barrier_without_leaver),
        ("DeadlockError", _declaration_never_made),
    ):
        if cause := check(layout, waits, decided):
            speaker = next(rank for rank, wait in waits.items() if wait.kind != "leave")
            return Failure(error, f"{cause}\n{wording.wait_table(layout, waits)}", speaker)
    return None


def _of_kind(waits: dict[int, Wait], kind: str) -> dict[int, Wait]:
    return {rank: wait for rank, wait in waits.items() if wait.kind == kind}


def _different_calls(layout: Layout, waits: dict[int, Wait], _: Decided) -> str | None:
    callers = {wait.subject: rank for rank, wait in reversed(_of_kind(waits, "barrier").items())}
    if len(callers) < 2:
        return None
    first, second = (
        f"{layout.describe(rank)} called {waits[rank].subject}"
        for rank in sorted(callers.values())[:2]
    )
    return (
        f"{first}, but {second}. Every worker must make the same collective calls in the same "
        "order. Calls on different lines meet only if they pass the same name=."
    )


def _different_roots(layout: Layout, waits: dict[int, Wait], _: Decided) -> str | None:
    first_to_ask: dict[object, int] = {}
    for rank, wait in _of_kind(waits, "declaration").items():
        other = first_to_ask.setdefault(wait.subject, rank)
        if waits[other].target != wait.target:
            return (
                f"{layout.describe(other)} declared {wait.subject!r} with "
                f"root={waits[other].target}, but {layout.describe(rank)} with "
                f"root={wait.target}. Pass the same root on every worker."
            )
    return None


def _barrier_without_leaver(layout: Layout, waits: dict[int, Wait], _: Decided) -> str | None:
    callers, gone = _of_kind(waits, "barrier"), _of_kind(waits, "leave")
    if not (callers and gone):
        return None
    return (
        f"{next(iter(callers.values())).subject} can never return, because "
        f"{wording.ranks(layout, gone)} left the job without calling it. "
        "Make every worker reach the call, or none."
    )


def _declaration_never_made(layout: Layout, waits: dict[int, Wait], decided: Decided) -> str | None:
    askers = _of_kind(waits, "declaration")
    # Frees every asker whose root may still run. Those that remain wait in a circle.
    stuck = dict(askers)
    while stuck:
        lowest = min(wait.clock for wait in stuck.values())
        freed = []
        for rank, wait in stuck.items():
            root = layout.workers[wait.target]
            roots_wait = waits.get(root)
            if (
                roots_wait is None
                or (roots_wait.kind == "declaration" and root not in stuck)
                or (roots_wait.kind == "step" and roots_wait.target <= lowest)
            ):
                freed.append(rank)
        if not freed:
            break
        for rank in freed:
            del stuck[rank]
    if not stuck:
        return None

    rank, wait = next(iter(stuck.items()))
    root = layout.workers[wait.target]
    has = [name for name, placed in decided.variables.items() if placed.spec.root == wait.target]
    reason = "has left the job" if waits[root].kind == "leave" else "is itself waiting"
    return (
        f"{layout.describe(rank)} waits for the variable {wait.subject!r}, but its root, "
        f"{layout.describe(root)}, {reason} and will never declare it. The root has declared "
        f"{wording.names(has, like=str(wait.subject))}. Check the spelling, and that the root "
        "declares the variable before it waits for the others."
    )
