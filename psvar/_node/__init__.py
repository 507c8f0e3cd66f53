"""What a rank does with each message. `node` puts the parts together.

They never wait and never read a clock, so the simulator runs them as they are.
"""
