"""The packages that only some tests need."""

import importlib.util

import pytest

# The extra `test` leaves these out, as torch's default build brings gigabytes of CUDA.
HEAVY = {"accelerate", "lightning", "torch", "transformers"}


def need(*packages):
    """Like `pytest.importorskip`, without the seconds of an import."""
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.importorskip(package)
