"""Syncs shared variables of PyTensor, which was Theano, and whole models."""
