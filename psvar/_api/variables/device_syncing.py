"""Syncs those of a call's variables on the GPU that can stay there."""

from typing import Any

from psvar._api import devices
from psvar._api.context import Context
from psvar._engine.local_copy import NO_VARIABLES, LocalCopy, Selection
from psvar._runtime.interfaces import Label


class DeviceSync:
    def __init__(self, context: Context, selection: Selection) -> None:
        """Changes nothing, and may refuse as `before_push` does."""
        self._context = context
        session, hooks = context.session, context.declared.device_hooks
        session.device.look_at_last_step()
        self._tensors: dict[LocalCopy, Any] = {}
        for copy in selection.copies:
            if copy in hooks and session.device.can_sync(copy.number):
                tensor = hooks[copy].before_sync()
                if tensor.device == hooks[copy].backend.device:
                    self._tensors[copy] = tensor.detach()
        self.taken = self._select([copy.spec.name for copy in self._tensors])
        self.rest = self._select([c.spec.name for c in selection.copies if c not in self._tensors])

    def run(self, weight: float) -> bool:
        """Returns False if the workers do not all bring these. The host must then sync them."""
        session, hooks, tensors = (
            self._context.session,
            self._context.declared.device_hooks,
            self._tensors,
        )
        if not tensors:
            return False
        backend = hooks[self.taken.copies[0]].backend
        flat = {copy.number: tensor.contiguous().view(-1) for copy, tensor in tensors.items()}
        ready = devices.mark_for_call(session, backend, waits=True)
        label = Label("sync", self.taken.names)
        if session.rank.worker.averages:
            session.run(session.device.await_open_averages(), label)
        if not session.run(session.device.sync(flat, weight, ready), label):
            return False
        backend.hand_back()
        for copy, tensor in tensors.items():
            if not tensor.is_contiguous():
                tensor.copy_(flat[copy.number].view(tensor.shape))
            hooks[copy].after_sync()
        return True

    def _select(self, names: list[str]) -> Selection:
        return self._context.declared.select(tuple(names)) if names else NO_VARIABLES
