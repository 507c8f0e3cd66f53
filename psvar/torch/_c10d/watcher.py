"""Brings the waits in torch's C++ to the stall report: for gloo, for NCCL, or for a future."""

import itertools
import linecache
import os
import sys
import time
import traceback
from types import FrameType

import torch.distributed as dist

import psvar
from psvar._adapting.peers import ECHO_SECONDS, Block, Peers, Preempted, abort
from psvar.torch._c10d.group import Group
from psvar.torch._c10d.progress import Progress
from psvar.torch._c10d.work import BACKWARD

Place = tuple[FrameType, int]  # holding the frame keeps a later one from being taken for it

_LOOK_SECONDS = 0.5
_FUNCTIONAL, _FRAMES_OF_AN_OP = "_functional_collectives.py", 3
_FILES_THAT_WAIT = tuple(
    os.path.join("torch", *parts)
    for parts in (
        ("distributed", "distributed_c10d.py"),
        ("distributed", "rendezvous.py"),
        ("distributed", "utils.py"),
        ("nn", "parallel", "distributed.py"),
    )
)


def watch(progress: Progress) -> None:
    """A thread that is at one place in two looks is taken to wait there."""
    waiting: Place | None = None
    while not progress.is_over:
        time.sleep(_LOOK_SECONDS)
        before, waiting = waiting, _place_of_wait(progress)
        if waiting and waiting == before:
            _report(progress, waiting)


def _place(thread: int) -> Place | None:
    frame = sys._current_frames().get(thread)
    return (frame, frame.f_lasti) if frame else None


def _place_of_wait(progress: Progress) -> Place | None:
    if not (place := _place(progress.home)):
        return None
    code, groups = place[0].f_code, list(dist.distributed_c10d._world.pg_map)
    if code.co_filename.endswith(_FILES_THAT_WAIT):
        return place
    if not progress.errands and all(isinstance(group, Group) for group in groups):
        return None
    line = linecache.getline(code.co_filename, place[0].f_lineno or 0)
    callers = itertools.islice(traceback.walk_stack(place[0]), _FRAMES_OF_AN_OP)
    is_functional = any(frame.f_code.co_filename.endswith(_FUNCTIONAL) for frame, _ in callers)
    return place if code.co_name == BACKWARD or ".wait(" in line or is_functional else None


def _report(progress: Progress, place: Place) -> None:
    def has_moved() -> bool:
        return progress.is_over or _place(progress.home) != place

    member = progress.member
    try:
        peers = Peers("torch.distributed", tuple(member.membership.workers))
        member.wait_aside(Block(has_moved, "peers", 0, peers))
    except (psvar.Error, Preempted) as error:
        time.sleep(ECHO_SECONDS)
        if isinstance(error, psvar.Error) and not has_moved():  # and nothing can interrupt it
            abort(1, f"psvar.{type(error).__name__}: {error}\npsvar: {member.who} is stuck.")
