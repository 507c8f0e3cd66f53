"""Checkpoints: their format, and how a job writes and reads them. See docs/checkpoints.md."""
