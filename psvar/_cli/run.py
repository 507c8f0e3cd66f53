"""`psvar run`."""

import argparse

from psvar._cli import options
from psvar._cli.errors import CommandError
from psvar._cli.hosts import place
from psvar._cli.launch import Launch
from psvar._cli.launcher import find_launcher
from psvar._cli.preflight import check_hosts

SUMMARY = "start a script as a job, under the launcher that matches the MPI library"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "psvar run [options] script.py [argument ...]"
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
    parser.add_argument("--dry-run", action="store_true", help="print the command, start nothing")


def execute(args: argparse.Namespace) -> int:
    script = options.chosen_script(args)
    if not script:
        raise CommandError("name the script to run, as in `psvar run -n 4 train.py`.")
    layout = place(options.chosen_hosts(args), args.ranks, args.npernode)
    launch = Launch(find_launcher(), layout, script, options.job_settings(args), args.interface)
    if args.dry_run:
        print(launch.as_shell_text())
        return 0
    check_hosts(list(layout), launch.launcher, args.interface)
    launch.replace_this_process()
