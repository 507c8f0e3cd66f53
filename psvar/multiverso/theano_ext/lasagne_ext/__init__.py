"""Syncs Lasagne networks."""
