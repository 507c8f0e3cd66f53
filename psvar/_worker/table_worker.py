"""A worker's calls on tables. Arguments arrive checked: uint64 keys, and contiguous 2-D rows."""

from collections.abc import Iterable

import numpy as np

from psvar._node.context import Block, Operation
from psvar._node.node import Node
from psvar._node.row_client import Fetch
from psvar._protocol.messages import ADD, SET, Call
from psvar._protocol.placement import Spec
from psvar._store.dtypes import Array
from psvar._store.table import StoredTable
from psvar._worker.worker import Worker


class TableWorker:
    def __init__(self, node: Node, worker: Worker) -> None:
        self._node = node
        self._worker = worker
        self._rows = node.rows
        self._in_rounds = node.context.options.mode == "sync"

    def declare(
        self, spec: Spec, blocks: Iterable[tuple[Array, Array]] = ()
    ) -> Operation[StoredTable]:
        """`blocks` are the (keys, rows) of a table that starts from an array."""
        node = self._node
        number = (yield from self._worker.agree(spec)).number
        table = node.row_server.tables[number]
        if spec.root == self._worker.id:
            for keys, rows in blocks:
                yield from self._set(table, keys, rows)
            yield Block(self._rows.is_idle)
            node.declarations.filled(number)
        yield Block(lambda: number in node.declarations.ready)
        self._worker.note_declared(number)
        return table

    def start_pull(self, table: StoredTable, keys: Array) -> Operation[Fetch]:
        yield from self._worker.end_step_if_pushed(table.number)
        if self._node.pauses.current:  # a pull makes an open table's new rows
            yield from self._worker.sit_out_pause()
        fetch = yield from self._rows.fetch(table, keys, self._floor())
        self._worker.bytes_pulled += fetch.nbytes
        return fetch

    def finish_pull(self, fetch: Fetch) -> Operation[Array]:
        if fetch.missing:
            yield Block(fetch.is_done)
        return fetch.rows()

    def pull(self, table: StoredTable, keys: Array) -> Operation[Array]:
        return (yield from self.finish_pull((yield from self.start_pull(table, keys))))

    def survey(self, table: StoredTable, action: int) -> Operation[Array]:
        yield from self._worker.end_step_if_pushed(table.number)
        return (yield from self._rows.survey(table, action, self._floor()))

    def push(self, table: StoredTable, keys: Array, delta: Array) -> Operation[None]:
        if self._node.pauses.current:
            yield from self._worker.sit_out_pause()
        route, rows = table.merge([(keys, delta.astype(table.update.sum_dtype, copy=False))])
        self._worker.note_push(table.number, len(rows) * table.width * table.dtype.itemsize)
        if self._in_rounds:
            self._rows.hold(table, route, rows)
        else:
            yield from self._rows.write(table, ADD, route, rows, 0)

    def assign(
        self, table: StoredTable, new: tuple[Array, Array] | None, root: int
    ) -> Operation[None]:
        call = Call("assign", table.spec.name, root=root)
        yield from self._worker.meet(call)  # earlier pushes and pulls are done
        if new is not None:
            yield from self._worker.sit_out_pause()
            yield from self._set(table, *new)
        yield from self._worker.meet(call)

    def _set(self, table: StoredTable, keys: Array, rows: Array) -> Operation[None]:
        route = table.route(keys)
        last = np.zeros(len(route.keys), np.intp)  # of a repeated row, the last value counts
        np.maximum.at(last, route.places, np.arange(len(keys)))
        yield from self._rows.write(table, SET, route, rows.take(last, axis=0), self._floor())

    def _floor(self) -> int:
        """In sync mode another island may still be folding the step that this one has closed."""
        return self._worker.clock if self._in_rounds else 0
