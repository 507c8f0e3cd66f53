"""`psvar scale`."""

import argparse
import json
import os
from dataclasses import asdict, replace
from pathlib import Path

from psvar._cli import options
from psvar._cli.display import progress, say
from psvar._cli.errors import CommandError
from psvar._cli.hosts.placement import Layout, place
from psvar._cli.launch.command_line import Launch
from psvar._cli.launch.launcher import find_launcher
from psvar._cli.launch.preflight import check_hosts, name_secrets
from psvar._cli.scale import plot, workload
from psvar._cli.scale.results import Row, as_table, compared, measure, without_figures
from psvar._errors import UsageError
from psvar._protocol.membership import Membership

SUMMARY = "run a job at several numbers of ranks per host, and compare the speeds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "psvar scale --npernode 1,2,4 [options] [(script.py | -m module) [argument ...]]"
    parser.add_argument(
        "--npernode",
        type=_counts,
        required=True,
        metavar="K,K,...",
        help="the numbers of ranks per host to try",
    )
    options.add_host_options(parser)
    options.add_job_options(parser)
    options.add_time_limit(parser, 600, "setting")
    parser.add_argument(
        "--fixed-work",
        action="store_true",
        help="the workers split a fixed amount of work, so rate by seconds (default: by steps/s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them: .png, .svg or .pdf")


def _counts(text: str) -> list[int]:
    return [options.count(word) for word in text.split(",")]


def execute(args: argparse.Namespace) -> int:
    sent = options.export_variables(args)
    script = options.chosen_script(args)
    hosts = options.chosen_hosts(args)
    layouts = [place(hosts, npernode=npernode) for npernode in args.npernode]
    _check_settings(args, layouts, is_built_in=not script)
    _check_outputs(args)
    settings = {**options.job_settings(args), "PSVAR_PRINT_STATS": "1"}
    launch = Launch(find_launcher(), {}, script, settings, args.interface, sent)
    name_secrets(hosts, sent, "scale")
    check_hosts(hosts, launch)
    built_in = ["-m", workload.__name__, *(["--fixed-work"] if args.fixed_work else [])]
    rows: list[Row] = []
    try:
        for npernode, layout in zip(args.npernode, layouts, strict=True):
            launch = replace(launch, layout=layout, script=script or built_in)
            task = f"npernode {npernode}, {launch.ranks} in all"
            with progress(task, len(rows), len(layouts), args.time_limit) as on_tick:
                ending = launch.run(args.time_limit, on_tick, _show)
            rows.append(measure(npernode, launch.ranks, ending))
    finally:
        if rows:  # also after Ctrl-C: the settings that finished may have taken hours
            rows = compared(rows, args.fixed_work)
            _report(rows, [host.name for host in hosts], script, args)
    return 0 if all(row.result == "passed" for row in rows) else 1


def _check_settings(args: argparse.Namespace, layouts: list[Layout], *, is_built_in: bool) -> None:
    """What the options alone rule out. A script may give psvar.init the rest."""
    has_staleness = args.staleness is not None or os.environ.get("PSVAR_STALENESS")
    if is_built_in and args.mode == "stale" and not has_staleness:
        raise CommandError("--mode stale needs --staleness: how many steps a worker may run ahead.")
    servers = args.servers if args.servers in (None, "per-node") else int(args.servers)
    for npernode, layout in zip(args.npernode, layouts, strict=True):
        host_of = [host.name for host, ranks in layout.items() for _ in range(ranks)]
        try:
            Membership(host_of, [False] * len(host_of), servers)
        except UsageError:
            raise CommandError(
                f"--servers {servers} leaves no worker at --npernode {npernode}. Leave that "
                "setting out, or ask for fewer servers."
            ) from None


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the runs, so that none is lost to a typing mistake."""
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise CommandError(f"cannot write {path}: name a file in a folder you may write to.")
    if args.plot:
        plot.check(args.plot)


def _show(output: str) -> None:
    """On stderr, so that stdout is the table alone."""
    if lines := without_figures(output):
        say(lines.removesuffix("\n"))


def _report(rows: list[Row], hosts: list[str], script: list[str], args: argparse.Namespace) -> None:
    print(as_table(rows, args.fixed_work), flush=True)
    if script and not args.fixed_work and sum(bool(row.speed_up) for row in rows) > 1:
        fixed = ", ".join(f"{row.speed_up:.2f}" for row in compared(rows, True) if row.speed_up)
        say(f"If the workers split a fixed batch (--fixed-work), the speed-ups are {fixed}.")
    for row in rows:
        if row.reason:
            say(f"npernode {row.npernode} {row.result}: {row.reason}")
    if args.json:
        results = {
            "hosts": hosts,
            "script": script or None,
            "fixed_work": args.fixed_work,
            "runs": list(map(asdict, rows)),
        }
        args.json.write_text(json.dumps(results, indent=2) + "\n")
    if args.plot:
        title = Path(script[1 if args.is_module else 0]).name if script else "built-in workload"
        plot.draw(rows, title, args.fixed_work).savefig(args.plot, dpi=150)
