"""The parts of reports and errors that must fit on a screen, however large the job."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from psvar._protocol.calls import Call, Wait
from psvar._protocol.membership import Membership

UNDER_DDP = (
    "DDP makes such calls itself, in forward and in backward. So unequal numbers of batches need "
    "its join(), and a rank that evaluates alone must call model.module."
)
_MOST_LINES = 8


def some(items: Sequence[str], most: int) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def size(nbytes: float) -> str:
    for unit, bits, digits in (("GiB", 30, 2), ("MiB", 20, 1), ("KiB", 10, 1)):
        if nbytes >= 2**bits:
            return f"{nbytes / 2**bits:.{digits}f} {unit}"
    return f"{nbytes:.0f} B"


def numbers(values: Iterable[int]) -> str:
    """0-3, 7, 9"""
    ordered = sorted(values)
    runs: list[list[int]] = []
    for value in ordered:
        if runs and runs[-1][-1] == value - 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:5]]
    hidden = sum(map(len, runs[5:]))
    return ", ".join(shown) + (f" and {hidden} more" if hidden else "")


def ranks(membership: Membership, which: Collection[int]) -> str:
    """workers 0-3 on node1, node2"""
    if len(which) == 1:
        return membership.describe(next(iter(which)))
    workers = [membership.worker_id[rank] for rank in which if rank in membership.worker_id]
    servers = [rank for rank in which if rank in membership.dedicated]
    roles = [f"worker{_plural(workers)} {numbers(workers)}"] if workers else []
    observers = [membership.script_ranks.index(r) for r in which if membership.is_observer(r)]
    roles += [f"observer{_plural(observers)} {numbers(observers)}"] if observers else []
    roles += [f"server rank{_plural(servers)} {numbers(servers)}"] if servers else []
    hosts = list(dict.fromkeys(membership.host_of[rank] for rank in sorted(which)))
    return f"{' and '.join(roles)} on {some(hosts, 3)}"


def _plural(items: Collection[int]) -> str:
    return "s" if len(items) > 1 else ""


def names(known: Sequence[str], like: str) -> str:
    """Lists names, the likeliest meaning of a misspelling first."""
    ordered = dict.fromkeys([*difflib.get_close_matches(like, known), *known])
    return some([repr(name) for name in ordered], 10) or "nothing"


def first_difference(ours: Call, theirs: Call) -> tuple[str, str]:
    """What to say of each call's tree, if the two differ."""
    sides = [{path: form for path, *form in call.leaves} for call in (ours, theirs)]
    paths = [path for path in sides[0] | sides[1] if sides[0].get(path) != sides[1].get(path)]
    if not paths or ours[:3] != theirs[:3]:
        return "", ""
    path = min(paths)
    first, second = (
        " with {} of shape {} and dtype {}".format(path, *side[path])
        if path in side
        else f" without {path}"
        for side in sides
    )
    return first, second


def goal(wait: Wait) -> str:
    if wait.kind == "step":
        return f"waiting for all workers to reach step {wait.target}"
    if wait.kind in ("barrier", "average", "peers"):
        return f"waiting in {wait.subject}"
    if wait.kind == "declaration":
        return f"waiting for worker {wait.target} to declare {wait.subject!r}"
    if wait.kind.startswith("version"):
        return f"waiting for a version of {wait.subject!r} above {wait.target}"
    if wait.kind == "pass":
        return f"waiting after {wait.target} iterations for the others, to save a checkpoint"
    if wait.kind == "checkpoint":
        return "waiting for a checkpoint"
    if wait.kind == "leave":
        return "left, and waiting in shutdown for the others"
    return "serving" if wait.kind == "serve" else "waiting for the servers"


def columns(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str] = str.ljust) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(justify, row, widths)).rstrip() for row in rows)


def table(membership: Membership, lines: Mapping[int, str]) -> str:
    """One row for each set of ranks of which the same is said."""
    alike: dict[str, list[int]] = {}
    for rank, line in lines.items():
        alike.setdefault(line, []).append(rank)
    rows = [f"  {ranks(membership, which)}: {line}" for line, which in alike.items()]
    if hidden := [rank for which in list(alike.values())[_MOST_LINES:] for rank in which]:
        rows[_MOST_LINES:] = [f"  and {ranks(membership, hidden)}"]
    return "\n".join(rows)


def wait_table(
    membership: Membership, waits: Mapping[int, Wait], lost: Collection[int] = ()
) -> str:
    lines = {
        rank: f"at step {wait.clock}, {goal(wait)}, at {wait.site}" for rank, wait in waits.items()
    }
    return table(
        membership,
        lines
        | {
            rank: "lost" if rank in lost else "running"
            for rank in membership.script_ranks
            if rank not in waits
        },
    )
