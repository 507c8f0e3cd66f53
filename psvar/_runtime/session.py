"""A process's part in one job, from joining to leaving."""

import contextlib
import json
import os
import sys
import threading
import time
from typing import Any

from psvar._data.store import Store
from psvar._engine.async_worker import AsyncWorker
from psvar._engine.average_worker import AverageWorker
from psvar._engine.device_worker import DeviceWorker
from psvar._engine.interfaces import Checkpoints
from psvar._engine.loop_worker import LoopWorker
from psvar._engine.observer import Observer
from psvar._engine.rank import Rank
from psvar._engine.sync_worker import SyncWorker
from psvar._engine.table_census import TableCensus
from psvar._engine.table_worker import TableWorker
from psvar._engine.task_worker import TaskWorker
from psvar._engine.version_worker import VersionWorker
from psvar._engine.worker import Worker
from psvar._errors import PREEMPTED_STATUS, Error, Preempted, echo_if
from psvar._protocol.calls import Operation, Result
from psvar._protocol.machine import PREEMPTION
from psvar._runtime import exits
from psvar._runtime.driver import Driver
from psvar._runtime.interfaces import Label
from psvar._runtime.memory_budget import MemoryBudget
from psvar._runtime.options import switch
from psvar._runtime.process import Process, pause
from psvar._runtime.startup import Connection
from psvar._transport import library

_SHUTDOWN = Label("shutdown")
_SECONDS_TO_FAIL = 2.0  # from an exception's last handler to the end of the process


def make_worker(rank: Rank) -> Worker:
    if rank.membership.is_observer(rank.number):
        return Observer(rank)
    return SyncWorker(rank) if rank.options.mode == "sync" else AsyncWorker(rank)


class Session:
    def __init__(self, connection: Connection, store: Store, checkpoints: Checkpoints) -> None:
        self.options = store.options
        self.membership = connection.membership
        self.servers_exit = connection.servers_exit
        self.runs_script = connection.rank not in self.membership.dedicated
        self.is_observer = self.membership.is_observer(connection.rank)
        self.who = self.membership.describe(connection.rank)
        self.budget = MemoryBudget(self.membership, connection.rank, connection.free_memory)
        self._comms = {False: connection.worker_comm, True: connection.script_comm}
        self._users_comms: set[bool] = set()
        self._monitor = connection.monitor
        self._monitor_thread: threading.Thread | None = None
        self._began = time.monotonic()
        self._is_over = False
        self._is_ending = threading.Event()
        self._leaver: threading.Thread | None = None

        self._process = process = Process(connection.transport, connection.dead_links)
        exits.OfJob.calling_thread = lambda: process.thread
        self.rank = Rank(store, connection.transport, process, checkpoints, connection.host_memory)
        if self.runs_script:
            self.worker = make_worker(self.rank)
            self.averages = AverageWorker(self.rank, self.worker)
            self.device = DeviceWorker(self.rank, self.averages)
            self.versions = VersionWorker(self.rank)
            self.tasks = TaskWorker(self.rank, self.worker)
            self.loops = LoopWorker(self.rank)
            self.tables = TableWorker(self.rank, self.worker)
        self.census = TableCensus(self.rank)
        self._driver = Driver(self.rank, process)
        exits.OfJob.may_be_lost = self._driver.may_be_lost if self.membership.min_workers else bool
        self.interrupt = self._driver.interrupt
        self.set_timeout = self._driver.set_timeout
        self.plan, self.replay = self._driver.plan, self._driver.replay
        self.wait_aside = self._driver.wait_aside
        if self._monitor:
            self._monitor.follow(self.stats if self.runs_script else None, process.seconds_waited)
            self._driver.monitor = self._monitor if self.runs_script else None

    def run(self, operation: Operation[Result], label: Label) -> Result:
        return self._driver.run(self._driver.observed(self.rank.call(operation), label))

    @property
    def is_healthy(self) -> bool:
        return self.rank.protocol.failure is None and not self._driver.broken

    @property
    def has_raised_failure(self) -> bool:
        return self._driver.has_raised_failure or self._driver.broken

    @property
    def is_lost(self) -> bool:
        """Whether only an abort can end the job: a rank is stuck, or this one is half way."""
        return self._driver.broken and self.membership.size > 1

    def raise_if_incomplete(self) -> None:
        """After leaving: the rest of the program must not take the job for complete."""
        failure = self.rank.protocol.failure
        if failure is PREEMPTION:
            raise Preempted(PREEMPTED_STATUS)
        if (
            failure
            and failure.spoils_values
            and self.runs_script
            and not self._driver.has_raised_failure
        ):
            raise echo_if(failure.speaker != self.rank.number, Error(failure.text))
        if failure and self._speaks_for_the_lost(failure.speaker):
            raise Error(failure.text)

    def _speaks_for_the_lost(self, speaker: int) -> bool:
        """A lost worker gives the job no status, so the coordinator must."""
        own, membership = self.rank.number, self.membership
        is_unspoken = speaker == own or speaker in self.rank.protocol.view.lost
        return bool(membership.min_workers) and own == membership.coordinator and is_unspoken

    def worker_comm(self, observers: bool) -> Any:
        kind = observers and bool(self.membership.observers)
        if self._comms[kind] is None:  # a job of one, which has not needed MPI so far
            self._comms[kind] = library.start().COMM_SELF.Dup()
        self._users_comms.add(kind)
        return self._comms[kind]

    def stats(self) -> dict[str, Any]:
        rank, (messages, sent, received) = self.rank, self.rank.transport.counters()
        return {
            "worker": self.worker.id,
            "mode": self.options.mode,
            "workers": len(self.membership.workers),
            "observers": len(self.membership.observers),
            "hosts": len(self.membership.hosts),
            "shared_memory": len(rank.store.group) > 1,
            "compiled": rank.store.core is not None,
            "gpu": rank.executor.rings.describe(),
            "steps": rank.worker.steps,
            "clock": rank.checkpoints.first_step + rank.worker.clock,
            "seconds": time.monotonic() - self._began,
            "wait_seconds": self._driver.seconds_waited(),
            "bytes_sent": rank.worker.bytes_pushed,
            "bytes_received": rank.worker.bytes_pulled,
            "network_bytes_sent": sent - rank.executor.row_server.census_bytes,
            "network_bytes_received": received,
            "messages_sent": messages - rank.executor.row_server.census_messages,
            **self.census.stats(),
        }

    @property
    def can_refresh_stats(self) -> bool:
        """A thread that only watches gets the last answers. Its call would block the worker's."""
        is_caller = self._process.thread == threading.get_ident()
        return is_caller and self.is_healthy and bool(self.census.out_of_reach())

    def refresh_stats(self) -> None:
        """Asks the servers of other groups about their open tables."""
        self.run(self.census.refresh(), Label("stats", ""))

    def leave(self, wait: bool = True) -> None:
        """Serves this rank's shards until all workers have left: here, or in the background."""
        if self.runs_script and switch(os.environ, "PSVAR_PRINT_STATS"):
            with contextlib.suppress(Error, Preempted):  # of which leaving tells
                if self.can_refresh_stats:
                    self.refresh_stats()
            sys.stdout.write(f"[psvar stats] {json.dumps(self.stats())}\n")
            sys.stdout.flush()
        self.rank.worker.is_leaving = True
        if self.runs_script and not self._driver.broken:
            self.run(self.worker.depart(), _SHUTDOWN)
        if wait:
            self.finish()
        else:
            self._finish_monitor_in_background()

    def leave_once_handled(self) -> None:
        """In an `except` or a `finally`. If the exception ends the script, the worker is lost."""
        caller = threading.get_ident()

        def leave() -> None:
            calm_at = time.monotonic()
            while not self._is_ending.wait(0.05) and time.monotonic() < calm_at + _SECONDS_TO_FAIL:
                if sys._current_exceptions().get(caller) not in (None, (None, None, None)):
                    calm_at = time.monotonic()
            self.leave(wait=False)

        self._leaver = threading.Thread(target=leave, name="psvar-leave", daemon=True)
        self._leaver.start()

    def abandon(self, error: BaseException, is_in_call: bool) -> None:
        """Leaves because of an exception. It must reach the user now, so nothing waits here."""
        self.rank.worker.is_leaving = True
        if is_in_call:  # another thread has the rank
            self._driver.give_up()
        elif self._driver.may_be_lost():
            self._driver.interrupt(error)
        if not self._driver.broken:
            with contextlib.suppress(Error):
                self._driver.run(self._driver.fail_and_depart(error))
            self._finish_monitor_in_background()

    def finish(self) -> None:
        """After leaving: waits for the job's end, and frees what it has used."""
        if self._is_over:
            return
        self._is_over = True
        self._is_ending.set()
        if self._leaver:
            self._leaver.join()
        if not self.rank.worker.is_inactive and self.runs_script and self.is_healthy:
            self._driver.give_up()  # its leaving was interrupted
        if self._driver.broken:
            return
        self.run(self.rank.await_end(), _SHUTDOWN)
        self._driver.close()
        if self._monitor_thread:
            self._monitor_thread.join()
        else:
            self._finish_monitor()
        for kind, comm in self._comms.items():
            if comm is not None and kind not in self._users_comms:
                comm.Free()
        self.rank.release_memory()

    def _finish_monitor(self) -> None:
        if self._monitor:
            has_failed = self.rank.protocol.failure not in (None, PREEMPTION)
            self._monitor.finish(has_failed)

    def _finish_monitor_in_background(self) -> None:
        """For a worker that has left without waiting. The others must not wait for its script."""

        def finish_at_the_end() -> None:
            began = time.monotonic()
            while not self.rank.is_finished:
                pause(time.monotonic() - began)
            self._finish_monitor()

        if self._monitor and not self._driver.broken:
            thread = threading.Thread(target=finish_at_the_end, name="psvar-trace", daemon=True)
            self._monitor_thread, self._driver.monitor = thread, None
            thread.start()
