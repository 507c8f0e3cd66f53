"""A table of where each worker's time went, and what follows from it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from psvar._protocol import wording
from psvar._protocol.membership import Membership

# A straggler works longer than the median worker by all three: less than that is noise.
_LONGER_BY_FACTOR = 1.25
_LONGER_BY_SHARE_OF_JOB = 0.1
_LONGER_BY_SECONDS = 0.1
_MUCH_WAITING_FOR_ANSWERS = 0.25


class Totals(NamedTuple):
    """Of one worker. The four times are seconds, and add up to its time in the job."""

    steps: int
    computing: float
    in_psvar: float
    waiting_for_workers: float
    waiting_for_answers: float
    pushed: int
    pulled: int
    network: int

    @classmethod
    def of(cls, spent: Mapping[tuple[str, str], int], stats: Mapping[str, Any]) -> "Totals":
        seconds = [0.0] * 4
        for (kind, cause), nanoseconds in spent.items():
            place = 2 + (cause == "servers") if kind == "wait" else kind != "compute"
            seconds[place] += nanoseconds / 1e9
        computing, in_psvar, for_workers, for_answers = seconds
        network = stats["network_bytes_sent"] + stats["network_bytes_received"]
        moved = stats["bytes_sent"], stats["bytes_received"], network
        return cls(stats["steps"], computing, in_psvar, for_workers, for_answers, *moved)

    @property
    def working(self) -> float:
        return self.computing + self.in_psvar

    @property
    def waiting(self) -> float:
        return self.waiting_for_workers + self.waiting_for_answers

    @property
    def seconds(self) -> float:
        return self.working + self.waiting


def as_text(membership: Membership, mode: str, workers: Mapping[int, Totals]) -> str:
    """`workers` are by rank. In a job that has failed, some may be missing."""
    seconds = max(worker.seconds for worker in workers.values())
    lines = [f"psvar summary: {seconds:.2f} s in mode {mode}", _table(membership, workers)]
    lines.append(_stragglers(membership, workers, seconds))
    if mode != "sync" and len(membership.hosts) > 1 and not membership.dedicated:
        lines += _advice(list(workers.values()))
    if missing := [rank for rank in membership.workers if rank not in workers]:
        lines.append(f"No answer came from {wording.ranks(membership, missing)}.")
    return "\n".join(lines) + "\n"


def _table(membership: Membership, workers: Mapping[int, Totals]) -> str:
    times = ["compute", "psvar", "waiting", "for answers"]
    rows = [["worker", "host", "steps", *times, "pushed", "pulled", "network"]]
    for rank, each in sorted(workers.items()):
        number = membership.worker_id[rank]
        parts = each.computing, each.in_psvar, each.waiting, each.waiting_for_answers
        shares = [f"{part / each.seconds:.0%}" for part in parts]
        sizes = map(wording.size, (each.pushed, each.pulled, each.network))
        rows.append([str(number), membership.host_of[rank], str(each.steps), *shares, *sizes])
    return wording.columns(rows, str.rjust)


def _stragglers(membership: Membership, workers: Mapping[int, Totals], seconds: float) -> str:
    working = {rank: each.working for rank, each in sorted(workers.items())}
    usual = sorted(working.values())[(len(working) - 1) // 2]
    margin = max(_LONGER_BY_SHARE_OF_JOB * seconds, _LONGER_BY_SECONDS)
    slow = [
        rank for rank in working if working[rank] > max(usual * _LONGER_BY_FACTOR, usual + margin)
    ]
    if not slow:
        return "No straggler: no worker worked much longer than the others."
    slowest = max(slow, key=working.__getitem__)
    slow.remove(slowest)
    return (
        f"Straggler: {membership.describe(slowest)} worked for {working[slowest]:.2f} s, and the "
        f"median worker for {usual:.2f} s."
    ) + (f" Also slow: {wording.ranks(membership, slow)}." if slow else "")


def _advice(workers: Sequence[Totals]) -> list[str]:
    waited = sum(each.waiting_for_answers for each in workers)
    share = waited / sum(each.seconds for each in workers)
    if share < _MUCH_WAITING_FOR_ANSWERS:
        return []
    return [
        f"Advice: {share:.0%} of the time went to waiting for other ranks' answers, and a rank "
        "that computes answers late. Try dedicated servers: one more rank on each host, and "
        "--servers per-node (or PSVAR_SERVERS=per-node)."
    ]
