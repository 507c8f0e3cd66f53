"""Shared variables, and `sync`."""
