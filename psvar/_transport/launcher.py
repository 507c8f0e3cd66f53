"""Recognises the launcher that started this process, from the environment."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int | None  # PMIx alone does not tell


# The launcher, and the variables with the rank and the size. Slurm comes late, as mpirun inside
# an allocation inherits its variables. SLURM_NTASKS is no sign: a batch script has it too.
_SIGNS = (
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI", "PMI_RANK", "PMI_SIZE"),
    ("PMI", "PMI_ID", None),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMIx", "PMIX_RANK", None),
)


def detect(environ: Mapping[str, str]) -> Launch | None:
    for launcher, rank, size in _SIGNS:
        if all(environ.get(name, "").isdecimal() for name in (rank, size) if name):
            # srun --mpi=pmi2 speaks PMI too, but only MPICH's own launcher counts local ranks.
            if launcher == "PMI" and "MPI_LOCALNRANKS" in environ:
                launcher = "MPICH"
            elif launcher == "PMI" and "SLURM_STEP_NUM_TASKS" in environ:
                launcher = "Slurm"
            return Launch(launcher, int(environ[rank]), int(environ[size]) if size else None)
    return None


def detect_in(pid: int) -> Launch | None:
    """For another process of this host. Raises OSError if its environment cannot be read."""
    entries = Path(f"/proc/{pid}/environ").read_bytes().decode(errors="replace").split("\0")
    return detect(dict(entry.partition("=")[::2] for entry in entries))
