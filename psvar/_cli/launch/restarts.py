"""Starts a job again after a failure or, with --elastic, on other hosts, and says why."""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable
from dataclasses import replace

from psvar._cli.display import name_some, say
from psvar._cli.errors import CommandError
from psvar._cli.hosts.hostfile import FollowedHostfile
from psvar._cli.hosts.placement import Host, Layout, host_of_rank, limited
from psvar._cli.launch.command_line import Launch
from psvar._cli.launch.host_pool import HostPool
from psvar._cli.launch.preflight import other_way_in
from psvar._cli.launch.rank_states import RankStates
from psvar._cli.launch.signals import Job, Relay
from psvar._errors import PREEMPTED_STATUS
from psvar._transport import notices

_LOOK_SECONDS = 0.25
_USUAL_START = 10  # seconds, after which a host may have been lost before the job could notice
# A rank that crashes by itself looks like one that is killed, and would do so for ever.
_MOST_FRUITLESS_STARTS = 5


def run_once(launch: Launch) -> int:
    with contextlib.closing(Relay()) as relay:
        return _as_status(launch.supervise(relay, RankStates(launch.ranks)))


class Restarts:
    def __init__(
        self,
        most: int,
        pool: HostPool,
        place: Callable[[list[Host]], Layout],
        hostfile: FollowedHostfile | None,
    ) -> None:
        """`place` raises CommandError for too few hosts. With `hostfile`, the job is elastic."""
        self._most, self._pool, self._place, self._hostfile = most, pool, place, hostfile
        self._used = self._fruitless = 0
        self._resumed_at: set[str] = set()
        self._saves: set[str] = set()
        self._limits: set[tuple[int, int]] = set()  # which the script's batches have set
        self._began = self._looked_at = 0.0
        self._change = ""  # for which the running job is to save and end
        self._has_asked = False

    def run(self, launch: Launch) -> int:
        """Returns the last job's status."""
        with contextlib.closing(Relay()) as relay, contextlib.closing(self._pool):
            for count in itertools.count():
                settings = {**launch.settings, "PSVAR_RESTART_COUNT": str(count)}
                if self._hostfile:
                    settings |= {notices.ELASTIC: "1", notices.EARLIER_SAVES: ",".join(self._saves)}
                states = RankStates(launch.ranks)
                self._began, self._change, self._has_asked = time.monotonic(), "", False
                code = replace(launch, settings=settings).supervise(relay, states, self._watch)
                if not (restart := self._next_restart(code, launch.layout, states, relay)):
                    break
                try:
                    with relay.between_jobs():
                        launch = replace(launch, layout=self._next_layout(launch.layout, states))
                except CommandError as error:
                    say(f"psvar run: cannot restart: {error}")
                    break
                say(f"psvar run: {restart}, with {_ranks_and_hosts(launch)}.")
        return _as_status(code)

    # While a job runs

    def _watch(self, job: Job) -> str | None:
        """Returns why the job must be ended, if it must."""
        now, pool, states = time.monotonic(), self._pool, job.states
        if now < self._looked_at + _LOOK_SECONDS:
            return None
        self._looked_at, self._limits = now, self._limits | states.limits.copy()
        if ranks := states.cut_off():  # for which a launcher would wait until TCP gives up
            return f"{name_some(host_of_rank(job.layout, r).name for r in ranks)} is cut off."
        if other_way_in():
            return None
        is_late = states.are_connecting() and now > self._began + _USUAL_START
        self._follow_hosts(job.layout if is_late else {})
        if is_late and (silent := [host.name for host in job.layout if pool.is_silent(host)]):
            return f"{name_some(silent)} has stopped answering as the job starts."
        if self._hostfile and not self._has_asked and pool.is_settled:
            self._ask_for_change(job)
        return None

    def _follow_hosts(self, doubted: Layout) -> None:
        self._pool.poll(self._hostfile.hosts() if self._hostfile else self._pool.listed, doubted)

    def _ask_for_change(self, job: Job) -> None:
        old, new = _counts(job.layout), _counts(self._ready_layout())
        change = "a worker is lost" if job.states.lost else "the hosts have changed" * (old != new)
        self._has_asked = bool(change and job.states.resumed_at and job.states.saving)
        if self._has_asked:
            say(f"psvar run: {change}. The job saves if it can, and starts again.")
            job.signal_ranks(signal.SIGUSR1, job.states.saving.copy(), one_is_enough=True)
        elif change and not self._change:
            say(f"psvar run: {change}. The job can follow only in a psvar.resumable loop.")
        self._change = change

    # Between two jobs

    def _next_restart(
        self, code: int, last: Layout, states: RankStates, relay: Relay
    ) -> str | None:
        """What to call it, or None if there is none."""
        self._limits |= states.limits
        self._saves |= states.saves
        if code in (0, PREEMPTED_STATUS):
            is_change = code and self._has_asked and not relay.stopped_by
            return "starting again" if is_change else None
        what = f"after {time.monotonic() - self._began:.0f} s {_what_happened(code)}."
        if (rank := states.culprit) is not None and not states.cut_off(at_once=True):
            what += f" Rank {rank} on {host_of_rank(last, rank).name} was the first to end."
        say(f"psvar run: {what}")
        if relay.stopped_by:
            say(f"psvar run: no restart after {relay.stopped_by.name}.")
            return None
        is_further = bool(states.resumed_at - self._resumed_at)
        self._fruitless = 1 if is_further else self._fruitless + 1
        self._resumed_at |= states.resumed_at
        if self._hostfile and states.was_loss():
            if self._fruitless < _MOST_FRUITLESS_STARTS:
                return "starting again"
            say(f"psvar run: {self._fruitless} jobs have died that began at the same checkpoint.")
        if self._used == self._most:
            say(f"psvar run: no restart is left of --max-restarts {self._most}.")
            return None
        self._used += 1
        return f"restart {self._used} of {self._most}"

    def _next_layout(self, last: Layout, states: RankStates) -> Layout:
        pool = self._pool
        if other_way_in():
            return self._layout_on(pool.choose(pool.listed))
        for host in {host_of_rank(last, rank) for rank in states.cut_off(at_once=True)}:
            say(f"psvar run: leaving out {host.name} until it answers again.")
            pool.blame(host)
            pool.leave_out(host)
        if not self._hostfile:
            # A silent host is waited for only if the job cannot do without it.
            if (asked := [host for host in pool.listed if not pool.is_silent(host)]) != pool.listed:
                with contextlib.suppress(CommandError):
                    return self._layout_on(pool.choose(asked))
            return self._layout_on(pool.choose(pool.listed))
        try:
            asked = pool.ready
            sound = pool.choose(asked)
            # With a host that is gone, the first rank that was seen to die may be any other.
            if states.culprit is not None and sound == asked and not states.cut_off(at_once=True):
                pool.blame(host_of_rank(last, states.culprit))
            return self._layout_on(pool.ready)
        except CommandError as error:
            say(f"psvar run: waiting for more hosts: {error}")
        pool.end_pauses()
        while not ((layout := self._ready_layout()) and pool.is_settled):
            time.sleep(_LOOK_SECONDS)
            self._follow_hosts({})
        return layout

    def _ready_layout(self) -> Layout:
        with contextlib.suppress(CommandError):
            return self._layout_on(self._pool.ready)
        return {}

    def _layout_on(self, hosts: list[Host]) -> Layout:
        layout = self._place(hosts)
        return limited(layout, *min(self._limits)) if self._limits else layout


def _counts(layout: Layout) -> dict[tuple[str, str | None], int]:
    """All that makes a layout another one. The order of the hosts does not."""
    return {(host.name, host.user): ranks for host, ranks in layout.items()}


def _as_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def _what_happened(code: int) -> str:
    if code < 0:
        return f"the launcher was ended by signal {-code} ({signal.strsignal(-code)})"
    if code - 128 in signal.valid_signals():
        return f"the job failed with status {code} ({signal.strsignal(code - 128)})"
    return f"the job failed with status {code}"


def _ranks_and_hosts(launch: Launch) -> str:
    hosts = name_some(host.name for host in launch.layout)
    return f"{launch.ranks} rank{'s' if launch.ranks > 1 else ''} on {hosts}"
