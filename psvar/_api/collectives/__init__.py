"""The calls that all workers make together: `average`, `allreduce`, `broadcast` and the like."""
