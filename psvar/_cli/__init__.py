"""The `psvar` command: run, scale, doctor, inspect and export."""
