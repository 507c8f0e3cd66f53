"""Decisions without I/O: nothing here touches MPI, threads, the time or the environment."""
