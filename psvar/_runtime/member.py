"""A process's membership of one job, from joining to leaving."""

import contextlib
import json
import os
import sys
import time
from typing import Any

from psvar._checkpoint.keeper import Keeper
from psvar._errors import PREEMPTED_STATUS, Error, Preempted
from psvar._node.context import Context, Operation
from psvar._node.node import Node
from psvar._node.options import Options, switch
from psvar._node.rounds import Rounds
from psvar._runtime import exits
from psvar._runtime.driver import Driver
from psvar._runtime.headroom import Headroom
from psvar._runtime.process import Process
from psvar._runtime.startup import Connection
from psvar._trace.tracer import Tracer
from psvar._transport import library
from psvar._worker.loose_worker import LooseWorker
from psvar._worker.sync_worker import SyncWorker
from psvar._worker.table_worker import TableWorker
from psvar._worker.worker import Worker


def make_worker(node: Node) -> Worker:
    return SyncWorker(node, node.clocks) if isinstance(node.clocks, Rounds) else LooseWorker(node)


class Member:
    def __init__(self, connection: Connection, options: Options) -> None:
        self.options = options
        self.rank = connection.rank
        self.layout = connection.layout
        self.servers_exit = connection.servers_exit
        self.is_worker = self.rank in self.layout.worker_id
        self.headroom = Headroom(self.layout, self.rank, connection.free_memory)
        self._worker_comm = connection.worker_comm
        self._comm_is_users = False
        self._began = time.monotonic()
        self._is_over = False

        process = Process()
        exits.follow(lambda: process.thread)
        context = Context(self.rank, self.layout, options, connection.transport, connection.memory)
        self.catalog = context.catalog
        self._node = Node(context, connection.transport, process)
        self._node.pauses.chores = self.keeper = Keeper(self._node)
        if self.is_worker:
            self.worker = make_worker(self._node)
            self.tables = TableWorker(self._node, self.worker)
        self._driver = Driver(self._node, process)
        self.run = self._driver.run
        self.interrupt = self._driver.interrupt
        self.runs = self._node.monitor.calls  # counts the calls of `run` that have returned
        self._tracer = Tracer(self, connection.gathering) if connection.gathering else None
        if self._tracer:
            self.run = self._tracer.run

    @property
    def is_healthy(self) -> bool:
        return self._node.monitor.failure is None and not self._driver.broken

    @property
    def is_lost(self) -> bool:
        """Whether only an abort can end the job: a rank is stuck, or this one is half way."""
        return self._driver.broken and self.layout.size > 1

    @property
    def has_failed(self) -> bool:
        return self._node.monitor.failure is not None and not self._node.monitor.is_preempted

    def raise_if_preempted(self) -> None:
        """After leaving: the rest of the program must not take the job for complete."""
        if self._node.monitor.is_preempted:
            raise Preempted(PREEMPTED_STATUS)

    def worker_comm(self) -> Any:
        if self._worker_comm is None:  # a job of one, which has not needed MPI so far
            self._worker_comm = library.start().COMM_SELF.Dup()
        self._comm_is_users = True
        return self._worker_comm

    def stats(self) -> dict[str, Any]:
        transport = self._node.transport
        return {
            "worker": self.worker.id,
            "mode": self.options.mode,
            "workers": len(self.layout.workers),
            "hosts": len(self.layout.hosts),
            "shared_memory": len(self.layout.island[self.rank]) > 1,
            "steps": self.worker.steps,
            "clock": self.keeper.first_step + self.worker.clock,
            "seconds": time.monotonic() - self._began,
            "wait_seconds": self._driver.wait_seconds,
            "bytes_sent": self.worker.bytes_pushed,
            "bytes_received": self.worker.bytes_pulled,
            "network_bytes_sent": transport.network_bytes_sent,
            "network_bytes_received": transport.network_bytes_received,
            "messages_sent": transport.messages_sent,
            "shard_bytes": list(self._node.context.directory.load.values()),
        }

    def leave(self, wait: bool = True) -> None:
        """Serves this rank's shards until all workers have left: here, or in the background."""
        if self.is_worker and switch(os.environ, "PSVAR_PRINT_STATS"):
            sys.stdout.write(f"[psvar stats] {json.dumps(self.stats())}\n")
            sys.stdout.flush()
        self._driver.leaving = True
        if self.is_worker and not self._driver.broken:
            self.run(self.worker.leave() if wait else self.worker.depart())
        if wait:
            self.finish()
        elif self._tracer:
            self._tracer.finish_in_background(lambda: self._node.meetings.finished)

    def abandon(self, error: BaseException, is_in_call: bool) -> None:
        """Leaves because of an exception. It must reach the user now, so nothing waits here."""
        self._driver.leaving = True
        if is_in_call:  # another thread has the node
            self._driver.give_up()
        if not self._driver.broken:
            with contextlib.suppress(Error):
                self.run(self._fail_and_depart(error))
            if self._tracer:
                self._tracer.finish_in_background(lambda: self._node.meetings.finished)

    def finish(self) -> None:
        """After leaving: waits for the job's end, and frees what it has used."""
        if self._is_over:
            return
        self._is_over = True
        if self._driver.broken:
            return
        self._driver.run(self._node.meetings.await_end())
        self._driver.close()
        if self._tracer:
            self._tracer.finish()
        if self._worker_comm is not None and not self._comm_is_users:
            self._worker_comm.Free()
        self._node.release_memory()
        if self.is_worker:
            self.worker.release()

    def _fail_and_depart(self, error: BaseException) -> Operation[None]:
        self._driver.blame(error)
        self._node.meetings.depart()
        yield None
