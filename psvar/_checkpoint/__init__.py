"""How a job writes and reads checkpoints. See docs/internals/checkpoint-format.md."""
