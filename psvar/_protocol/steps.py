"""What is particular to the steps of sync mode (BSP), among the exchanges (`exchanges.py`).

Workers may push different variables, so an offer has a push set for each combination of workers.
Shared values change only while a step is reduced. No worker reads then, so a pull needs no lock.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from psvar._protocol.calls import Kind
from psvar._protocol.events import EndStep
from psvar._protocol.membership import Membership
from psvar._protocol.messages import Failure, Offer, PushSet
from psvar._protocol.placement import Directory, numbers_in

# A worker's weight, its rank, and the variables whose changes that weight does not reach.
Unweighted = tuple[float, int, int]


class Doubts(NamedTuple):
    """The value of a step's offer: what only the coordinator can judge."""

    changed: int  # the variables that a worker may have changed, as a mask
    busy_sets: tuple[PushSet, ...]  # the push sets without idle workers' means
    goes_on: bool  # whether a worker trains on, rather than wait in a barrier
    unweighted: tuple[Unweighted, ...]  # those with the lowest and the highest weight

    def join(self, other: "Doubts") -> "Doubts":
        unweighted = sorted(self.unweighted + other.unweighted)
        return Doubts(
            self.changed | other.changed,
            split_and_add(self.busy_sets, other.busy_sets),
            self.goes_on or other.goes_on,
            (*unweighted[:1], *unweighted[1:][-1:]),
        )


def offer(step: EndStep, rank: int, directory: Directory) -> Offer:
    sets = _within([(step.mask, step.weight)], -1)
    busy_sets = _within(sets, ~directory.mean_mask if step.is_idle else -1)
    puts = _within([(step.put, 0.0)], -1)
    doubts = Doubts(
        step.mask & ~step.unchanged | step.put,
        busy_sets + puts,
        not step.then_waits,
        ((step.weight, rank, step.unweighted),) if step.unweighted else (),
    )
    return Offer(
        Kind.STEP, present=1 << rank, push_sets=sets + puts, value=doubts, streams=step.streams
    )


def judge(step: Offer, membership: Membership, directory: Directory) -> Offer | Failure:
    doubts: Doubts = step.value
    if len({weight for weight, _, _ in doubts.unweighted}) > 1:
        return _lost_weights(membership, directory, *doubts.unweighted)
    # An optimizer leaves alone what nobody has changed, as torch does without a gradient.
    return step._replace(push_sets=_within(sets_that_count(step, step), doubts.changed))


def sets_that_count(part: Offer, whole: Offer) -> tuple[PushSet, ...]:
    """An idle worker counts in no mean while another trains on."""
    skips_idle = whole.kind is Kind.STEP and whole.value.goes_on
    return part.value.busy_sets if skips_idle else part.push_sets


def union(push_sets: Iterable[PushSet]) -> int:
    mask = 0
    for part, _ in push_sets:
        mask |= part
    return mask


def split_and_add(ours: Sequence[PushSet], theirs: Sequence[PushSet]) -> tuple[PushSet, ...]:
    """Splits sets where the two sides differ, so that each worker pushed all or none of one."""
    our_mask, their_mask = union(ours), union(theirs)
    merged = [(a & b, u + v) for a, u in ours for b, v in theirs]
    merged += [(mask & ~their_mask, weight) for mask, weight in ours]
    merged += [(mask & ~our_mask, weight) for mask, weight in theirs]
    return _within(merged, -1)


def _within(push_sets: Iterable[PushSet], mask: int) -> tuple[PushSet, ...]:
    return tuple((part & mask, weight) for part, weight in push_sets if part & mask)


def _lost_weights(
    membership: Membership, directory: Directory, low: Unweighted, high: Unweighted
) -> Failure:
    spec = directory.variables[next(numbers_in(low[2] & high[2] or high[2]))].spec
    sides = (f"{membership.describe(rank)} weight={weight:g}" for weight, rank, _ in (low, high))
    cause = f"has reduce={spec.reduce!r}, which takes no weight. Declare it with reduce='mean'."
    if spec.reduce == "mean":
        cause = (
            "was pushed in a step that a collective call or a pull had already ended, with "
            "equal weights. Move that call behind the sync, or log with psvar.average."
        )
    text = f"this sync has on {' and on '.join(sides)}, but {spec.label} {cause}"
    return Failure("Error", text, high[1], spoils_values=True)
