"""The hosts of the Slurm allocation that the command runs in."""

import itertools
import os
import re

from psvar._cli.errors import CommandError
from psvar._cli.hosts.placement import Host

_TASK_SIZE = re.compile(r"(SLURM|SRUN)_((CPUS|GPUS|TRES)_PER_TASK|CPUS_PER_GPU)(_HET_GROUP_\d+)?")


def in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID") and _components())


def is_heterogeneous() -> bool:
    return in_allocation() and len(_components()) > 1


def allocated_hosts() -> list[Host]:
    """One slot for each task that the allocation has on a host."""
    hosts: dict[str, Host] = {}
    for suffix in _components():
        names = _names(suffix)
        all_cores = _per_node(f"SLURM_JOB_CPUS_PER_NODE{suffix}", len(names))
        all_tasks = _per_node(f"SLURM_TASKS_PER_NODE{suffix}", len(names))
        for name, cores, tasks in zip(names, all_cores, all_tasks, strict=True):
            slots = tasks or cores or 1
            if earlier := hosts.get(name):  # in another component
                slots, cores = slots + earlier.slots, cores and cores + (earlier.cores or 0)
            hosts[name] = Host(name, slots, cores=cores)
    return list(hosts.values())


def on_host(name: str, command: list[str]) -> list[str]:
    """The command line that runs `command` once on a host of the allocation."""
    step = ["--nodes=1", "--ntasks=1", f"--nodelist={name}", "--overlap", "--whole", "--mpi=none"]
    if is_heterogeneous():
        groups = [group for group, suffix in enumerate(_components()) if name in _names(suffix)]
        step += [f"--het-group={group}" for group in groups[:1]]
    return on_whole_hosts(["srun", *step, *command])


def task_sizes() -> list[str]:
    """The variables with which srun gives a step only one task's cores and cards on each host."""
    return list(filter(_TASK_SIZE.fullmatch, os.environ)) if in_allocation() else []


def on_whole_hosts(command: list[str]) -> list[str]:
    """A launcher's daemon is one task, with all of a host's ranks. --whole does not see to this."""
    unset = [word for name in task_sizes() for word in ("-u", name)]
    return ["env", *unset, *command] if unset else command


def _components() -> list[str]:
    """For each component of the allocation, how the names of its variables end."""
    suffixes = (f"_HET_GROUP_{group}" for group in itertools.count())
    return list(itertools.takewhile(_has_nodes, suffixes)) or list(filter(_has_nodes, [""]))


def _has_nodes(suffix: str) -> bool:
    return bool(os.environ.get(f"SLURM_JOB_NODELIST{suffix}"))


def _names(suffix: str) -> list[str]:
    return expand_node_list(os.environ[f"SLURM_JOB_NODELIST{suffix}"])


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
