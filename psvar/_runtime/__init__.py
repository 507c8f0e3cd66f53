"""Joins protocol, store and transport into a running rank.

`node` and `worker`, with the parts that they use, never wait and never read a clock, so the
simulator runs them as they are. `driver`, `service` and `startup` add threads, time and MPI.
"""
