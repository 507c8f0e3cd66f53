"""Searches the seeds for a planted bug, and begins with the job that has shown it before.

The hints only save time. `NOTE_HINTS=1 pytest simulator` writes them anew.
"""

import itertools
import json
import os
import re
from pathlib import Path

import pytest

from simulator.schedules import run_seed
from simulator.violation import Violation

_FILE = Path(__file__).with_name("hints.json")
_ORDERS = 25  # A change of psvar leaves a seed's job as it is, but not its order of events.


def catch(bug, symptom, seeds):
    """Returns the seed and order that show the symptom, and the message."""
    hints, trials = json.loads(_FILE.read_text()), ((seed, 0) for seed in seeds)
    if bug in hints:
        seed, order = hints[bug]
        trials = itertools.chain(((seed, order + more) for more in range(_ORDERS)), trials)
    for seed, order in trials:
        try:
            run_seed(seed, order=order)
        except Violation as violation:
            if re.search(symptom, str(violation)):
                if os.environ.get("NOTE_HINTS"):
                    _note(hints | {bug: [seed, order]})
                return seed, order, str(violation)
    pytest.fail("no seed showed the bug's symptom")


def _note(hints):
    lines = (f'  "{bug}": {hint}' for bug, hint in sorted(hints.items()))
    _FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
