"""The default group's `all_reduce`, which psvar's executor runs."""

import itertools

import torch

from psvar._adapting import Array
from psvar._adapting.peers import Call, DeviceLeaves, Peers, new_lock
from psvar.torch._c10d.progress import Progress, Steps, Task
from psvar.torch._c10d.tensors import Staging


class Sums:
    def __init__(self, progress: Progress, ranks: tuple[int, ...]) -> None:
        self.under_way: list[Task] = []
        self._progress, self._ranks = progress, ranks
        self._turn = new_lock()  # autograd has a thread for each device

    def begin(self, call: Call, tensor: torch.Tensor, waits: bool) -> Task:
        taken, staging = None, Staging()
        if call.op in ("sum", "mean"):
            taken = self._progress.member.on_device(tensor, waits, call.op == "mean")
        if taken:
            task = self._task(call, taken, waits, staging)
            task.hand_back = lambda: taken.get(None, None, has_weight=True)
        else:
            wider = torch.float32 if tensor.dtype == torch.bfloat16 else None  # which numpy lacks
            array = staging.bytes_of(tensor, dtype=wider).view("f4" if wider else call.dtype)
            task = self._task(call, array, waits, staging)
        if waits:
            self._progress.wait(task)
        return task

    def _task(self, call: Call, array: Array | DeviceLeaves, waits: bool, staging: Staging) -> Task:
        def steps() -> Steps:
            yield lambda: member.is_summed(begun)
            staging.copy_back()

        def finish() -> None:
            if not member.is_summed(begun):
                with self._turn:
                    member.finish_sum(begun)

        progress, member, ranks = self._progress, self._progress.member, self._ranks
        progress.count("executor")
        with self._turn:
            begun = member.begin_sum(call, array, waits)
        task = Task(steps(), lambda: (0, Peers(str(call), ranks)))
        task.finish = finish
        if not waits:
            self.under_way = [*itertools.filterfalse(progress.is_summed, self.under_way), task]
        return task
