"""Moves bytes: MPI between ranks, shared memory within a host. The only user of mpi4py."""
