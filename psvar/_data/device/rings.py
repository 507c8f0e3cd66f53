"""The ring buffers that a group's workers keep on their devices, and export to each other."""

from collections.abc import Sequence
from typing import Any

from psvar._data.device.backend import Backend, DeviceArray, Refused
from psvar._data.messages import NoDevicePath, RingHandle
from psvar._data.network import Buffer
from psvar._data.store import Store
from psvar._protocol.calls import Path
from psvar._protocol.chunks import aligned
from psvar._protocol.messages import Notice

SLOTS = 2

# Those of a card that has failed. To close one would abort the process before it has told why.
_never_closed: list[DeviceArray] = []


class Rings:
    """One rank's view of them. A ring lasts until the job ends, and nobody leaves with it open."""

    backend: Backend

    def __init__(self, store: Store, outcomes: list[tuple[int, Any]]) -> None:
        self.rank = store.rank
        self.workers = store.membership.group_workers(store.rank)
        self.peers = [rank for rank in self.workers if rank != store.rank]
        self.slot_bytes = store.options.sizes.device
        self.is_checked = len(store.membership.workers) == 1
        self.has_begun_check = False
        self.refusal = "" if store.options.on_device else "PSVAR_ON_DEVICE is off"
        self.bytes_to_host = 0
        self._membership = store.membership
        self._outcomes = outcomes
        self._rings: dict[int, DeviceArray] = {}
        self._handles: dict[int, object] = {}

    @property
    def is_in_use(self) -> bool:
        return self.rank in self._rings

    @property
    def path(self) -> Path:
        """The best that this worker can offer."""
        return Path.HOST if self.refusal else Path.DEVICE if self.is_checked else Path.UNCHECKED

    @property
    def common_bytes(self) -> int:
        """What every ring of the group has, once all are open."""
        return min(map(len, self._rings.values()), default=0)

    def use(self, backend: Backend, spare_bytes: int = 0) -> None:
        """The group's rings may share `spare_bytes`, so that its workers meet less often."""
        can_gain = self.peers and self._membership.is_one_group and not self.refusal
        slot_bytes = aligned(spare_bytes // len(self.workers) // SLOTS) if can_gain else 0
        self.backend = backend
        self._rings[self.rank] = backend.empty(SLOTS * max(slot_bytes, self.slot_bytes), "uint8")

    def room(self, rank: int, offset: int, nbytes: int, dtype: str) -> DeviceArray:
        return self.backend.view(self._rings[rank][offset : offset + nbytes], dtype)

    def describe(self) -> dict[str, Any] | None:
        if not self.is_in_use:
            return None
        path, why = self.path.name.lower(), self.refusal or None
        return {
            "card": self.backend.card,
            "path": path,
            "why": why,
            "bytes_to_host": self.bytes_to_host,
        }

    # Setting up

    @property
    def has_all_handles(self) -> bool:
        return len(self._handles) == len(self.peers)

    @property
    def are_all_open(self) -> bool:
        return len(self._rings) == len(self.workers)

    def export(self) -> None:
        for peer in self.peers:
            handle = None
            try:
                handle = self.backend.export(self._rings[self.rank])
            except Refused as error:
                self.refuse(f"cannot export GPU memory ({error})")
            self._outcomes.append((peer, RingHandle(handle)))

    def on_handle(self, peer: int, message: RingHandle, _arrays: Sequence[Buffer]) -> None:
        self._handles[peer] = message.handle

    def open(self) -> None:
        for peer in self.peers:
            if (handle := self._handles.pop(peer)) is not None:
                try:
                    self._rings[peer] = self.backend.open(handle)
                except Refused as error:
                    other = self._membership.describe(peer)
                    self.refuse(f"cannot reach the GPU memory of {other} ({error})")

    def refuse(self, cause: str) -> None:
        if self.refusal:
            return
        membership = self._membership
        self.refusal = f"{membership.describe(self.rank)} {cause}"
        text = f"GPU arrays are summed in host memory, which is slower, as {self.refusal}."
        self._outcomes.append((membership.coordinator, Notice("device", text)))
        others = (rank for rank in membership.workers if rank != self.rank)
        self._outcomes += [(rank, NoDevicePath(self.refusal)) for rank in others]

    def on_refusal(self, _worker: int, message: NoDevicePath, _arrays: Sequence[Buffer]) -> None:
        self.refusal = self.refusal or message.cause

    # The end

    def close_others(self) -> None:
        """Before the worker leaves. Then no kernel of this rank is left, and no view."""
        if not self.is_in_use:
            return
        try:
            self.backend.drain()
        except RuntimeError:  # as after any kernel's assertion. The others must still hear of it.
            _never_closed.extend(self._rings[rank] for rank in self.peers if rank in self._rings)
        self._rings = {self.rank: self._rings[self.rank]}

    def release(self) -> None:
        self._rings.clear()
