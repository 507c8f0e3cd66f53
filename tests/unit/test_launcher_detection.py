import pytest

from psvar._transport.launcher import Launch, detect

BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "6"}
STEP = {"SLURM_PROCID": "2", "SLURM_NTASKS": "6", "SLURM_STEP_NUM_TASKS": "3"}
PMI = {"PMI_RANK": "1", "PMI_SIZE": "4"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, None),
        (BATCH, None),
        (STEP, Launch("Slurm", 2, 3)),
        (STEP | {"PMIX_RANK": "2"}, Launch("Slurm", 2, 3)),
        (STEP | PMI, Launch("Slurm", 1, 4)),
        (STEP | PMI | {"MPI_LOCALNRANKS": "2"}, Launch("MPICH", 1, 4)),
        (STEP | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, ("Open MPI", 5, 6)),
        (PMI, Launch("PMI", 1, 4)),
        ({"PMIX_RANK": "3"}, Launch("PMIx", 3, None)),
    ],
)
def test_launch_is_recognised(environ, expected):
    assert detect(environ) == expected
