"""The options that the subcommands share, and what they mean."""

import argparse
import ipaddress
import math
import os
import re
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from psvar._cli.display import say
from psvar._cli.errors import CommandError
from psvar._cli.hosts import environment, schedulers
from psvar._cli.hosts.hostfile import read_hostfile
from psvar._cli.hosts.placement import Host, this_machine


def add_host_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hostfile",
        type=Path,
        metavar="FILE",
        help="hosts, in either MPI's dialect (default: the allocation, else this machine)",
    )
    parser.add_argument(
        "--interface",
        type=_interface,
        metavar="NAME",
        help="the network interface that MPI uses between hosts, such as eth0",
    )


def add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--servers",
        type=_servers,
        metavar="S",
        help="ranks that only serve: a number or per-node (default: every rank works and serves)",
    )
    parser.add_argument("--mode", choices=["sync", "stale", "async"], help="default: sync")
    parser.add_argument(
        "--staleness",
        type=whole_number,
        metavar="STEPS",
        help="how far a worker may run ahead in stale mode",
    )
    parser.add_argument(
        "-x",
        dest="variables",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="send this variable to other hosts too, though it is a secret or describes this host",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as `python -m` does"
    )
    # One remainder: with the script as a positional of its own, argparse would drop a "--".
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        help="a Python file or a module, then the arguments for it",
    )


def add_time_limit(parser: argparse.ArgumentParser, default: float, each: str) -> None:
    parser.add_argument(
        "--time-limit",
        type=seconds,
        default=default,
        metavar="SECONDS",
        help=f"for each {each} (default: {default:g})",
    )


def chosen_hosts(args: argparse.Namespace) -> list[Host]:
    if args.hostfile:
        return read_hostfile(args.hostfile)
    return schedulers.allocated_hosts() if schedulers.in_allocation() else [this_machine()]


def job_settings(args: argparse.Namespace) -> dict[str, str]:
    given = {name: getattr(args, name) for name in ("mode", "staleness", "servers")}
    settings = {f"PSVAR_{name.upper()}": str(v) for name, v in given.items() if v is not None}
    return dict(word.split("=", 1) for word in args.variables if "=" in word) | settings


def export_variables(args: argparse.Namespace) -> list[str]:
    """Returns the names that -x gives. Their values hold for the checks of the hosts too."""
    names = []
    for word in args.variables:
        name, has_value, value = word.partition("=")
        if not environment.NAME.fullmatch(name):
            raise CommandError("-x takes the name of one variable, as in `-x K` or `-x K=16`.")
        if has_value:
            os.environ[name] = value
        elif name not in os.environ:
            raise CommandError(f"-x {name}: no such variable is set. Export it, or give a value.")
        names.append(name)
    return names


def chosen_script(args: argparse.Namespace) -> list[str]:
    """What would follow `python`, or nothing if no script was given."""
    words: list[str] = args.script[1:] if args.script[:1] == ["--"] else args.script
    given = {
        f"--{name}": vars(args).get(name, True) for name in ("hostfile", "npernode", "elastic")
    }
    given["-n"] = vars(args).get("ranks", True) or given["--npernode"]
    for name in dict.fromkeys(word.partition("=")[0] for word in words[1:]):
        if not given.get(name, True):
            say(
                f"psvar {args.subcommand}: {name} stands after the script, so it goes to the "
                "script. If it is for psvar, put it first."
            )
    if args.is_module:
        _check_module(words[0] if words else "")
        return ["-m", *words]
    if words and re.fullmatch(r"python[0-9.]*", Path(words[0]).name):
        raise CommandError(f"leave out {words[0]!r}: psvar runs the script with its own Python.")
    if words and not os.path.exists(words[0]):
        raise CommandError(f"there is no script {words[0]!r} in {os.getcwd()}.")
    return words


def _check_module(name: str) -> None:
    """Looks only for the outermost package, as a look inside would run the user's code."""
    outermost = name.partition(".")[0]
    if not outermost or (name.endswith(".py") and os.path.isfile(name)):
        raise CommandError("-m takes the name of a module, as in `-m package.train`.")
    if not (PathFinder.find_spec(outermost, [os.getcwd()]) or find_spec(outermost)):
        raise CommandError(
            f"there is no module {outermost!r} in {os.getcwd()}, nor is it installed."
        )


def count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999")
    return int(text)


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _servers(text: str) -> str:
    if not re.fullmatch(r"per-node|[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither per-node nor a number from 1 up")
    return text


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def _interface(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", text):
        return text
    try:
        return str(ipaddress.IPv4Network(text, strict=False))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a name, such as eth0, nor a subnet, such as 10.0.0.0/24"
        ) from None
