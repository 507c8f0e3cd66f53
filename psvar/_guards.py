"""Catches a run that is going wrong: numbers that are not finite, and changes that go nowhere."""

from collections.abc import Iterable

import numpy as np

from psvar._errors import UsageError
from psvar._protocol import wording
from psvar._protocol.placement import Spec
from psvar._runtime import process, sites
from psvar._runtime.member import Member
from psvar._store import kernels
from psvar._store.dtypes import Array
from psvar._worker.replica import Replica, Selection, select

IDLE_SYNCS_BEFORE_WARNING = 5
_IN_PLACE = "`W = W - d` makes a plain array that is not shared: write `W -= d`."


def check_finite(member: Member, spec: Spec, blocks: Iterable[Array]) -> None:
    with np.errstate(all="ignore"):
        if not all(np.isfinite(block).all() for block in blocks):
            raise UsageError(
                f"{member.layout.describe(member.rank)} would push a NaN or an infinity to "
                f"{spec.label} at step {member.worker.clock}. Nothing was sent. Check the "
                "learning rate and the data; pull() discards a local change."
            )


def warn_of_idle_syncs() -> None:
    process.warn(
        f"the first {IDLE_SYNCS_BEFORE_WARNING} syncs found nothing changed, at {sites.caller()}. "
        f"If that is a surprise: {_IN_PLACE}"
    )


def warn_of_late_declaration(spec: Spec) -> None:
    process.warn(
        f"{spec.label} is declared after psvar.resume, at {sites.caller()}, so a restart could not "
        "load it. Declare it before."
    )


def warn_if_replaced(member: Member, replica: Replica) -> None:
    """For a variable that the script has let go of, after using it only as an operand."""
    if member.worker.id == 0 and not kernels.differ(replica.value, replica.last):
        member.worker.has_seen_change = True  # this says more than the warning of idle syncs
        process.warn(
            f"the sync at {sites.caller()} found nothing changed in {replica.spec.label}, which "
            f"seems to have been replaced. {_IN_PLACE}"
        )


def with_local_changes(member: Member) -> Selection:
    with np.errstate(all="ignore"):
        replicas = member.worker.replicas.values()
        return select(*(each for each in replicas if kernels.differ(each.value, each.last)))


def warn_of_unsynced_changes(member: Member, changed: Selection, verb: str) -> None:
    if names := [repr(replica.spec.name) for replica in changed.replicas]:
        process.warn(
            f"{member.layout.describe(member.rank)} {verb} with local changes that were never "
            f"synced, to {wording.some(names, 5)}. Call psvar.sync() first to share them."
        )
