"""What `psvar run` does with signals before, during and between its jobs."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from psvar._cli.display import name_some, say
from psvar._cli.hosts.placement import Host, Layout, host_of_rank, this_machine
from psvar._cli.launch.rank_states import Process, RankStates
from psvar._cli.probing.remote import ask, ask_each
from psvar._errors import PREEMPTED_STATUS

_STOPPING = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# MPICH's launcher only passes SIGTERM on, and its ranks would begin a grace time of their own.
_KILL_SECONDS = 3
_NOTICE_SECONDS = 0.2  # for word of a handler that a rank has only just set
_ANSWER_SECONDS = 10


def stop_without_a_job(number: int, _frame: object = None) -> None:
    say(f"psvar run: {signal.Signals(number).name} came while no job was running. Stopping.")
    sys.exit(PREEMPTED_STATUS if number == signal.SIGUSR1 else 128 + number)


@dataclass(frozen=True)
class Job:
    launcher: subprocess.Popen[bytes]
    layout: Layout
    states: RankStates

    def signal_ranks(self, number: int, ranks: Collection[int], *, one_is_enough: bool) -> None:
        """Each rank's process alone. A launcher would signal their children too, and kill them."""
        # In a thread, so that a silent host holds up neither Ctrl-C nor the end of the grace time.
        threading.Thread(target=self._send, args=(number, ranks, one_is_enough)).start()

    def kill_if_stopped(self, rank: int) -> None:
        """A rank that does not answer may be only busy. Its host's kernel knows."""

        def kill(process: Process) -> None:
            host = self._host_of(rank, process.host)
            question = {"send_signal": [signal.SIGKILL, [process], True]}
            if ask(host, question, _ANSWER_SECONDS, self._while_running).get("send_signal"):
                say(f"psvar run: rank {rank} on {process.host} was frozen, and has been killed.")

        if process := self.states.processes().get(rank):
            threading.Thread(target=kill, args=[process]).start()

    def _while_running(self, _seconds: float) -> None:
        if self.launcher.returncode is not None:
            sys.exit()  # which ends only this thread

    def _send(self, number: int, ranks: Collection[int], one_is_enough: bool) -> None:
        found: dict[Host, list[Process]] = defaultdict(list)
        for rank, process in self.states.processes().items():
            if rank in ranks:
                found[self._host_of(rank, process.host)].append(process)
        questions = {host: {"send_signal": [number, found[host], False]} for host in found}
        answers = ask_each(questions, _ANSWER_SECONDS)
        missed = [host.name for host in found if not answers[host].get("send_signal")]
        if found and (not missed or (one_is_enough and len(missed) < len(found))):
            return
        if number == signal.SIGUSR1:
            self.launcher.send_signal(number)
        elif missed:
            say(f"psvar run: cannot reach the ranks on {name_some(missed)} to give them SIGTERM.")

    def _host_of(self, rank: int, own_name: str) -> Host:
        if own_name == os.uname().nodename:
            return this_machine()
        names = {own_name.lower(), own_name.lower().partition(".")[0]}
        named = (host for host in self.layout if host.name.lower() in names)
        return next(named, host_of_rank(self.layout, rank))


class Relay:
    """Keeps signals for the launcher, so that none is lost while it is being started."""

    def __init__(self) -> None:
        self.stopped_by: signal.Signals | None = None
        self._kept: deque[int] = deque()
        self._endings: deque[tuple[float, signal.Signals]] = deque()  # after a grace time
        self._is_between_jobs = False
        for number in (*_STOPPING, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def pass_on(self, job: Job, grace: float) -> None:
        if self._endings and time.monotonic() > self._endings[0][0]:
            if (ending := self._endings.popleft()[1]) == signal.SIGTERM:
                say("psvar run: the grace time after SIGTERM is over. Ending the job.")
            job.launcher.send_signal(ending)
        for _ in range(len(self._kept)):
            number = self._kept.popleft()
            if number == signal.SIGTERM:
                self._terminate(job, grace)
            elif number != signal.SIGUSR1:
                job.launcher.send_signal(number)
            elif job.states.are_starting():  # it would miss the ranks that are yet to come
                self._kept.append(number)
            else:
                everyone = range(sum(job.layout.values()))
                job.signal_ranks(number, everyone, one_is_enough=bool(job.states.saving))
            if number == signal.SIGTSTP:  # Ctrl-Z
                signal.raise_signal(signal.SIGSTOP)

    def _terminate(self, job: Job, grace: float) -> None:
        """A launcher kills its ranks on SIGTERM, so those that would save get their time first."""
        if self._endings:
            return  # `timeout`, for one, sends it twice
        if not job.states.saving:
            time.sleep(_NOTICE_SECONDS)
        if saving := job.states.saving.copy():
            job.signal_ranks(signal.SIGUSR1, saving, one_is_enough=True)
        elif handling := job.states.handling_sigterm.copy():
            job.signal_ranks(signal.SIGTERM, handling, one_is_enough=False)
        else:
            job.launcher.send_signal(signal.SIGTERM)
            return
        say(f"psvar run: SIGTERM came. The job has {grace:g} s to save.")
        end = time.monotonic() + grace
        self._endings += [(end, signal.SIGTERM), (end + _KILL_SECONDS, signal.SIGKILL)]

    @contextlib.contextmanager
    def between_jobs(self) -> Iterator[None]:
        """Here a signal to stop ends the command at once."""
        self._is_between_jobs = True
        try:
            if self.stopped_by:
                stop_without_a_job(self.stopped_by)
            self._kept.clear()
            yield
        finally:
            self._is_between_jobs = False

    def close(self) -> None:
        """As Python exits it drops its handlers, and SIGUSR1 would replace the job's status."""
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    def _on_signal(self, number: int, _frame: object) -> None:
        if not self._is_between_jobs:
            self._kept.append(number)
        if number in _STOPPING:
            self.stopped_by = signal.Signals(number)
            if self._is_between_jobs:
                stop_without_a_job(number)
