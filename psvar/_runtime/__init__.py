"""Runs a node and its worker in a real process, with threads, time, MPI and an exit status."""
