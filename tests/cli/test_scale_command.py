import json
import re
import sys

import pytest
from command import PSVAR, psvar
from launching import run_in_cluster, write_script

from psvar._cli import display
from psvar._cli.errors import CommandError
from psvar._cli.scale import plot, workload
from psvar._cli.scale.results import as_table, compared, measure
from psvar._cli.time_limit import Ending


def ending_with(*reports, workers):
    keys = ("worker", "steps", "seconds", "wait_seconds")
    stats = [{"workers": workers, **dict(zip(keys, report, strict=True))} for report in reports]
    stdout = "".join(f"epoch 3 {{done}}[psvar stats] {json.dumps(one)}\n" for one in stats)
    return Ending(0, 99, stdout, "")


def test_the_built_in_workload_on_two_hosts(tmp_path):
    results, plot = tmp_path / "results.json", tmp_path / "results.png"
    outcome = run_in_cluster(
        f"{PSVAR} scale --hostfile $HOSTFILE --npernode 1,2 --json {results} --plot {plot} "
        "--fixed-work",
        hosts=2,
    ).check()
    rows = [line.split()[:4] for line in outcome.stdout.splitlines()[1:]]
    assert rows == [["1", "2", "2", "passed"], ["2", "4", "4", "passed"]]
    assert "[2/2] npernode 2" in outcome.stderr
    runs = json.loads(results.read_text())["runs"]
    for run in runs:
        assert run["speed_up"] == pytest.approx(runs[0]["seconds"] / run["seconds"])
        assert run["steps_per_second"] * run["seconds"] >= 0.999 * workload.STEPS * run["workers"]
        assert 0 <= run["waiting"] <= 1
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_built_in_workload_notices_a_lost_push(monkeypatch):
    def sync_that_loses_one(barrier=False):
        if barrier:
            shared[0].value[5] -= 5

    shared, share = [], workload.psvar.shared
    monkeypatch.setattr("psvar.shared", lambda *a, **k: shared.append(share(*a, **k)) or shared[0])
    monkeypatch.setattr("psvar.sync", sync_that_loses_one)
    monkeypatch.setattr(workload, "STEPS", 2)
    workload.psvar.init()
    try:
        with pytest.raises(SystemExit, match=r"1 of \d+ sums are wrong"):
            workload.train()
    finally:
        workload.psvar.shutdown()


def test_a_failed_setting_is_explained_and_the_others_still_run(tmp_path):
    write_script(
        tmp_path,
        """
        import sys, psvar
        psvar.init()
        if psvar.num_workers() == int(sys.argv[1]):
            raise ValueError("no data for this worker")
        psvar.step()
        print("trained as", psvar.worker_id())
        """,
    )
    outcome = psvar("scale", "--npernode", "2,3", "--servers", 1, "-m", "train", 1, cwd=tmp_path)
    rows = [line.split()[:4] for line in outcome.stdout.splitlines()[1:]]
    assert rows == [["2", "2", "-", "failed"], ["3", "3", "2", "passed"]]
    assert "ValueError: no data for this worker" in outcome.stderr
    assert sorted(re.findall(r"trained as (\d)", outcome.stderr)) == ["0", "1"]
    assert "\0" not in outcome.stderr
    assert "[psvar stats]" not in outcome.stderr
    assert outcome.status == 1


def test_a_setting_that_hangs_is_ended_on_every_host(tmp_path):
    script = write_script(
        tmp_path,
        """
        import signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
        """,
    )
    outcome = run_in_cluster(
        f"{PSVAR} scale --hostfile $HOSTFILE --npernode 1 --time-limit 2 {script}; echo status $?; "
        # The cluster has its own process ids, and ends what is left only after this.
        "while grep -qs 'runtime[/]script' /proc/[0-9]*/cmdline; do sleep 0.05; done",
        hosts=2,
        limit=60,
    ).check()
    assert "timed out" in outcome.stdout
    assert "status 1" in outcome.stdout


def test_the_figures():
    rows = compared(
        [
            measure(1, 1, Ending(1, 5, "", "boom")),
            measure(2, 2, ending_with((0, 100, 2.0, 0.2), (1, 100, 2.0, 0.2), workers=2)),
            measure(4, 4, ending_with(*[(i, 150, 4.0, 2.0) for i in range(4)], workers=4)),
        ]
    )
    expected = """
npernode  ranks  workers  result  seconds  steps/s  speed-up(steps/s)  efficiency  waiting
       1      1        -  failed        -        -                  -           -        -
       2      2        2  passed     2.00    100.0               1.00        100%      10%
       4      4        4  passed     4.00    150.0               1.50         75%      50%"""
    assert as_table(rows) == expected.lstrip()


def test_fixed_work_that_takes_twice_as_long_has_half_the_speed():
    runs = [
        measure(1, 2, ending_with(*[(i, 100, 2.0, 0) for i in range(2)], workers=2)),
        measure(3, 6, ending_with(*[(i, 100, 4.0, 0) for i in range(6)], workers=6)),
    ]
    rows = compared(runs, fixed_work=True)
    header, _, last = map(str.split, as_table(rows, fixed_work=True).splitlines())
    assert (header[6], last[6:8]) == ("speed-up(seconds)", ["0.50", "17%"])
    seconds, speed_up, _ = plot.draw(rows, "train.py", fixed_work=True).axes
    assert seconds.lines[0].get_xydata().tolist() == [[1, 2.0], [3, 4.0]]
    assert [list(line.get_ydata()) for line in speed_up.lines] == [[1, 0.5], [1, 3]]


def test_a_run_that_resumed_a_finished_one_has_not_passed():
    runs = [
        measure(1, 1, ending_with((0, 50, 2.0, 0), workers=1)),
        measure(2, 2, ending_with((0, 0, 0.5, 0), (1, 0, 0.5, 0), workers=2)),
    ]
    rows = compared(runs, fixed_work=True)
    assert [(row.result, row.speed_up) for row in rows] == [("passed", 1), ("failed", None)]
    assert compared(runs[1:], fixed_work=True)[0].speed_up == 1  # a script may have no steps


def test_the_jobs_of_one_script_are_added_up():
    row = measure(1, 1, ending_with((0, 10, 1.0, 0.0), (0, 30, 3.0, 1.0), workers=1))
    assert (row.seconds, row.steps_per_second, row.waiting) == (4.0, 10.0, 0.25)


@pytest.mark.parametrize(
    ("reports", "reason"), [([], "call psvar.init()"), ([(0, 1, 1.0, 0.0)], "only 1 of 2")]
)
def test_a_run_without_every_workers_figures_does_not_pass(reports, reason):
    row = measure(2, 2, ending_with(*reports, workers=2))
    assert row.result == "failed"
    assert reason in row.reason


def test_a_scripts_name_is_no_formula(tmp_path):
    rows = compared([measure(1, 1, ending_with((0, 50, 2.0, 0), workers=1))])
    plot.draw(rows, "a$_$b.py", fixed_work=False).savefig(tmp_path / "plot.svg")
    assert "a$_$b.py" in (tmp_path / "plot.svg").read_text().replace("\\", "")


def test_a_plot_without_matplotlib(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(CommandError, match="pip install matplotlib"):
        plot.check(tmp_path / "plot.png")


def test_progress_on_a_terminal_is_redrawn_and_then_erased(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    with display.progress("npernode 2", 1, 2, 60) as on_tick:
        on_tick(7.2)
    drawn = capsys.readouterr().err
    assert drawn.endswith("\r[######......] 2/2 npernode 2: 7 s of at most 60\x1b[K\r\x1b[K")
