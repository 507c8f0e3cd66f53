"""The `psvar` command: run, scale and doctor."""
