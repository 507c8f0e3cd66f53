"""One launch of a job: its hostfile, its environment and its command line."""

import contextlib
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from psvar._cli.hosts import environment, schedulers, slurm
from psvar._cli.hosts.placement import Layout, local_cores
from psvar._cli.launch.launcher import Launcher, OpenMpi
from psvar._cli.launch.rank_states import RankStates
from psvar._cli.launch.signals import Relay
from psvar._cli.launch.supervisor import Watch, run_supervised
from psvar._cli.time_limit import Ending, run_limited
from psvar._runtime import script as runner
from psvar._runtime import supervised
from psvar._trace import destination
from psvar._transport import notices

# Launchers look for these beyond the program's name: ":" starts a second program.
_LAUNCHER_SYNTAX = re.compile(r":|--?\w*mca")
_JAX_MEMORY = (
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
_SLURM_RSH = [sys.executable, "-m", "psvar._cli.launch.slurm_rsh"]


@dataclass(frozen=True)
class Launch:
    launcher: Launcher
    layout: Layout
    script: Sequence[str]  # what would follow `python`: a path or -m, and the arguments
    settings: Mapping[str, str] = field(default_factory=dict)  # environment variables
    interface: str | None = None
    sent: Sequence[str] = ()  # the variables that -x names
    as_torchrun: bool = False
    cores: dict[str, int] = field(default_factory=dict)  # of the hosts that have been asked

    @property
    def ranks(self) -> int:
        return sum(self.layout.values())

    @property
    def _is_fault_tolerant(self) -> bool:
        return self._environment().get("PSVAR_MIN_WORKERS", "0").strip() not in ("", "0")

    def as_shell_text(self) -> str:
        """Commands that do the same when pasted into a shell."""
        hosts = self._hostfile_text()
        variables = [f"{name}={shlex.quote(value)}" for name, value in self._variables().items()]
        env = self._environment()
        # This process will be gone, and so can hand no secret to the ranks on its host.
        held_back = env.pop(supervised.SECRETS, "").split("=")[2:]
        unset = ["env", *(word for name in held_back for word in ("-u", name))] if held_back else []
        command = " ".join([*variables, shlex.join(unset + self._command("psvar.hosts", env))])
        return f"cat > psvar.hosts <<'END'\n{hosts}END\n{command}" if hosts else command

    def supervise(self, relay: Relay, states: RankStates, watch: Watch | None = None) -> int:
        with self._late_report() as report:
            launch = replace(self, settings={**self.settings, **report, notices.WANTED: "1"})
            with launch._written_command() as command:
                return run_supervised(
                    command,
                    launch._environment(),
                    self.layout,
                    relay,
                    states,
                    watch,
                    is_fault_tolerant=self._is_fault_tolerant,
                    must_join=not {"-h", "--help"}.intersection(self.script),
                )

    def run(
        self,
        limit: float,
        on_tick: Callable[[float], None],
        on_lines: Callable[[str], None] | None = None,
    ) -> Ending:
        with self._written_command() as command:
            env = self._environment()
            return run_limited(command, limit, env=env, on_tick=on_tick, on_lines=on_lines)

    @contextlib.contextmanager
    def _late_report(self) -> Iterator[dict[str, str]]:
        """The setting that names a file for a traced job's report, which is then printed."""
        if destination.HOST_VARIABLE not in self.settings:
            yield {}
            return
        with tempfile.NamedTemporaryFile("r", prefix="psvar-report-") as file:
            yield {destination.REPORT_VARIABLE: file.name}
            sys.stderr.write(file.read())

    @contextlib.contextmanager
    def _written_command(self) -> Iterator[list[str]]:
        """The command line, while its hostfile exists."""
        env = self._environment()
        if not self._hostfile_text():
            yield self._command("", env)
            return
        # After a kill nobody is left to remove the file, so it has no name if possible.
        is_nameless = os.path.isdir("/proc/self/fd")
        create = tempfile.TemporaryFile if is_nameless else tempfile.NamedTemporaryFile
        with create("w", prefix="psvar-hosts-") as hostfile:
            hostfile.write(self._hostfile_text())
            hostfile.flush()
            nameless_path = f"/proc/{os.getpid()}/fd/{hostfile.fileno()}"
            yield self._command(nameless_path if is_nameless else hostfile.name, env)

    def _hostfile_text(self) -> str:
        """Empty where the launcher would choose this machine anyway."""
        if [host.name for host in self.layout] == ["localhost"] and not schedulers.in_allocation():
            return ""
        return "".join(self.launcher.hostfile_line(*item) + "\n" for item in self.layout.items())

    def _variables(self) -> dict[str, str]:
        cores = min(
            (host.cores or self.cores.get(host.name) or local_cores()) // ranks
            for host, ranks in self.layout.items()
        )
        # OpenBLAS, MKL and BLIS all follow this one, unless their own variable is set.
        defaults = {"OMP_NUM_THREADS": str(max(1, cores)), **self.launcher.variables}
        if cores == 0 and isinstance(self.launcher, OpenMpi):
            # Open MPI would turn this on itself, but the slots that it is given hide the crowding.
            defaults["OMPI_MCA_mpi_yield_when_idle"] = "1"
        if isinstance(self.launcher, OpenMpi) and self._needs_full_names():
            defaults |= self.launcher.full_host_names()
        if max(self.layout.values()) > 1 and not any(map(os.environ.get, _JAX_MEMORY)):
            # Each JAX process would claim 75% of every card that it sees.
            defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if "SLURM_STEP_ID" in os.environ:
            # In the shell of `srun --pty`, the launcher's own srun would wait for its CPUs.
            defaults["SLURM_OVERLAP"] = "1"
        unset = {name: value for name, value in defaults.items() if not os.environ.get(name)}
        way_in = self.launcher.remote_shell(_SLURM_RSH) if slurm.is_heterogeneous() else {}
        # srun must not see the first, and MPICH's launcher drops the second.
        hidden = [*slurm.task_sizes(), *{"DISPLAY"}.intersection(self.sent)]
        renamed = {supervised.RENAMED + name: os.environ[name] for name in hidden}
        return {**unset, **way_in, **renamed, **self.settings}

    def _needs_full_names(self) -> bool:
        """Open MPI cuts a name at its first dot. That lets it match a scheduler's short one."""
        names = [host.name for host in self.layout if not re.fullmatch(r"[0-9.]+", host.name)]
        short_names = {name.partition(".")[0] for name in names}
        if schedulers.in_allocation():
            return len(short_names) < len(names)
        return short_names != set(names)

    def _environment(self) -> dict[str, str]:
        env = {**os.environ, **self._variables()}
        env.pop("_PSVAR_RANK_PID", None)  # with it, a rank takes itself for a rank's child
        if self._hostfile_text() and (held_back := environment.secrets(env, self._sent)):
            env = environment.without_secrets(env, self._sent)
            env[supervised.SECRETS] = "=".join([os.uname().nodename, str(os.getpid()), *held_back])
        if self.interface:
            # Open MPI refuses a list to exclude beside a list to include.
            return {name: value for name, value in env.items() if "_if_exclude" not in name}
        return env

    @property
    def _sent(self) -> set[str]:
        return {*self.sent, *self.settings}

    def _command(self, hostfile: str, env: Mapping[str, str]) -> list[str]:
        passed_on = environment.passed_on(env, self._sent, is_allocated=schedulers.in_allocation())
        options = self.launcher.options(hostfile if self._hostfile_text() else None, passed_on)
        counts = set(self.layout.values())
        if isinstance(self.launcher, OpenMpi) and schedulers.in_allocation() and len(counts) == 1:
            # It would fill the scheduler's slots first, whatever the hostfile says.
            options += ["--map-by", f"ppr:{counts.pop()}:node"]
        if self._is_fault_tolerant:
            options += self.launcher.fault_tolerance_options()
        if self.interface:
            options += self.launcher.interface_options(self.interface)
        program = [
            sys.executable,
            runner.__file__,
            *[runner.TORCH] * self.as_torchrun,
            *self.script,
        ]
        if any(map(_LAUNCHER_SYNTAX.fullmatch, self.script)):
            program = ["/bin/sh", "-c", f"exec {shlex.join(program)}"]
        command = [self.launcher.path, *options, "-n", str(self.ranks), *program]
        if "-genvlist" in options:
            # MPICH's launcher never finds the last variable of its environment, so add a spare one.
            command = ["env", "-u", "_PSVAR_LAST", "_PSVAR_LAST=", *command]
        return slurm.on_whole_hosts(command)
