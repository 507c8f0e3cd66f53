"""`psvar run`."""

import argparse
import functools
import os
import signal
import socket
import sys
from dataclasses import replace
from importlib.util import find_spec

from psvar._cli import options
from psvar._cli.errors import CommandError
from psvar._cli.hosts.hostfile import FollowedHostfile
from psvar._cli.hosts.placement import Host, Layout, place, place_on_fewer
from psvar._cli.launch.command_line import Launch
from psvar._cli.launch.host_pool import HostPool
from psvar._cli.launch.launcher import find_launcher
from psvar._cli.launch.preflight import check_hosts, name_secrets, other_way_in, trouble_of
from psvar._cli.launch.restarts import Restarts, run_once
from psvar._cli.launch.signals import stop_without_a_job
from psvar._protocol.long_waits import SILENT_SECONDS
from psvar._trace import destination

SUMMARY = "start a script as a job, under the launcher that matches the MPI library"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "psvar run [options] (script.py | -m module) [argument ...]"
    parser.add_argument(
        "-n",
        "-np",
        dest="ranks",
        type=options.count,
        metavar="N",
        help="ranks in all (default: one for each slot, or each core of this machine)",
    )
    parser.add_argument("--npernode", type=options.count, metavar="K", help="ranks on each host")
    options.add_host_options(parser)
    options.add_job_options(parser)
    parser.add_argument(
        "--torch", action="store_true", help="run a script that was written for torchrun, unchanged"
    )
    parser.add_argument(
        "--observers",
        type=options.whole_number,
        metavar="N",
        help="ranks that only read and publish, as evaluators or actors do (default: 0)",
    )
    parser.add_argument(
        "--min-workers",
        type=options.count,
        metavar="K",
        help="go on when workers die, while K remain (needs --servers per-node and Open MPI 5)",
    )
    parser.add_argument(
        "--host-timeout",
        type=options.seconds,
        metavar="SECONDS",
        help="end the job when a host is cut off for so long (default: 8 with restarts)",
    )
    parser.add_argument(
        "--grace",
        type=options.seconds,
        metavar="SECONDS",
        help="how long the job may take to save after SIGTERM (default: 25)",
    )
    parser.add_argument(
        "--max-restarts",
        type=options.whole_number,
        default=0,
        metavar="N",
        help="start a failed job again, up to N times (default: 0)",
    )
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="follow the hostfile: save and start again when hosts come or go, or a rank is lost",
    )
    parser.add_argument(
        "--min-hosts",
        type=options.count,
        metavar="H",
        help="leave out hosts that do not answer, while H remain "
        "(default: all must answer at first, and one for a restart)",
    )
    parser.add_argument(
        "--trace", metavar="FILE", help="write the job's timeline to a .json file, for Perfetto"
    )
    parser.add_argument(
        "--summary", action="store_true", help="print where each worker's time went"
    )
    parser.add_argument(
        "--progress", type=options.seconds, metavar="SECONDS", help="print a line at this interval"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the command, start nothing")


def execute(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGUSR1, stop_without_a_job)
    sent = options.export_variables(args)
    script = options.chosen_script(args)
    if not script:
        raise CommandError("name the script to run, as in `psvar run -n 4 train.py`.")
    if args.torch and not find_spec("torch"):
        raise CommandError(f"--torch needs PyTorch: `{sys.executable} -m pip install torch`.")
    hosts = options.chosen_hosts(args)
    _check_choice_of_hosts(args, len(hosts))
    layout = (place_on_fewer if args.elastic else place)(hosts, args.ranks, args.npernode)
    settings = options.job_settings(args) | _trace_settings(args)
    for name in ("observers", "min_workers", "host_timeout", "grace", "progress"):
        if (value := getattr(args, name)) is not None:
            settings[f"PSVAR_{name.upper()}"] = str(value)
    may_restart = args.max_restarts or args.elastic
    if may_restart and not os.environ.get("PSVAR_HOST_TIMEOUT"):
        settings.setdefault("PSVAR_HOST_TIMEOUT", f"{SILENT_SECONDS:g}")
    launch = Launch(find_launcher(), layout, script, settings, args.interface, sent, args.torch)
    name_secrets(None if args.elastic else hosts if args.min_hosts else list(layout), sent, "run")
    if args.dry_run:
        print(launch.as_shell_text())
        return 0

    def usable(hosts: list[Host]) -> list[Host]:
        return check_hosts(hosts, launch, args.min_hosts or 1)

    def check_listed(hosts: list[Host]) -> None:
        replace(launch, layout=place_on_fewer(hosts, args.ranks, args.npernode)).as_shell_text()

    pool = HostPool(hosts, usable, functools.partial(trouble_of, launch))
    # Unless the user allows for it, a host that is missing from the start may be a typing mistake.
    if args.min_hosts or args.elastic:
        launch = replace(launch, layout=_place_on(args, pool.choose(hosts)))
    else:
        check_hosts(list(layout), launch)
        pool.admit(hosts)
    if not may_restart:
        return run_once(launch)
    followed = FollowedHostfile(args.hostfile, hosts, check_listed) if args.elastic else None
    place_on = functools.partial(_place_on, args)
    return Restarts(args.max_restarts, pool, place_on, followed).run(launch)


def _place_on(args: argparse.Namespace, hosts: list[Host]) -> Layout:
    if len(hosts) < (least := args.min_hosts or 1):
        raise CommandError(f"{len(hosts)} host(s) can be used, and --min-hosts is {least}.")
    layout = place_on_fewer(hosts, args.ranks, args.npernode)
    workers = sum(layout.values()) - len(layout) - (args.observers or 0)
    if args.elastic and args.min_workers and workers < args.min_workers:
        raise CommandError(f"{workers} worker(s) fit, and --min-workers is {args.min_workers}.")
    return layout


def _trace_settings(args: argparse.Namespace) -> dict[str, str]:
    settings = {"PSVAR_SUMMARY": "1"} if args.summary else {}
    if args.trace is not None:
        if problem := destination.problem_with(args.trace):
            raise CommandError(f"cannot write --trace {args.trace}: {problem}.")
        settings["PSVAR_TRACE"] = os.path.abspath(args.trace)
    if args.trace or args.summary or any(map(os.environ.get, ("PSVAR_TRACE", "PSVAR_SUMMARY"))):
        settings[destination.HOST_VARIABLE] = socket.gethostname()
    return settings


def _check_choice_of_hosts(args: argparse.Namespace, listed: int) -> None:
    if not (option := "--elastic" if args.elastic else args.min_hosts and "--min-hosts"):
        return
    if not args.hostfile:
        raise CommandError(f"{option} needs --hostfile, which lists the hosts to choose from.")
    if args.elastic and not args.hostfile.is_file():
        raise CommandError(
            f"--elastic reads {args.hostfile} again and again, so it must be a file."
        )
    if (args.min_hosts or 1) > listed:
        raise CommandError(f"--min-hosts is {args.min_hosts}, but {args.hostfile} lists {listed}.")
    if variable := other_way_in():
        raise CommandError(
            f"{option} asks the hosts over ssh, but with {variable} set the launcher may take "
            f"another way to them. Leave {option} out."
        )
