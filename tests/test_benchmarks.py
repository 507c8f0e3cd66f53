"""The benchmarks run, and refuse a wrong sum. Their figures are not tested."""

import json
import os
import sys

import pytest
from launching import ROOT, run, run_job, write_script

pytestmark = pytest.mark.one_mpi
SUITE = [sys.executable, ROOT / "benchmarks" / "run.py"]


def test_one_command_writes_a_table_json_and_plots_and_skips_what_lacks_a_package(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    outcome = run([*SUITE, "--quick", "tiny", "tiny-gloo"], cwd=tmp_path, env={"PYTHONPATH": path})
    out = tmp_path / "benchmark-results"
    skipped, case = json.loads((out / "results.json").read_text())["cases"]
    assert (outcome.status, skipped["verdict"], case["verdict"]) == (1, "SKIPPED", "ran")
    assert "pip install torch" in outcome.stdout
    assert 0 <= case["stolen_share"] < 1
    assert set(case["seconds_by_turn"]) == {"psvar", "by hand", "copy"}
    assert f"{case['figure']:.2f}×" in outcome.stdout
    assert "2 ranks, 1 KiB" in (out / "speed.svg").read_text()
    assert "tiny" in (out / "targets.svg").read_text()


def test_a_file_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    outcome = run([*SUITE, "tiny", "--json", "no/such.json"], cwd=tmp_path)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "no/such.json" in outcome.stderr


def test_a_contender_that_exchanges_nothing_fails(tmp_path):
    program = f"""
        import contextlib, sys
        sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import cases
        from ranks import contenders, measure_speed

        contenders.CONTENDERS["lazy"] = lambda case, arrays: contextlib.nullcontext(lambda: None)
        measure_speed.time_one_turn(cases.CASES["tiny"].shrunk(), "lazy")
    """
    outcome = run_job(2, write_script(tmp_path, program))
    assert outcome.status
    assert "lazy: 256 wrong sums" in outcome.stderr


def test_ctrl_c_ends_the_job_of_a_case(tmp_path):
    rank = """
        import os, signal, sys, time, psvar

        psvar.init()
        if psvar.worker_id() == 0:
            os.kill(int(sys.argv[1]), signal.SIGINT)
        time.sleep(600)
    """
    job = [sys.executable, "-m", "psvar", "run", "-n", "2", str(write_script(tmp_path, rank))]
    suite = (
        "import limited, os, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"limited.run_limited([*{job}, str(os.getpid())], 600)"
    )
    outcome = run([sys.executable, "-c", suite], cwd=ROOT / "benchmarks")
    assert "KeyboardInterrupt" in outcome.stderr
    assert not outcome.survivors


@pytest.mark.thorough
def test_every_case_runs(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("mlxtend")
    assert " ran\n" in run([*SUITE, "--quick"], cwd=tmp_path, limit=1500).check().stdout
