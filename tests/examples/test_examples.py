"""The examples, run as their headers say."""

import re
import runpy
import sys

import numpy as np
import pytest
from launching import ROOT, run, run_job

import psvar

COUNTER, DIGITS = (
    ROOT / "examples" / "shared_counter.py",
    ROOT / "examples" / "digits" / "digits.py",
)


def accuracy(outcome):
    return float(re.search(r"held-out accuracy ([\d.]+)%", outcome.check().stdout)[1])


def test_the_counter_with_no_launcher():
    outcome = run([sys.executable, COUNTER]).check()
    assert outcome.stdout == "exact on 1 workers after 10 rounds: counter[0, 0] = 20.0\n"


def test_digits_with_no_launcher_shows_progress_and_draws_the_loss(tmp_path):
    outcome = run([sys.executable, DIGITS, "--plot", tmp_path / "loss.png"])
    assert accuracy(outcome) >= 95
    assert re.search(r"30/30.*loss=", outcome.stderr)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "env",
    [{"PSVAR_MODE": "stale", "PSVAR_STALENESS": 2}, {"PSVAR_MODE": "async"}],
    ids=["stale", "async"],
)
def test_digits_learns_without_lockstep(env, quick_digits):
    assert accuracy(run_job(3, DIGITS, env=env | quick_digits)) >= 95


def test_digits_in_sync_mode_matches_one_process_on_the_joined_batches(tmp_path, quick_digits):
    assert accuracy(run_job(3, DIGITS, "--save", tmp_path / "weights.npz", env=quick_digits)) >= 95

    digits = runpy.run_path(str(DIGITS))
    images, labels, _, _ = digits["load"]("digits")
    expected = digits["starting_weights"](images.shape[1])
    with psvar.init():
        for rows in psvar.batches(len(labels), digits["BATCH_SIZE"], epochs=30):
            digits["descend"](expected, images[rows], labels[rows])

    with np.load(tmp_path / "weights.npz") as trained:
        for name, weights in expected.items():
            np.testing.assert_allclose(trained[name], weights, rtol=0, atol=1e-4, err_msg=name)
