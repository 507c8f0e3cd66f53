"""Finds, at the coordinator, the waits that can never end.

A wait for a step, a barrier, an average or a declaration ends by the coordinator's decision, or by
a vote that it takes part in. So it knows which of the waits that it was told of still stand,
however late the news came.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from psvar._protocol import wording
from psvar._protocol.calls import Call, Peers, Wait, clash
from psvar._protocol.membership import Membership
from psvar._protocol.messages import Failure, Topic, Waiting
from psvar._protocol.passes import Passes
from psvar._protocol.placement import Placed
from psvar._protocol.topics import CONSTANT

# How long the coordinator collects news of waits before it judges them, so that an error's
# table has all workers that got stuck together.
_COLLECT_SECONDS = 0.15


class Decided(NamedTuple):
    """What the coordinator has announced so far."""

    min_clock: int
    barriers: int
    variables: Mapping[str, Placed]
    averages: int = 0
    topics: Mapping[str, Topic] = {}
    lost: frozenset[int] = frozenset()
    hurried: int = 0  # the clock of the last `Hurry`

    def updated(self, wait: Wait) -> Wait:
        is_ending = wait.is_left_open and wait.clock < self.hurried
        return wait._replace(clock=wait.clock + 1) if is_ending else wait

    def ends(self, wait: Wait) -> bool:
        if wait.kind == "step":
            return wait.target <= self.min_clock
        if wait.kind == "barrier":
            return wait.target < self.barriers
        if wait.kind == "average":
            return wait.target < self.averages
        if wait.kind == "declaration":
            is_constant = str(wait.subject).startswith(CONSTANT)
            return wait.subject in self.variables or (is_constant and wait.subject in self.topics)
        return wait.kind not in ("leave", "version", "peers")


class Detector:
    def __init__(self, membership: Membership) -> None:
        self.has_news = False
        self._membership = membership
        self._told: dict[int, Wait] = {}
        self._due_at: float | None = None

    def on_waiting(self, rank: int, message: Waiting) -> None:
        self._told[rank], self.has_news = message.wait, True

    def is_due(self, now: float) -> bool:
        if not self.has_news:
            return False
        self._due_at = self._due_at or now + _COLLECT_SECONDS
        if now >= self._due_at:
            self.has_news, self._due_at = False, None
        return not self.has_news

    def diagnose(self, decided: Decided) -> Failure | None:
        return diagnose(self._membership, self._told, decided)

    def take_hopeless(self, decided: Decided) -> dict[int, Wait]:
        """The waits for names that nobody has published, if all others have left or wait too."""
        waits, ranks = _standing(self._told, decided), self._membership.script_ranks
        hopeless: dict[int, Wait] = {}
        for rank, wait in self._told.items():
            is_reading = wait.kind.startswith("version") and rank not in decided.lost
            if is_reading and wait.subject not in decided.topics:
                # A wait with a timeout ends anyway, so it counts for no other.
                assumed = waits | {rank: wait._replace(kind="version")}
                if len(assumed) == len(ranks) - len(decided.lost) and all(
                    w.kind in ("leave", "version") for w in assumed.values()
                ):
                    graph = _Graph(self._membership, assumed, decided)
                    hopeless |= {rank: wait} if assumed[rank] in graph.stuck() else {}
        for rank in hopeless:
            del self._told[rank]
        return hopeless

    def blocked_save(self, decided: Decided, passes: Passes) -> str | None:
        """Why the workers that have stopped for a save wait in vain, if they do."""
        if not (stopped := passes.waits):
            return None
        waits = _standing(self._told, decided) | {r: decided.updated(w) for r, w in stopped.items()}
        graph = _Graph(self._membership, waits, decided, passes.is_awaited)
        stuck = graph.stuck()
        if (stop := next((wait for wait in stuck if wait.kind == "pass"), None)) is None:
            return None
        other = next(wait for wait in stuck if graph.holds_up(wait, stop))
        return (
            f"{wording.ranks(self._membership, graph.ranks[other])} is {wording.goal(other)}, at "
            f"{other.site}, and cannot get there. For saves to succeed, let all workers make the "
            "same syncs and collective calls in each iteration."
        )


class _Graph:
    """Which waits hold up which. Most ranks wait alike, so each distinct wait is one node."""

    def __init__(
        self,
        membership: Membership,
        waits: dict[int, Wait],
        decided: Decided,
        is_awaited_for_save: Callable[[int], bool] = bool,
    ) -> None:
        self.ranks: dict[Wait, list[int]] = {}
        for rank, wait in waits.items():
            self.ranks.setdefault(wait, []).append(rank)
        self._membership = membership
        self._workers = membership.workers
        self._topics = decided.topics
        self._alive = len(membership.script_ranks) - len(decided.lost)
        self._is_awaited_for_save = is_awaited_for_save

    def holds_up(self, other: Wait, wait: Wait) -> bool:
        """Whether `wait` can end only after `other`. The counts say so, however old the news is."""
        if wait.kind == "version":
            if wait.subject not in self._topics:
                return other != wait and other.kind != "leave"
            newest = dict(other.published).get(str(wait.subject), wait.target + 1)
            return newest <= wait.target and other.kind != "leave"
        if wait.kind != "leave" and all(map(self._membership.is_observer, self.ranks[other])):
            return False
        if isinstance(peers := wait.subject, Peers):
            if other.tallies is None or not peers.channel:
                return False
            is_behind = dict(other.tallies).get(peers.channel, 0) <= wait.target
            return is_behind and not set(peers.ranks).isdisjoint(self.ranks[other])
        is_inactive = other.kind in ("barrier", "leave")
        if wait.kind == "average":
            assert isinstance(wait.subject, Call)
            return other.averages <= wait.target and (wait.subject.needs_all or not is_inactive)
        if wait.kind == "step":
            return other.clock < wait.target and not is_inactive
        if wait.kind == "barrier":
            return other.barriers <= wait.target and other.kind != "barrier"
        if wait.kind == "pass":
            workers = filter(self._membership.worker_id.__contains__, self.ranks[other])
            return any(map(self._is_awaited_for_save, workers))
        return wait.kind == "leave" or self._workers[wait.target] in self.ranks[other]

    def stuck(self) -> list[Wait]:
        """The waits that lead into a circle, or to a worker that has left."""
        stuck = list(self.ranks)
        while stuck != (still := [wait for wait in stuck if self._is_held(wait, stuck)]):
            stuck = still
        return stuck

    def _is_held(self, wait: Wait, stuck: list[Wait]) -> bool:
        if wait.kind == "version" and wait.subject not in self._topics:  # any rank could end it
            return sum(len(self.ranks[each]) for each in stuck) == self._alive
        return any(self.holds_up(other, wait) for other in stuck)


def _standing(told: Mapping[int, Wait], decided: Decided) -> dict[int, Wait]:
    # Another rank may see a vote won before the coordinator does.
    passed = max([decided.barriers, *(wait.barriers for wait in told.values())])
    decided = decided._replace(barriers=passed)
    alive = sorted(each for each in told.items() if each[0] not in decided.lost)
    return {rank: decided.updated(wait) for rank, wait in alive if not decided.ends(wait)}


def diagnose(membership: Membership, told: Mapping[int, Wait], decided: Decided) -> Failure | None:
    """`told` maps ranks to the last wait that each has told of."""
    waits = _standing(told, decided)
    mismatch = _different_calls(membership, waits) or _different_roots(membership, waits)
    if not (cause := mismatch or _deadlock(membership, waits, decided)):
        return None
    return Failure(
        "MismatchError" if mismatch else "DeadlockError",
        f"{cause}\n{wording.wait_table(membership, waits, decided.lost)}",
        next(rank for rank, wait in waits.items() if wait.kind != "leave"),
    )


def _of_kind(waits: dict[int, Wait], kind: str) -> dict[int, Wait]:
    return {rank: wait for rank, wait in waits.items() if wait.kind == kind}


def _different_calls(membership: Membership, waits: dict[int, Wait]) -> str | None:
    callers = {wait.subject: rank for rank, wait in reversed(_of_kind(waits, "barrier").items())}
    in_order = sorted(callers, key=callers.__getitem__)
    if not (calls := clash(call for call in in_order if isinstance(call, Call))):
        return None
    first, second = (
        f"{membership.describe(callers[call])} called {call}{leaf}"
        for call, leaf in zip(calls, wording.first_difference(*calls), strict=True)
    )
    return (
        f"{first}, but {second}. Every worker must make the same collective calls in the same "
        "order, with the same op, root, shape and dtype. Calls on different "
        "lines meet only if they pass the same name=."
    )


def _different_roots(membership: Membership, waits: dict[int, Wait]) -> str | None:
    first_to_ask: dict[object, int] = {}
    for rank, wait in _of_kind(waits, "declaration").items():
        other = first_to_ask.setdefault(wait.subject, rank)
        if waits[other].target != wait.target:
            return (
                f"{membership.describe(other)} declared {wait.subject!r} with "
                f"root={waits[other].target}, but {membership.describe(rank)} with "
                f"root={wait.target}. Pass the same root on every worker."
            )
    return None


def _deadlock(membership: Membership, waits: dict[int, Wait], decided: Decided) -> str | None:
    """Explains the stuck wait that is likeliest to be the mistake, by one that holds it up."""
    graph = _Graph(membership, waits, decided)
    stuck = graph.stuck()
    pairs = (
        (wait, other)
        for kind in ("barrier", "declaration", "average", "peers", "version")
        for wait in stuck
        for other in (stuck if wait.kind == kind else ())
        if graph.holds_up(other, wait) and (kind != "barrier" or other.kind == "leave")
    )
    if (pair := next(pairs, None)) is None:
        return None
    wait, other = pair
    who, culprit = graph.ranks[wait], membership.describe(graph.ranks[other][0])
    if wait.kind == "barrier":
        gone = [rank for rank in _of_kind(waits, "leave") if rank in membership.worker_id]
        return (
            f"{wait.subject} can never return, because {wording.ranks(membership, gone)} left the "
            "job without calling it. Make every worker reach the call, or none."
        )
    if wait.kind == "declaration":
        has = [name for name, each in decided.variables.items() if each.spec.root == wait.target]
        reason = "has left the job" if other.kind == "leave" else "is itself waiting"
        return (
            f"{membership.describe(who[0])} waits for the variable {wait.subject!r}, but its root, "
            f"{membership.describe(membership.workers[wait.target])}, {reason} and will never "
            f"declare it. The root has declared {wording.names(has, like=str(wait.subject))}. "
            "Check the spelling, and that the root declares the variable before it waits for the "
            "others."
        )
    if wait.kind == "version":
        return (
            f"latest({wait.subject!r}) can never return on {wording.ranks(membership, who)}, "
            f"because {culprit} has not published a version above {wait.target}, and is "
            f"{wording.goal(other)}. Publish before that call, or pass a timeout."
        )
    doing = "left the job" if other.kind == "leave" else f"is {wording.goal(other)}"
    return (
        f"{wait.subject} can never return on {wording.ranks(membership, who)}, because {culprit} "
        f"has not called it, and {doing}. {_cure_for_sum(wait, other)}"
    )


def _cure_for_sum(wait: Wait, other: Wait) -> str:
    is_average = isinstance(wait.subject, Call) and wait.subject.kind == "average"
    if is_average and other.kind in ("leave", "barrier"):
        return (
            "Its arrays would fall behind the others'. Let a worker that has run out of batches go "
            "on making the call, and its syncs, with weight=0 until all are done."
        )
    cure = "Make every worker reach the call, and in the same order with its syncs and barriers."
    if other.kind == "step":
        cure += " After unequal numbers of steps, call psvar.sync(barrier=True) first."
    if str(wait.subject).startswith(("dist.all_reduce", "dist.broadcast", "dist.barrier")):
        cure += f" {wording.UNDER_DDP}"
    return cure
