"""`save`, `load`, `resumable` and `read_checkpoint`: what a worker puts in, and takes out."""
