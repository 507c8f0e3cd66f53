"""Syncs Keras models."""
