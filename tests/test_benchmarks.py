"""The benchmarks run, and refuse a wrong sum. Their figures are not tested."""

import json
import sys

import pytest
from launching import ROOT, run, run_job, write_script

pytestmark = pytest.mark.one_mpi
SUITE = [sys.executable, ROOT / "benchmarks" / "run.py"]


def test_one_command_writes_a_table_json_and_a_plot(tmp_path):
    data, plot = tmp_path / "out.json", tmp_path / "out.svg"
    table = run([*SUITE, "--quick", "tiny", "--json", data, "--plot", plot]).check().stdout
    (case,) = json.loads(data.read_text())["cases"]
    assert set(case["seconds_by_turn"]) == {"psvar", "by hand", "copy"}
    assert f"{case['figure']:.2f}×" in table
    assert "2 ranks, 1 KiB" in plot.read_text()


@pytest.mark.parametrize("option", [["--json", "no/such.json"], ["--plot", "speed.txt"]])
def test_a_file_that_cannot_be_written_is_refused_before_the_run(option, tmp_path):
    outcome = run([*SUITE, "tiny", *option], cwd=tmp_path)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert option[1] in outcome.stderr


def test_a_contender_that_exchanges_nothing_fails(tmp_path):
    program = f"""
        import contextlib, sys
        sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import cases, contenders, measure_speed

        contenders.CONTENDERS["lazy"] = lambda case, arrays: contextlib.nullcontext(lambda: None)
        measure_speed.time_one_turn(cases.CASES["tiny"].shrunk(), "lazy")
    """
    outcome = run_job(2, write_script(tmp_path, program))
    assert outcome.status
    assert "lazy: 256 wrong sums" in outcome.stderr


@pytest.mark.thorough
def test_every_case_runs():
    pytest.importorskip("torch")
    pytest.importorskip("mlxtend")
    assert "FAILED" not in run([*SUITE, "--quick"], limit=1500).check().stdout
