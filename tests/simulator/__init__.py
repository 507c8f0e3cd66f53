"""A deterministic simulator that runs psvar's shipped protocol, worker and server code."""
