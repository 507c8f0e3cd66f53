"""The click-through example: a run on real data, and the files that it reads."""

import importlib
import re
import shlex
import sys

import numpy as np
import pytest
from launching import ROOT, run
from packages import need
from sklearn.metrics import roc_auc_score

import psvar

pytestmark = pytest.mark.long

FOLDER = ROOT / "examples" / "click_through"
with pytest.MonkeyPatch.context() as patch:
    for folder in (ROOT / "examples", FOLDER):
        patch.syspath_prepend(folder)
    common, clicks_file = map(importlib.import_module, ["common", "clicks_file"])


@pytest.mark.one_mpi
def test_it_trains_is_killed_resumes_exports_and_serves_on_movielens(tmp_path):
    need("torch")
    prepare = ROOT / "benchmarks" / "applications.py", "clicks", "--prepare", "--data", tmp_path
    run([sys.executable, *prepare]).check()
    options = shlex.split("--bags genres words --max-rows 530 --evict lfu --batch 1024 --save")
    job = FOLDER / "click_through.py", tmp_path / "clicks.csv", *options, tmp_path / "model.npz"
    launch = sys.executable, "-m", "psvar", "run", "-n", 2, "--max-restarts", 1
    kill = "--checkpoints", tmp_path / "run", "--every", 20, "--kill-at", 50
    outcome = run([*launch, *job, *kill], env={"OMP_NUM_THREADS": "1"}, limit=240).check()
    assert re.search("the loop resumes after [24]0 iterations", outcome.stderr)
    assert "100,004 examples, 12 features, 4,395 rows" in outcome.stdout
    auc = float(re.search(r"held-out AUC ([\d.]+) with 2 workers", outcome.stdout)[1])
    assert auc > 0.76
    with np.load(tmp_path / "model.npz") as saved:
        assert saved["film.rows"].shape == (530, 8)
        assert psvar.hash_keys("Pulp Fiction (1994)") in saved["film.keys"]

    header, *lines = (tmp_path / "clicks.csv").read_text().splitlines()
    held_out = [lines[place] for place in common.split(len(lines), 0.2, 0)[1]]
    labels, features = zip(*(line.split(",", 1) for line in [header, *held_out]), strict=True)
    (tmp_path / "new.csv").write_text("\n".join(features))
    served = run([sys.executable, job[0], tmp_path / "new.csv", "--serve", job[-1]]).check()
    scores = np.float64(served.stdout.split())
    assert roc_auc_score(np.int64(labels[1:]), scores) == pytest.approx(auc, abs=1e-4)


def read(tmp_path, text, bags=("tags",)):
    (tmp_path / "clicks.csv").write_text(text)
    return clicks_file.read_clicks(tmp_path / "clicks.csv", bags=bags)


@pytest.mark.parametrize(
    "text",
    [
        'user,click,tags\n"Ann, B",1,a|b\n007,0,\nx,1,c\n',
        "Clicks, May\n\nuser;Click;tags;\nAnn, B; TRUE ;a | b;\n;;;\n007;no;;\n"
        "user;Click;tags\n\N{FULLWIDTH LATIN SMALL LETTER X};1,0;c|",
    ],
)
def test_ids_are_text_and_bags_may_be_empty(tmp_path, text):
    clicks = read(tmp_path, text)
    (users,), (tags, offsets) = clicks.take(np.array([2, 1, 0]))
    assert clicks.labels.tolist() == [1, 0, 1]
    assert users.tolist() == psvar.hash_keys(["x", "007", "Ann, B"]).tolist()
    assert (tags.tolist(), offsets.tolist()) == (psvar.hash_keys([*"cab"]).tolist(), [0, 1, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header with a column 'click'"),
        ("click,tags\n", "no examples"),
        ("click,user\n1,a\n", "no column 'tags'"),
        ("click,tags,Tags\n1,a,b\n", "a name of its own"),
        ("title\nclick,tags\n1,a\n2,b\n", "line 4: the label is '2'"),
        ("click,tags\n1,a,b\n", "line 2: 3 fields"),
        ('click,tags\n1,"a\n0,b\n', "line 3: unexpected end"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(common.InputError, match=message):
        read(tmp_path, text)
