"""Brings all ranks' timelines to one rank, which writes the trace and prints the summary."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from psvar._checkpoint.replacing import replacing
from psvar._errors import UsageError
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._runtime import exits
from psvar._runtime.process import warn
from psvar._trace import clocks, destination, events, summary
from psvar._trace.clocks import Axis, Reading
from psvar._trace.salvage import Salvage
from psvar._trace.summary import Totals
from psvar._trace.timeline import Slice
from psvar._trace.wire import Wire
from psvar._version import __version__


class Gathering:
    def __init__(self, rank: int, membership: Membership, options: Options, greeting: Any) -> None:
        """Every rank makes one as the job starts. A job of one has no `greeting`."""
        self._rank, self._membership, self._options = rank, membership, options
        self._start = time.monotonic_ns()  # no rank gets past the next exchange before this
        self._collector = _choose_collector(membership, options, greeting)
        self._others = [other for other in range(membership.size) if other != self._collector]
        comm = greeting.communicator_of(list(range(membership.size))) if greeting else None
        self._wire = Wire(comm, membership, options)
        self._path = options.trace and os.path.realpath(options.trace)  # the script may chdir
        self._first_readings = self._read_clocks()

    def follow(self, own: Callable[[], tuple[Totals | None, list[Slice]]]) -> None:
        """`own` gives what this rank has seen so far."""
        self._own = own
        self._salvage = Salvage(self._wire.comm, self._rank, self._collector, own, self._report)
        exits.OfJob.before_abort = self._salvage.run

    def finish(self, has_failed: bool) -> None:
        """Every rank calls this once the job is over."""
        # A failed job may be aborted at any moment. Ranks can differ on that, so one decides.
        if self._membership.min_workers:  # so any rank may be missing
            has_failed = True
        elif self._rank == self._collector:
            has_failed |= self._salvage.has_begun
            for rank in self._others:
                self._wire.send(rank, has_failed)
        else:
            has_failed = self._wire.receive(self._collector)
        if has_failed:
            self._salvage.run()  # which may leave messages behind, so the wire stays open
        else:
            self._salvage.close()
            (self._collect if self._rank == self._collector else self._contribute)(*self._own())
            self._wire.close()
        exits.OfJob.before_abort = None

    def _contribute(self, totals: Totals | None, slices: list[Slice]) -> None:
        wire, collector = self._wire, self._collector
        wire.send(collector, totals)
        if self._path:
            self._read_clocks()
            axis = wire.receive(collector)
            wire.send(collector, events.of_rank(self._membership, self._rank, slices, axis))

    def _collect(self, totals: Totals | None, slices: list[Slice]) -> None:
        everyone = {self._rank: totals} | {rank: self._wire.receive(rank) for rank in self._others}
        if self._path:
            self._write_trace(slices)
        self._summarize(everyone)

    def _report(self, heard: Mapping[int, tuple[Totals | None, list[Slice]]]) -> None:
        """Of a job that has not ended well. The summary is first, as time may run out."""
        membership, readings = self._membership, self._first_readings
        self._summarize({rank: totals for rank, (totals, _) in heard.items()})
        if self._path:
            axes = {host: Axis.through(each, each, self._start) for host, each in readings.items()}
            ranks = (
                events.of_rank(membership, r, heard[r][1], axes[membership.host_of[r]])
                for r in sorted(heard)
            )
            self._write(ranks, readings.values())

    def _summarize(self, everyone: Mapping[int, Totals | None]) -> None:
        workers = {rank: each for rank in self._membership.workers if (each := everyone.get(rank))}
        if self._options.summary and workers:
            self._say(summary.as_text(self._membership, self._options.mode, workers))

    def _write_trace(self, slices: list[Slice]) -> None:
        membership, first, last = self._membership, self._first_readings, self._read_clocks()
        axes = [Axis.through(first[host], last[host], self._start) for host in membership.host_of]
        for rank in self._others:
            self._wire.send(rank, axes[rank])

        def one_at_a_time() -> Iterator[bytes]:
            for rank in range(membership.size):
                if rank == self._rank:
                    yield events.of_rank(membership, rank, slices, axes[rank])
                else:
                    yield self._wire.receive(rank)

        self._write(one_at_a_time(), [*first.values(), *last.values()])

    def _write(self, ranks: Iterator[bytes], readings: Iterable[Reading]) -> None:
        path, error = self._path, max(reading.error for reading in readings)
        about = {"psvar": __version__, "mode": self._options.mode, "clock_error_us": error // 1000}
        try:
            with replacing(Path(path)) as file:
                file.writelines(events.document(ranks, about))
        except OSError as trouble:
            warn(f"cannot write the trace {path} on {socket.gethostname()}: {trouble.strerror}.")
            for _ in ranks:  # they are waiting to be heard
                pass
        else:
            self._say(f"psvar: wrote the trace to {path} on {socket.gethostname()}.\n")

    def _read_clocks(self) -> dict[str, Reading]:
        """One rank of each other host shows the collector its clock."""
        readings = dict.fromkeys(self._membership.host_of, clocks.SAME_CLOCK)
        for leader, *fellows in self._membership.hosts if self._path else ():
            if self._collector in (leader, *fellows):
                continue
            if self._rank == self._collector:
                readings[self._membership.host_of[leader]] = clocks.read_clock_of(
                    self._wire, leader
                )
            elif self._rank == leader:
                clocks.show_clock_to(self._wire, self._collector)
        return readings

    def _say(self, text: str) -> None:
        if not (self._salvage.has_begun and destination.leave_for_command(text)):
            sys.stderr.write(text)  # one write, which the launcher does not mix with another's
            sys.stderr.flush()


def _choose_collector(membership: Membership, options: Options, greeting: Any) -> int:
    problem = options.trace and destination.problem_with(options.trace)
    own = socket.gethostname(), os.environ.get(destination.HOST_VARIABLE), problem
    hosts, preferred, problems = zip(*(greeting.exchange(own) if greeting else [own]), strict=True)
    collector = hosts.index(preferred[0]) if preferred[0] in hosts else 0
    if membership.min_workers:  # it must be a rank that cannot be lost
        near = (rank for rank in sorted(membership.dedicated) if hosts[rank] == hosts[collector])
        collector = next(near, membership.coordinator)
    if problem := problems[collector]:
        raise UsageError(
            f"cannot write PSVAR_TRACE={options.trace} on {hosts[collector]}: {problem}."
        )
    return collector
