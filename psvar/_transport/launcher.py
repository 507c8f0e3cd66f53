"""Recognises the launcher that started this process, from the environment.

This file also runs where psvar is not imported, so it uses only the standard library.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int | None  # PMIx and Cray's launchers do not tell


# The launcher, and the variables with the rank and the size. Slurm comes late, as mpirun inside
# an allocation inherits its variables. SLURM_NTASKS is no sign: a batch script has it too.
_SIGNS = (
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI", "PMI_RANK", "PMI_SIZE"),
    ("PMI", "PMI_ID", None),
    ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("Cray PALS", "PALS_RANKID", None),
    ("Cray ALPS", "ALPS_APP_PE", None),
    ("PMIx", "PMIX_RANK", None),
)
RANK_VARIABLES = tuple(rank for _, rank, _ in _SIGNS)
# Launchers that give MPI no way to join their processes, each with a variable that marks it.
_SIGNS_WITHOUT_MPI = (
    ("torchrun", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    ("a launcher for torch.distributed", "RANK", "WORLD_SIZE", "MASTER_ADDR"),
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_GLOO_RENDEZVOUS_ADDR"),
)
_RANKS_ON_THIS_HOST = {
    "Open MPI": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MVAPICH": "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPICH": "MPI_LOCALNRANKS",
}
# Open MPI 4 knows its shared memory only as vader. The others are for UCX and libfabric.
_WITHOUT_NETWORK = {
    "OMPI_MCA_btl": "self,vader",
    "UCX_TLS": "^tcp",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}
# What psvar's own process group gives as TORCHELASTIC_RUN_ID.
OWN_RUN_ID = "psvar"


def detect(environ: Mapping[str, str]) -> Launch | None:
    for launcher, rank, size in _SIGNS:
        if all(environ.get(name, "").isdecimal() for name in (rank, size) if name):
            # Others speak PMI too, but only MPICH's own launcher counts local ranks.
            if launcher == "PMI" and "MPI_LOCALNRANKS" in environ:
                launcher = "MPICH"
            elif launcher == "PMI" and "SLURM_STEP_NUM_TASKS" in environ:
                launcher = "Slurm"
            elif launcher == "PMI" and "PALS_RANKID" in environ:
                launcher = "Cray PALS"
            return Launch(launcher, int(environ[rank]), int(environ[size]) if size else None)
    return None


def fewest_ranks(launch: Launch, environ: Mapping[str, str]) -> int:
    """What is certain of the launch's size."""
    on_this_host = _number(environ, "PALS_LOCAL_SIZE") if launch.launcher == "Cray PALS" else 0
    return launch.size or max(launch.rank + 1, on_this_host)


def is_fault_tolerant(environ: Mapping[str, str] = os.environ) -> bool:
    return environ.get("OMPI_MCA_mpi_ft_enable") in ("1", "true")


def is_on_one_host(environ: Mapping[str, str]) -> bool:
    if (launch := detect(environ)) is None:
        return True
    if launch.launcher == "Slurm":
        return _number(environ, "SLURM_STEP_NUM_NODES") == 1 and "SLURM_HET_SIZE" not in environ
    return _number(environ, _RANKS_ON_THIS_HOST.get(launch.launcher, "")) == launch.size


def settings_for_one_host(environ: Mapping[str, str]) -> dict[str, str]:
    """Variables that keep MPI off the network, if the job needs none and the user has set none."""
    settings = dict(_WITHOUT_NETWORK) if is_on_one_host(environ) else {}
    if is_fault_tolerant(environ):  # which needs TCP
        settings.pop("OMPI_MCA_btl", None)
    return {name: value for name, value in settings.items() if name not in environ}


def detect_without_mpi(environ: Mapping[str, str]) -> Launch | None:
    """A launch of several processes that are not MPI ranks."""
    if environ.get("TORCHELASTIC_RUN_ID") == OWN_RUN_ID:
        return None
    around = detect(environ)
    # A rank may set RANK and WORLD_SIZE for itself. But `srun torchrun` makes several of one rank.
    is_multiplied = "TORCHELASTIC_RUN_ID" in environ and _number(environ, "LOCAL_WORLD_SIZE") > 1
    if around and around.size != 1 and not is_multiplied:
        return None
    for launcher, rank, size, mark in _SIGNS_WITHOUT_MPI:
        if mark in environ and rank in environ and _number(environ, size) > 1:
            return Launch(launcher, _number(environ, rank), _number(environ, size))
    return None


def detect_in(pid: int) -> Launch | None:
    """For another process of this host. Raises OSError if its environment cannot be read."""
    with open(f"/proc/{pid}/environ", "rb") as file:
        entries = file.read().decode(errors="replace").split("\0")
    return detect(dict(entry.partition("=")[::2] for entry in entries))


def _number(environ: Mapping[str, str], name: str) -> int:
    return int(environ[name]) if environ.get(name, "").isdecimal() else 0
