"""Makes Lightning and accelerate see all workers.

Left to their defaults, both take each process for a job of its own, unless it sees several GPUs.
"""

import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from psvar._adapting.peers import Membership


class _State:
    nodes = workers = 1
    has_had_group = has_had_trainer = False


def adapt(membership: Membership, worker: int) -> None:
    """Before the process group starts."""
    sizes = {len(membership.local_workers(rank)) for rank in membership.workers}
    _State.workers = len(membership.workers)
    # Lightning knows only hosts that are alike.
    _State.nodes = _State.workers // min(sizes) if len(sizes) == 1 else 1
    _State.has_had_group = _State.has_had_trainer = False
    if module := sys.modules.get("lightning_utilities.core.rank_zero"):
        module.rank_zero_only.rank = worker  # which it has read from RANK too early
    if _State.workers > 1 and not (torch.cuda.device_count() or torch.xpu.device_count()):
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        for name in _PATCHES.keys() & sys.modules.keys():
            _PATCHES.pop(name)(sys.modules[name])


def note_group() -> None:
    _State.has_had_group = True


def _are_together() -> bool:
    """After `destroy_process_group`, a worker may go on alone."""
    return _State.workers > 1 and (dist.is_initialized() or not _State.has_had_group)


def _patch_lightning(module: ModuleType) -> None:
    kind = vars(module).get("_AcceleratorConnector") or module._Connector
    choose_devices = kind._set_parallel_devices_and_init_accelerator

    def choose_for_workers(self: Any) -> None:
        is_open = self._devices_flag == "auto" and not self._parallel_devices
        choose_devices(self)
        if not _are_together():
            return
        if self._num_nodes_flag == 1 and (is_open or len(self._parallel_devices) < _State.workers):
            is_alone = _State.has_had_trainer and not is_open and len(self._parallel_devices) == 1
            self._num_nodes_flag = 1 if is_alone and _State.nodes < _State.workers else _State.nodes
        if is_open:  # workers share cards, if there are too few
            found, count = self._parallel_devices, _State.workers // self._num_nodes_flag
            self._parallel_devices = [found[place % len(found)] for place in range(count)]
        # Lightning then refuses too few devices. A later trainer may be meant for one worker.
        if self._strategy_flag == "auto" and not _State.has_had_trainer:
            self._strategy_flag = "ddp"
        _State.has_had_trainer = True

    kind._set_parallel_devices_and_init_accelerator = choose_for_workers


def _patch_accelerate(module: ModuleType) -> None:
    start = module.PartialState.__init__

    @functools.wraps(start)
    def start_for_workers(self: Any, cpu: bool = False, **options: Any) -> None:
        is_on_cpu = _are_together() and os.environ.get("ACCELERATE_USE_CPU") == "true"
        start(self, cpu or is_on_cpu, **options)

    module.PartialState.__init__ = start_for_workers


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": _patch_lightning,
    "pytorch_lightning.trainer.connectors.accelerator_connector": _patch_lightning,
    "lightning.fabric.connector": _patch_lightning,
    "lightning_fabric.connector": _patch_lightning,
    "accelerate.state": _patch_accelerate,
}


class _Finder:
    """Patches a module once the script imports it. To import them all would take seconds."""

    @staticmethod
    def find_spec(name: str, path: Any, _target: object = None) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        others = (each for each in sys.meta_path if each is not _Finder)
        if not (spec := next(filter(None, (each.find_spec(name, path) for each in others)), None)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if patch := _PATCHES.pop(module.__name__, None):
                patch(module)

        loader.exec_module = execute_and_patch
        return spec
