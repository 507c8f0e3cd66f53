"""`psvar doctor`."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from psvar._cli import options
from psvar._cli.display import name_some, progress
from psvar._cli.doctor import workload
from psvar._cli.doctor.report import HostReport, Link, Report, as_text
from psvar._cli.errors import CommandError
from psvar._cli.hosts import slurm
from psvar._cli.hosts.placement import Host, this_machine
from psvar._cli.launch.command_line import Launch
from psvar._cli.launch.launcher import Launcher, OpenMpi, find_launcher
from psvar._cli.launch.preflight import host_problems, interfaces_of
from psvar._cli.probing import network
from psvar._cli.probing.remote import Answers, ask_each, is_this_machine

SUMMARY = "check that the hosts can run a job together, and say how to cure what stops them"

_STAGES = 3
_OUTPUT_LINES = 12
# One job over the real hosts, with every rank a worker, whatever the user's shell has set.
_JOB_SETTINGS = {"PSVAR_MPI": "1", "PSVAR_SERVERS": "", "PSVAR_PRETEND_HOSTS": ""}
_JOB_SETTINGS |= {"PSVAR_TRACE": "", "PSVAR_SUMMARY": ""}  # nor may it replace the user's trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_host_options(parser)
    options.add_time_limit(parser, 30, "check")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def execute(args: argparse.Namespace) -> int:
    report = _examine(options.chosen_hosts(args), args.interface, args.time_limit)
    if args.json:
        print(json.dumps({"ok": not report.problems, **asdict(report)}, indent=2))
    else:
        print(as_text(report))
    return 1 if report.problems else 0


def _examine(hosts: Sequence[Host], interface: str | None, limit: float) -> Report:
    report = Report(python=sys.executable, interface=interface)
    answers = _check_hosts(report, hosts, limit)
    try:
        launcher = find_launcher()
    except CommandError as error:
        report.problems.append(str(error))
        return report
    report.launcher = launcher.path
    if not report.problems:
        if isinstance(launcher, OpenMpi) and not slurm.in_allocation():
            _check_plain_python(report, answers)
        faults = _network_faults(answers, interface, limit)
        _check_job(report, launcher, answers, faults, limit)
    return report


def _check_hosts(report: Report, hosts: Sequence[Host], limit: float) -> dict[Host, Answers]:
    questions = {"machine": [os.getcwd()], "versions": [os.getcwd()]}
    with progress("asking each host", 0, _STAGES, limit):
        everyone = ask_each(dict.fromkeys([this_machine(), *hosts], questions), limit)
    answers = {host: everyone[host] for host in hosts}
    report.hosts = [HostReport.from_answers(host.name, answers[host]) for host in hosts]
    report.problems += host_problems(answers, report.interface)
    report.problems += version_problems(everyone[this_machine()].get("versions", {}), report.hosts)
    return answers


def _check_plain_python(report: Report, answers: Mapping[Host, Answers]) -> None:
    """Open MPI's own mpirun looks `python` up on the PATH that ssh gives it on each host."""
    folder = os.path.dirname(sys.executable)
    found = {host.name: answer["machine"]["python"] or "" for host, answer in answers.items()}
    others = [name for name in found if not is_this_machine(name)]
    if odd := [name for name in others if os.path.dirname(found[name]) != folder]:
        report.warnings.append(
            f"{name_some(odd)}: plain `mpirun python train.py` will fail or run another Python, "
            f"as ssh finds {found[odd[0]] or 'no `python`'} there, and not the one in {folder}."
            f"\nCure: psvar run, or mpirun -x PATH, or name {sys.executable} in full"
        )


def version_problems(here: Mapping[str, str | None], hosts: Sequence[HostReport]) -> list[str]:
    odd: dict[tuple[str, str | None], list[str]] = {}
    for host in hosts:
        for package, version in host.versions.items():
            if version != here.get(package, version):
                odd.setdefault((package, version), []).append(host.name)
    return [
        f"{name_some(names)}: {package} is {version or 'missing'}, but on this machine it "
        f"is {here[package] or 'missing'}. Install the same on every host."
        for (package, version), names in odd.items()
    ]


def _network_faults(
    answers: Mapping[Host, Answers], choice: str | None, limit: float
) -> list[network.Fault]:
    interfaces = interfaces_of(answers)
    if choice:
        interfaces = {name: network.chosen_by(choice, found) for name, found in interfaces.items()}
    hosts = {answer["machine"]["hostname"]: host for host, answer in answers.items()}
    names = list(hosts) if len(hosts) > 1 else []
    # In a ring, so that the work on each host does not grow with the cluster.
    caller_of = {name: hosts[names[i - 1]] for i, name in enumerate(names)}
    questions = {
        caller: {"unreachable": [list(map(network.bare, interfaces[name].values()))]}
        for name, caller in caller_of.items()
    }
    with progress("trying each address", 1, _STAGES, limit):
        replies = ask_each(questions, limit)
    silent = {name: replies[caller].get("unreachable", []) for name, caller in caller_of.items()}
    return network.repeated_addresses(interfaces) + network.silent_addresses(interfaces, silent)


def _check_job(
    report: Report,
    launcher: Launcher,
    answers: Mapping[Host, Answers],
    faults: Sequence[network.Fault],
    limit: float,
) -> None:
    layout = dict.fromkeys(answers, workload.RANKS_PER_HOST)
    launch = Launch(launcher, layout, ["-m", workload.__name__], _JOB_SETTINGS, report.interface)
    failure = _run_exchange(report, launch, limit)
    if failure:
        report.problems.append(failure)
    if not faults:
        return
    finding = "; ".join(fault.description for fault in faults) + ". That can make MPI hang."
    cure = None if report.interface else network.sound_interface(interfaces_of(answers), faults)
    if cure:
        finding += " " + _cure(report, replace(launch, interface=cure), bool(failure), limit)
    else:
        finding += " Use a network that joins all hosts, and let TCP through their firewalls."
    (report.problems if failure else report.warnings).append(finding)


def _cure(report: Report, launch: Launch, try_it: bool, limit: float) -> str:
    assert launch.interface
    try:
        flags = shlex.join(launch.launcher.interface_options(launch.interface))
    except CommandError:
        return f"The hosts share {launch.interface}: give its interface one name on all of them."
    report.suggested_interface = launch.interface
    advice = f"Cure: psvar run --interface {launch.interface}\nWith plain mpiexec: {flags}"
    if not try_it:
        return f"It did no harm to the test job.\n{advice}"
    verdict = "still fails" if _run_exchange(report, launch, limit) else "passes"
    return f"With --interface {launch.interface} the test job {verdict}.\n{advice}"


def _run_exchange(report: Report, launch: Launch, limit: float) -> str | None:
    """Adds what the job measured to the report, or returns why it failed."""
    task = f"running a test job{' on ' + launch.interface if launch.interface else ''}"
    with progress(task, 2, _STAGES, limit) as on_tick:
        ending = launch.run(limit, on_tick)
    _, mark, answer = ending.stdout.rpartition(workload.ANSWER_MARK)
    if ending.status == 0 and mark:
        _record(report, json.loads(answer.splitlines()[0]))
        return None
    how = f"ended with status {ending.status}"
    if ending.status is None:
        how = f"did not finish within {limit:g} s"
    output = [f"| {line}" for line in ending.last_lines(_OUTPUT_LINES)]
    return "\n".join([f"The test job {how}.", *output])


def _record(report: Report, ranks: Sequence[Mapping[str, Any]]) -> None:
    for number, rank in enumerate(ranks):
        host = report.hosts[number // workload.RANKS_PER_HOST]
        host.thread_level, host.shared_memory = rank["thread_level"], rank["shared_memory"]
        host.compiled = rank["compiled"]
        if gpu := rank["gpu"]:
            host.gpus[gpu["card"]] = "device" if gpu["path"] == "device" else "host"
        if link := rank["link"]:
            between = (ranks[link["peer"]]["hostname"], rank["hostname"])
            report.links.append(Link(between, link["latency_seconds"], link["bytes_per_second"]))
    if wrong := dict.fromkeys(rank["hostname"] for rank in ranks if not rank["exact"]):
        report.problems.append(f"{name_some(wrong)}: the test job got a wrong sum.")
    for cause in {rank["gpu"]["why"] for rank in ranks if rank["gpu"]} - {None}:
        report.warnings.append(f"GPU arrays are summed in host memory, as {cause}.")
    if apart := [host.name for host in report.hosts if not host.shared_memory]:
        report.warnings.append(
            f"{name_some(apart)}: ranks do not share memory, so they send each other "
            "messages. Results are the same, but a sync is slower."
        )
