"""A quick look at each host before a launch, since launchers can wait for a bad one in silence."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence

from psvar._cli.display import name_some, say
from psvar._cli.errors import CommandError
from psvar._cli.hosts import environment
from psvar._cli.hosts.placement import Host
from psvar._cli.launch.command_line import Launch
from psvar._cli.launch.launcher import OpenMpi
from psvar._cli.launch.sources import program_files
from psvar._cli.probing import network, probe
from psvar._cli.probing.remote import Answers, Questions, ask, ask_each, is_this_machine

ANSWER_SECONDS = 30
_OPTIONAL_ANSWER_SECONDS = 10
# With any of these the launcher has its own way to the hosts, and ssh may not be one.
_NOT_BY_SSH = (
    *("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"),
    *("OMPI_MCA_plm", "PRTE_MCA_plm", "HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"),
)


def other_way_in() -> str | None:
    """The variable, if any, with which a host that gives no answer may still be sound."""
    return next((name for name in os.environ if name.startswith(_NOT_BY_SSH)), None)


def name_secrets(hosts: Sequence[Host] | None, sent: Sequence[str], subcommand: str) -> None:
    """None stands for any hosts."""
    if (names := environment.secrets(os.environ, sent)) and (hosts is None or _others(hosts)):
        say(
            f"psvar {subcommand}: other hosts do not get the secret{'s' * (len(names) > 1)} "
            f"{', '.join(names)}. To send one, pass -x NAME."
        )


def _others(hosts: Sequence[Host]) -> list[Host]:
    return [host for host in hosts if not is_this_machine(host.name)]


def check_hosts(hosts: Sequence[Host], launch: Launch, min_hosts: int | None = None) -> list[Host]:
    """Returns the hosts that can run this script: all of them, or at least `min_hosts`."""
    others = _others(hosts)
    files = program_files(launch.script) if launch.script and others else []
    questions, here = _questions(files), probe.digests(files)
    if other_way_in():
        # Only a stale copy counts: the launcher may reach a host that ssh does not.
        answers = ask_each(
            dict.fromkeys(others if files else [], questions), _OPTIONAL_ANSWER_SECONDS
        )
        if stale := _by_trouble({host: _staleness(answers[host], here) for host in answers}):
            raise CommandError("\n".join(stale))
        return list(hosts)
    answers = ask_each(dict.fromkeys(hosts, questions), ANSWER_SECONDS)
    troubles = {host: _examine(launch, host, answers[host], here) for host in answers}
    problems = _by_trouble(troubles)
    if problems and min_hosts is None:
        raise CommandError("\n".join(problems))
    sound = {host: answer for host, answer in answers.items() if not troubles[host]}
    if min_hosts and len(sound) < min_hosts:
        shortage = (
            f"{len(sound)} of {len(hosts)} hosts can be used, and --min-hosts is {min_hosts}."
        )
        raise CommandError("\n".join([shortage, *problems]))
    for problem in problems:
        say(f"psvar run: leaving out {problem}")
    chosen = launch.interface or any(name.startswith("OMPI_MCA_btl") for name in os.environ)
    if isinstance(launch.launcher, OpenMpi) and not chosen:
        _warn_of_repeated_addresses(interfaces_of(sound))
    return list(sound)


def trouble_of(
    launch: Launch, host: Host, limit: float, on_tick: Callable[[float], None]
) -> str | None:
    """The same check of one host, without a word."""
    answer = ask(host, _questions(files := program_files(launch.script)), limit, on_tick)
    return _examine(launch, host, answer, probe.digests(files))


def _examine(launch: Launch, host: Host, answer: Answers, here: Mapping[str, str]) -> str | None:
    """Notes the host's cores, and returns its trouble."""
    if "machine" in answer:
        launch.cores[host.name] = answer["machine"]["cores"]
    return _trouble(answer, launch.interface) or _staleness(answer, here)


def _questions(files: list[str]) -> Questions:
    return {"machine": [os.getcwd()], "digests": [files]}


def host_problems(answers: Mapping[Host, Answers], interface: str | None) -> list[str]:
    """What would keep a rank from starting."""
    return _by_trouble({host: _trouble(answer, interface) for host, answer in answers.items()})


def _by_trouble(troubles: Mapping[Host, str | None]) -> list[str]:
    """Hosts with the same trouble share a line."""
    names: dict[str, list[str]] = {}
    for host, trouble in troubles.items():
        if trouble:
            names.setdefault(trouble, []).append(host.name)
    return [f"{name_some(hosts)}: {trouble}" for trouble, hosts in names.items()]


def _staleness(answer: Answers, here: Mapping[str, str]) -> str | None:
    """A module that is missing there is left to Python, as the script may not need it."""
    there = answer.get("digests", here)
    cure = "Copy this machine's there, or start from a folder that all hosts share."
    if here and (script := next(iter(here))) not in there:
        return f"{script} is missing. {cure}"
    if stale := [path for path in here if there.get(path, here[path]) != here[path]]:
        return f"the copy of {name_some(stale)} differs from this machine's. {cure}"
    return None


def _trouble(answer: Answers, interface: str | None) -> str | None:
    if "error" in answer:
        return (
            f"cannot start Python there ({answer['error']}). Each host must let you in without "
            f"a password, and have {sys.executable}."
        )
    if not answer["machine"]["has_folder"]:
        return (
            f"the working directory {os.getcwd()} is missing. Start from one that all hosts have."
        )
    addresses = answer["machine"]["interfaces"]
    if interface and addresses and not network.chosen_by(interface, addresses):
        present = ", ".join(addresses)
        return f"--interface {interface} matches no interface that is up. There is: {present}."
    return None


def interfaces_of(answers: Mapping[Host, Answers]) -> network.Interfaces:
    """By the name that each machine gives itself, as a hostfile may have two names for one."""
    machines = [answer["machine"] for answer in answers.values()]
    return {machine["hostname"]: machine["interfaces"] for machine in machines}


def _warn_of_repeated_addresses(interfaces: network.Interfaces) -> None:
    if faults := network.repeated_addresses(interfaces):
        sound = network.sound_interface(interfaces, faults)
        cure = f"add --interface {sound}" if sound else "run `psvar doctor`"
        say(f"psvar: warning: {faults[0].description}. If the job hangs, {cure}.")
