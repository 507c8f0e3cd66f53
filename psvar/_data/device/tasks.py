"""The tasks that launch a device's kernels, and their place among those of a reduction.

The workers of a group go in turns. In turn t each takes the result of load t - 2 from its ring,
sums its share of load t - 1 across all rings, and packs load t. It begins the next turn when all
workers' kernels have ended. Processes on one card run in time slices, so each such meeting is dear.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from psvar._data import tasks
from psvar._data.barrier import ON_DEVICE
from psvar._data.device.buckets import Bucket, cut
from psvar._data.device.operands import DeviceOperands, Kernel
from psvar._data.device.rings import SLOTS
from psvar._data.schedule import Round
from psvar._data.tasks import Run, Task
from psvar._protocol.calls import ArraySpec
from psvar._protocol.chunks import aligned

# Smaller buckets let the copies to and from the host overlap more with the network.
_HOST_BUCKETS_IN_A_SLOT = 4

_Load = list[tuple[Bucket, int]]  # the buckets that pass together, with their offsets in the rings


@dataclass
class Launch(Task):
    kernels: list[tuple[Kernel, Bucket, int]]

    def perform(self, run: Run) -> None:
        run.operands.device.launch(self.kernels)


class AwaitKernels(Task):
    def is_ready(self, run: Run) -> bool:
        launched = run.operands.device.launched
        return launched is None or bool(launched.is_done())


@dataclass
class PostTurn(AwaitKernels):
    turns: int

    def perform(self, run: Run) -> None:
        run.barrier.post(ON_DEVICE, run.number, self.turns)


@dataclass
class AwaitTurn(Task):
    turns: int

    def is_ready(self, run: Run) -> bool:
        return run.barrier.have_ended_turns(run.number, self.turns)


def in_one_group(arrays: Sequence[ArraySpec], ring_bytes: int, has_peers: bool) -> list[Task]:
    """The last kernels may outlast these tasks. They touch no other worker's memory."""
    buckets = cut(arrays, ring_bytes)
    sizes = (aligned((each.stop - each.start) * each.itemsize) for each in buckets)
    *offsets, end = itertools.accumulate(sizes, initial=0)
    if 0 < end <= ring_bytes:  # which takes only two meetings
        loads = [list(zip(buckets, offsets, strict=True))]
    else:
        loads = _in_slots(cut(arrays, ring_bytes // SLOTS), ring_bytes // SLOTS)
    return [task for turn in _turns(loads, DeviceOperands.unpack, has_peers) for task in turn]


def through_host(
    plan: Sequence[Task],
    rounds: Sequence[Round],
    arrays: Sequence[ArraySpec],
    slot_bytes: int,
    has_peers: bool,
) -> Iterator[Task]:
    """A bucket leaves the device just ahead of the first round that has a part of it.

    It returns after the last. With `has_peers`, the group's workers first sum it on the device.
    """
    nbytes = slot_bytes // _HOST_BUCKETS_IN_A_SLOT
    spans = _rounds_of(buckets := cut(arrays, nbytes), rounds)
    order = sorted(range(len(buckets)), key=spans.__getitem__)
    firsts = [spans[number][0] for number in order]
    ending: dict[int, list[Bucket]] = {}  # by their last round
    for bucket, (_, last) in zip(buckets, spans, strict=True):
        ending.setdefault(last, []).append(bucket)
    loads = _in_slots([buckets[n] for n in order], nbytes)
    turns = _turns(loads, DeviceOperands.download, has_peers)
    # Each turn begins by waiting for the one before, so a bucket is on the host `lag` turns later.
    lag, begun = len(turns) - len(buckets) + 1, 0
    turns = [*(turn if has_peers else [AwaitKernels(), *turn] for turn in turns), [AwaitKernels()]]
    for task in plan:
        needed = bisect.bisect_left(firsts, task.rounds) if isinstance(task, tasks.Stage) else 0
        while needed and begun < needed + lag:
            yield from turns[begun]
            begun += 1
        yield task
        for bucket in ending.pop(task.rounds - 1, ()) if isinstance(task, tasks.CopyOut) else ():
            kernels = DeviceOperands.upload, DeviceOperands.unpack
            yield Launch([(kernel, bucket, SLOTS * nbytes) for kernel in kernels])
    yield AwaitKernels()  # as they read host memory that ends with the run


def _in_slots(buckets: Sequence[Bucket], slot_bytes: int) -> list[_Load]:
    return [[(bucket, number % SLOTS * slot_bytes)] for number, bucket in enumerate(buckets)]


def _turns(loads: Sequence[_Load], take: Kernel, has_peers: bool) -> list[list[Task]]:
    if not (has_peers and loads):
        both = DeviceOperands.pack, take
        return [[Launch([(k, *each) for k in both for each in load])] for load in loads]
    turns = []
    for turn in range(len(loads) + 2):
        stages = (take, turn - 2), (DeviceOperands.sum, turn - 1), (DeviceOperands.pack, turn)
        kernels = [(k, *each) for k, n in stages if 0 <= n < len(loads) for each in loads[n]]
        meeting = [PostTurn(turn), AwaitTurn(turn)] if turn else []
        turns.append([*meeting, Launch(kernels)])
    return turns


def _rounds_of(buckets: Sequence[Bucket], rounds: Sequence[Round]) -> list[tuple[int, int]]:
    """For each bucket, the first and the last round with a part of it."""
    within: dict[int, list[tuple[int, slice]]] = {}
    for place, bucket in enumerate(buckets):
        for number, part, _ in bucket.parts:
            within.setdefault(number, []).append((place, part))
    seen: list[list[int]] = [[] for _ in buckets]
    for count, each in enumerate(rounds):
        for _, number, moved in each.from_results:
            for place, part in within[number]:
                if part.start < moved.stop and moved.start < part.stop:
                    seen[place].append(count)
    return [(counts[0], counts[-1]) for counts in seen]
