"""A fixed table with more elements than 32 bits count, all in one shard."""

import pytest
from launching import PROGRAMS, run_job
from test_large_variable import GiB, available_bytes


@pytest.mark.skipif(available_bytes() < 6 * GiB, reason="needs 6 GiB of free memory")
def test_a_table_over_2_to_the_31_elements():
    rows, width = 2**21 + 100, 1024
    script = PROGRAMS / "large_table.py"
    outcome = run_job(2, script, rows, width, env={"PSVAR_SERVERS": 1}, limit=300).check()
    assert f"exact in {rows} rows" in outcome.stdout
