"""The benchmarks run, and refuse a wrong sum. Their figures are not tested."""

import inspect
import json
import os
import re
import sys
import textwrap

import pytest
from launching import ROOT, run, run_job, write_script

import psvar

pytestmark = pytest.mark.one_mpi
BENCHMARKS = ROOT / "benchmarks"
SUITE = [sys.executable, BENCHMARKS / "run.py"]


def in_benchmarks(folder, program):
    path = f"import sys; sys.path.insert(0, {str(BENCHMARKS)!r})\n"
    return write_script(folder, path + textwrap.dedent(program))


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    """A case that lacks a package, one whose job fails, and one that runs."""
    folder = tmp_path_factory.mktemp("benchmarks")
    customized = """
        import sys
        sys.modules["torch"] = sys.modules["ranks.measure_tracing"] = None
    """
    (folder / "sitecustomize.py").write_text(textwrap.dedent(customized))
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    names = ["rows-zipf", "tracing", "sync-2-1KiB"]
    outcome = run([*SUITE, "--quick", *names], cwd=folder, env={"PYTHONPATH": path})
    return outcome, folder / "benchmark-results"


def test_a_run_goes_on_after_a_case_that_is_skipped_or_fails(short_run):
    outcome, out = short_run
    cases = json.loads((out / "results.json").read_text())["cases"]
    assert [case["verdict"] for case in cases] == ["SKIPPED", "FAILED", "ran"]
    assert outcome.status == 1
    assert "pip install torch" in outcome.stdout


def test_a_run_writes_its_report_the_docs_tables_and_plots(short_run):
    outcome, out = short_run
    case = json.loads((out / "results.json").read_text())["cases"][-1]
    times = {name: time for name, (time,) in case["seconds_by_turn"].items()}
    assert {"psvar", "flat", "two-level"} <= set(times)
    ours = times.pop("psvar")
    assert case["figure"] == pytest.approx(min(times.values()) / ours)
    assert 0 <= case["stolen_share"] < 1
    assert f"{case['figure']:.2f}×" in outcome.stdout
    assert outcome.stdout.startswith((out / "report.txt").read_text())
    assert "\n| 2 ranks | 1 KiB | " in (out / "tables.md").read_text()
    assert "2 ranks, 1 KiB" in (out / "speed.svg").read_text()
    assert "sync-2-1KiB" in (out / "targets.svg").read_text()


def test_publishing_replaces_whole_tables_of_real_runs_only(tmp_path):
    def publish(*cases, quick=False):
        (tmp_path / "results.json").write_text(json.dumps({"quick": quick, "cases": cases}))
        command = [sys.executable, BENCHMARKS / "publish.py", "results.json", "--docs", "."]
        return run(command, cwd=tmp_path).status, page.read_text()

    def pull(name, servers, milliseconds):
        return {"name": name, "servers": servers, "figure": milliseconds, "high_seconds": 0.004}

    page, empty = tmp_path / "performance.md", "Before.\n\nTABLE pulls\n\nAfter.\n"
    page.write_text(empty)
    busy, dedicated = pull("pull-busy", None, 1.5), pull("pull-dedicated", 1, 0.25)
    assert publish(busy, dedicated, quick=True) == (2, empty)
    assert publish(busy) == (0, empty)
    filled = (
        "Before.\n\n| Who answers | Mean | 95% within |\n| --- | --- | --- |\n"
        "| That worker's service thread | 1.50 ms | 4.00 ms |\n"
        "| A dedicated server | 250 µs | 4.00 ms |\n\nAfter.\n"
    )
    assert publish(busy, dedicated) == (0, filled)
    assert publish({**busy, "figure": 2.5}, dedicated) == (0, filled.replace("1.50", "2.50"))


def test_the_docs_have_one_place_for_each_group(tmp_path):
    program = """
        import publish

        page = (publish.DOCS / "performance.md").read_text()
        print({len(publish.place_of(group).findall(page)) for group in publish.GROUPS})
    """
    assert run([sys.executable, in_benchmarks(tmp_path, program)]).check().stdout == "{1}\n"


@pytest.mark.parametrize("arguments", [["sync", "--json", "no/such.json"], ["no-such-case"]])
def test_a_bad_argument_is_refused_before_the_run(arguments, tmp_path):
    outcome = run([*SUITE, *arguments], cwd=tmp_path)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert arguments[-1] in outcome.stderr


def test_a_contender_that_exchanges_nothing_fails(tmp_path):
    program = """
        import contextlib
        import cases
        from ranks import measure_speed, model

        arrays = model.AveragedModel(cases.GROUPS["sync"][0])
        measure_speed.time_averaging(arrays, 3, "lazy", contextlib.nullcontext(lambda: None))
    """
    outcome = run_job(2, in_benchmarks(tmp_path, program))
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
    outcome = run([sys.executable, "-c", suite], cwd=BENCHMARKS)
    assert "KeyboardInterrupt" in outcome.stderr
    assert not outcome.survivors


@pytest.mark.thorough
def test_every_case_runs(tmp_path):
    pytest.importorskip("torch")
    assert " ran" in run([*SUITE, "--quick"], cwd=tmp_path, limit=1500).check().stdout


def test_the_gpu_benchmark_runs_each_contender(tmp_path):
    pytest.importorskip("transformers")
    words = ["--quick", "--models", "resnet50", "--workers", 2]
    outcome = run([sys.executable, BENCHMARKS / "gpu.py", *words], cwd=tmp_path, limit=400).check()
    counts = {"share": 2, "DDP on psvar": 2, "DDP on gloo": 1, "pinned Allreduce": 1}
    assert {name: outcome.stdout.count(f"  {name} ") for name in counts} == counts


def test_every_public_call_is_timed(tmp_path):
    words = ["loop", "numpy", "tables", "job", "--quick", "--hosts", 1]
    output = run([sys.executable, BENCHMARKS / "calls.py", *words], cwd=tmp_path).check().stdout
    classes = psvar.SharedVariable, psvar.Table, psvar.Prefetch
    calls = [*(getattr(psvar, name) for name in psvar.__all__)]
    calls += [each for kind in classes for name, each in vars(kind).items() if name[0] != "_"]
    untimed = {call.__name__ for call in calls if inspect.isroutine(call)}
    untimed -= set(re.findall(r"\w+", output))
    assert untimed == {"resumable", "workers_left"}  # in the real loop, and only for observers


@pytest.mark.thorough
def test_the_benchmark_of_calls_runs_on_one_host_and_on_two(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    command = [sys.executable, BENCHMARKS / "calls.py", "--quick"]
    output = run(command, cwd=tmp_path, limit=400).check().stdout
    assert output.count(" fully_shard step ") == output.count("  average jax 1 KiB ") == 2


@pytest.mark.thorough
def test_the_benchmark_of_rows_on_a_gpu_gets_the_loss_of_torch(tmp_path):
    pytest.importorskip("torch")
    run([sys.executable, BENCHMARKS / "gpu_rows.py", "--quick"], cwd=tmp_path, limit=120).check()
