"""The entry point: picks the subcommand, and turns errors and signals into a status."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence

from psvar._cli import export, inspect, run
from psvar._cli.doctor import command as doctor
from psvar._cli.errors import CommandError, JobError
from psvar._cli.scale import command as scale
from psvar._errors import CheckpointError, UsageError
from psvar._transport import launcher
from psvar._version import __version__

_OF_TORCHRUN = re.compile(
    r"--(nproc.per.node|nnodes|node.rank|standalone|(master|rdzv)[-_][a-z]+)\b"
)


def main(argv: Sequence[str] | None = None) -> int:
    args, unknown = _parser().parse_known_args(argv)
    # Leaving by an exception gives `finally` its chance to end the jobs that were started.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        _refuse_unknown(args.subcommand, unknown)
        _refuse_to_run_once_per_rank()
        status = int(args.execute(args))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as with `| head`. Python would flush again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (CommandError, CheckpointError, UsageError) as error:
        print(f"psvar {args.subcommand}: error: {error}", file=sys.stderr)
        return 2
    except JobError as error:
        print(f"psvar {args.subcommand}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="psvar", description="Run psvar jobs, and read their checkpoints.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"psvar {__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    commands = {"run": run, "scale": scale, "doctor": doctor, "inspect": inspect, "export": export}
    for name, module in commands.items():
        subparser = subparsers.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(subparser)
        subparser.set_defaults(execute=module.execute)
    return parser


def _refuse_unknown(subcommand: str, words: list[str]) -> None:
    if subcommand == "run" and words and (option := _OF_TORCHRUN.match(words[0])):
        raise CommandError(
            f"{option[0]} is torchrun's. Run `psvar run --torch --npernode K script.py` once, with "
            "--hostfile for several hosts. It needs no address and no rendezvous."
        )
    if words:
        raise CommandError(
            f"unrecognized arguments: {' '.join(words)}. See `psvar {subcommand} --help`."
        )


def _refuse_to_run_once_per_rank() -> None:
    """Rank 0 is let through, because the shell of `srun --pty bash` looks just like it."""
    started_by_a_rank = "_PSVAR_RANK_PID" in os.environ
    ranks = [os.environ.get(name, "0") for name in launcher.RANK_VARIABLES]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ranks.append(os.environ.get("RANK", "0"))
    if not started_by_a_rank and any(rank != "0" for rank in ranks):
        raise CommandError(
            "this command starts the ranks itself, so under mpirun or srun it would start the job "
            "several times. Run it on its own, or give the launcher `python script.py`."
        )
