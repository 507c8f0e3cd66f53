"""Answers the workers' requests, those about tables too."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from psvar._data import patches
from psvar._data.dtypes import Array
from psvar._data.local_pass import needs_last_pull, write
from psvar._data.messages import ADD, GET, KEEP, SET, SINCE, Reply, Request, RowRequest
from psvar._data.network import Buffer, Transport
from psvar._data.store import Store
from psvar._data.tables.server import RowServer
from psvar._data.transfers import records_of
from psvar._protocol.chunks import Chunk


class Server:
    """Each worker's requests keep their order. One that must wait holds up no other worker's."""

    def __init__(self, store: Store, transport: Transport, rows: RowServer) -> None:
        # By worker. None is empty, and the window of requests bounds each.
        self.backlog: dict[int, deque[tuple[Request | RowRequest, Sequence[Buffer]]]] = {}
        self._store = store
        self._transport = transport
        self._rows = rows
        self._answers: dict[int, dict[int, dict[Chunk, list[Array]]]] = {}  # by worker and mask

    def on_request(
        self, worker: int, request: Request | RowRequest, buffers: Sequence[Buffer]
    ) -> None:
        self.backlog.setdefault(worker, deque()).append((request, buffers))

    def serve(self, min_clock: int) -> bool:
        """Answers one request, and lets its worker go last. Returns False if all must wait."""
        for worker, queue in self.backlog.items():
            if self._try_answer(worker, *queue[0], min_clock):
                queue.popleft()
                del self.backlog[worker]
                if queue:
                    self.backlog[worker] = queue
                return True
        return False

    def _try_answer(
        self, worker: int, request: Request | RowRequest, buffers: Sequence[Buffer], min_clock: int
    ) -> bool:
        """Not if the request has overtaken news from the tree, or its shard is locked."""
        store = self._store
        if request.version > store.directory.version:
            return False
        if isinstance(request, RowRequest):
            return request.min_clock <= min_clock and self._rows.try_answer(
                worker, request, buffers
            )
        if not (lock := store.lock_for(request.spans)).try_take():
            return False
        try:
            if request.action & (ADD | SET):
                self._write(request, buffers)
            spans = request.spans if request.action & GET else ()
            read = [store.buffers[s].values[start:stop].copy() for s, start, stop in spans]
        finally:
            lock.release()
        records = records_of(self._answers.setdefault(worker, {}), request.mask)
        earlier = records.pop(spans, [])
        if request.action & KEEP:
            records[spans] = read
        bases = earlier if request.action & SINCE else [None] * len(read)
        sent = [patches.encode(new, store.core, old) for new, old in zip(read, bases, strict=True)]
        self._transport.send(worker, Reply(), sent)
        return True

    def _write(self, request: Request, buffers: Sequence[Buffer]) -> None:
        store, action, spans = self._store, request.action, request.spans
        last_pulls = iter(buffers[len(spans) :])
        for span, data in zip(spans, buffers, strict=False):
            buffer, size, last_pull = store.buffers[span[0]], span[2] - span[1], None
            if needs_last_pull(store, action, span):
                last_pull = np.frombuffer(next(last_pulls), buffer.dtype)
            if buffer.feedback and action & ADD:
                array = buffer.feedback.codec.decode(data, size, buffer.dtype)
            else:
                array = patches.decode(data, size, buffer.dtype, store.core)
            write(store, action, span, array, last_pull)
