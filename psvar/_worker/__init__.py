"""A worker's calls, as generators that yield what they wait for.

They never wait themselves and never read a clock, so the simulator runs them as they are.
"""
