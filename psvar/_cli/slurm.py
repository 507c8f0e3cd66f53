"""The hosts of the Slurm allocation that the command runs in."""

import itertools
import os
import re

from psvar._cli.errors import CommandError
from psvar._cli.hosts import Host


def in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID") and os.environ.get("SLURM_JOB_NODELIST"))


def allocated_hosts() -> list[Host]:
    """One slot for each task that the allocation has on a host."""
    names = expand_node_list(os.environ["SLURM_JOB_NODELIST"])
    cores = _per_node("SLURM_JOB_CPUS_PER_NODE", len(names))
    tasks = _per_node("SLURM_TASKS_PER_NODE", len(names))
    return [
        Host(name, slots=tasks[i] or cores[i] or 1, cores=cores[i]) for i, name in enumerate(names)
    ]


def expand_node_list(text: str) -> list[str]:
    """`gpu[08-10],big` is gpu08, gpu09, gpu10 and big."""
    pattern = r"\w(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])*"
    if not re.fullmatch(rf"{pattern}(?:,{pattern})*", text, re.ASCII):
        raise CommandError(f"cannot read SLURM_JOB_NODELIST={text!r}. Pass --hostfile instead.")
    names: list[str] = []
    for group in re.findall(pattern, text):
        parts = re.split(r"\[(.*?)\]", group)
        choices = [_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers


def _per_node(variable: str, nodes: int) -> list[int | None]:
    """`2(x3),1` is 2, 2, 2 and 1."""
    counts: list[int | None] = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(variable, "")):
        counts += [int(count)] * int(repeats or 1)
    # Within a step, such as `srun --pty bash`, the list may cover only that step's nodes.
    return counts if len(counts) == nodes else [None] * nodes
