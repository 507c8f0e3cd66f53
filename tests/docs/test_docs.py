"""Runs the manual's examples from the text of its pages, and fails if one has no test.

An example is a block of Python, or one line of a shell block. ```python is a whole script, whose
first line names its file. ```py is a fragment that a program in tests/docs completes, and ```text
is not code. Every rank costs half a second, so many shell lines run only with --thorough.
"""

import functools
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from launching import ROOT, is_open_mpi, run, run_in_cluster, run_job, write_script

import psvar
from psvar._cli.hosts.hostfile import read_hostfile

PROGRAMS = ROOT / "tests" / "docs"
FENCED = re.compile(r"^[ >]*(`{3,}|~{3,}) *(\w*)[^\n]*\n(.*?)(?:^[ >]*\1|\Z)", re.M | re.S)
thorough = pytest.mark.thorough


class Example(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}-{self.line}"


def examples_in(page, markdown):
    for match in FENCED.finditer(markdown):
        _, language, text = match.groups()
        first = markdown.count("\n", 0, match.start(3)) + 1
        if language == "sh":
            lines = enumerate(text.splitlines(), first)
            yield from (Example(page, number, "sh", line) for number, line in lines if line)
        elif language != "text":
            yield Example(page, first, language, text)


PAGES = {"README": (ROOT / "README.md").read_text()} | {
    str(page.relative_to(ROOT / "docs").with_suffix("")): page.read_text()
    for page in sorted((ROOT / "docs").rglob("*.md"))
}
EXAMPLES = [example for page, text in PAGES.items() for example in examples_in(page, text)]


def find(page, start="", language="sh", marks=()):
    """The examples that begin with `start`, as a test's parameters. There must be one at least."""
    found = [
        pytest.param(example, id=str(example), marks=marks)
        for example in EXAMPLES
        if (example.page, example.language) == (page, language) and example.text.startswith(start)
    ]
    gone = pytest.mark.skip(reason="the page has changed: see test_every_example_has_a_test")
    return found or [pytest.param(Example(page, 0, language, start), id=page, marks=gone)]


def runs(*groups):
    return pytest.mark.parametrize("example", [each for group in groups for each in group])


def test_every_example_has_a_test():
    tested = {
        parameter.values[0]
        for name, test in globals().items()
        if name.startswith("test_")
        for mark in getattr(test, "pytestmark", [])
        if mark.name == "parametrize" and mark.args[0] == "example"
        for parameter in mark.args[1]
    }
    commands = {(each.page, each.text.split()[-1]) for each in tested if each.language == "sh"}
    scripts = (each for each in EXAMPLES if each.language == "python")
    tested |= {each for each in scripts if (each.page, each.text.split()[1]) in commands}
    assert set(EXAMPLES) - tested == set(), "no test runs these"
    assert tested - set(EXAMPLES) == set(), "no page has these"


def test_no_kind_of_block_is_overlooked():
    markdown = "```text\nout\n```\n```sh\na\n\nb\n```\n```\nc\n```\n- x\n  ~~~bash\n  d\n  ~~~\n"
    found = [example[1:] for example in examples_in("page", markdown)]
    assert found == [(5, "sh", "a"), (7, "sh", "b"), (10, "", "c\n"), (14, "bash", "  d\n")]


# Python


def need(package):
    if not importlib.util.find_spec(package):  # An import would take seconds.
        pytest.importorskip(package)  # which skips, or fails in CI


def save_scripts(page, folder):
    """As the reader of that page would."""
    for each in EXAMPLES:
        if (each.page, each.language) == (page, "python"):
            (folder / re.match(r"# (\w+\.py)\n", each.text)[1]).write_text(each.text)
    return folder


def text_block(page, heading):
    """A ```text block that is input."""
    blocks = FENCED.finditer(PAGES[page].partition(f"## {heading}")[2])
    return next(match[3] for match in blocks if match[2] == "text")


@runs(find("README", language="python"))
def test_the_readmes_loop(example, tmp_path):
    outcome = run_job(2, write_script(tmp_path, example.text)).check()
    assert np.allclose(np.array(outcome.stdout.strip("[]\n").split(), float), [1.5] * 10, 1e-3)


@runs(find("reference/tables", language="python"))
def test_a_rule_of_ones_own(example, tmp_path):
    printed = run([sys.executable, "-c", example.text]).check().stdout
    assert printed.count("-0.3162") == 4  # 0.1 / √0.1


BLOCKS = {
    "torch": [
        *find("guide/pytorch-and-jax", "# train_torch.py", "python"),
        *find("guide/recommender", language="python"),
        *find("guide/recommender", language="py"),
        *find("guide/recommender", "psvar export"),
        *find("guide/speed", "optimizer", "py"),
        *find("reference/pytorch", language="py"),
    ],
    "jax": find("guide/pytorch-and-jax", "# train_jax.py", "python")
    + find("guide/speed", "handle", "py"),
}


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    @functools.cache
    def job(framework):
        need({"torch": "torch", "jax": "optax"}[framework])
        folder = save_scripts("guide/recommender", tmp_path_factory.mktemp(framework))
        blocks = {each.id: each.values[0].text for each in BLOCKS[framework]}
        (folder / "blocks.json").write_text(json.dumps(blocks))
        env = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        return run_job(2, PROGRAMS / f"{framework}_blocks.py", cwd=folder, env=env, limit=240)

    return job


@runs(*BLOCKS.values())
def test_a_block_passes_in_the_job_of_its_framework(example, job_of):
    [framework] = [name for name in BLOCKS if (example,) in (each.values for each in BLOCKS[name])]
    outcome = job_of(framework).check()
    assert outcome.stdout.count(f"passed: {example}\n") == 2, f"see {framework}_blocks.py"
    assert "psvar:" not in outcome.complaints
    assert "Warning" not in outcome.stderr


@pytest.mark.parametrize(
    ("module", "one_of_its_calls"),
    [("psvar", "Table.push"), ("psvar.optim", "Adam"), ("psvar.torch", "LocalSGD.step")],
)
def test_the_docstrings_name_the_arguments_and_their_examples_run(
    module, one_of_its_calls, tmp_path
):
    if module == "psvar.torch":
        need("torch")
    words = [sys.executable, PROGRAMS / "docstrings.py", module]
    outcome = run(words, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, limit=120).check()
    assert f"checked {one_of_its_calls}\n" in outcome.stdout
    assert outcome.complaints == ""


@runs(
    find("guide/examples", "psvar run -n 4 --observers", marks=thorough),
    find("guide/examples", "psvar run -n 4 examples/reinforcement", marks=thorough),
)
def test_the_reinforcement_examples_draw_their_returns(example, tmp_path):
    need("gymnasium")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert "mean return" in run(["sh", "-c", example.text], cwd=tmp_path).check().stdout
    assert (tmp_path / "returns.png").stat().st_size


# Launching


@pytest.fixture
def folder(tmp_path):
    """Stands for the top of a clone, with the reader's train.py and hostfile."""
    folder = tmp_path / "clone"
    folder.mkdir()
    for name in ("benchmarks", "examples", "tests"):
        (folder / name).symlink_to(ROOT / name)
    shutil.copy(PROGRAMS / "train.py", folder)
    (folder / "hosts").write_text("node1\n" * 3 + "node2\n" * 3)
    return folder


def shell(line, folder, **options):
    """Runs a line that must succeed: on a cluster, if it has a use for one."""
    if "hostfile hosts" in line:
        hosts = len(read_hostfile(folder / "hosts"))
        return run_in_cluster(line, hosts=hosts, cwd=folder, **options).check()
    return run(["sh", "-c", line], cwd=folder, **options).check()


def trained(workers, on_node2=0):
    """What train.py prints."""
    return f"{workers} workers, {on_node2} on node2: {3 * workers}\n"


def test_the_sample_hostfile(tmp_path):
    (tmp_path / "hosts").write_text(text_block("reference/launching", "Hostfiles"))
    assert [(host.name, host.slots, host.user) for host in read_hostfile(tmp_path / "hosts")] == [
        ("node1", 2, None),
        ("node2", 2, None),
        ("node3", 2, None),
        ("10.0.0.4", 2, "ada"),
    ]


def skip_if_for_the_other_mpi(line):
    named = line.rpartition("# ")[2]
    if {"Open MPI": True, "MPICH": False}[named] != is_open_mpi():
        pytest.skip(f"this line is for {named}")


@runs(find("reference/launching", "mpirun"), find("reference/failures"))
def test_plain_mpirun(example, folder):
    skip_if_for_the_other_mpi(example.text)
    assert shell(example.text, folder).stdout == trained(4, on_node2=2)


@thorough
@runs(find("guide/speed", "psvar run -n 3 --summary"))
def test_summary(example, folder):
    summary = shell(example.text, folder).stderr
    assert re.findall(r"^ +(\d) +\S+ +3 +\d+%", summary, re.M) == list("012"), summary


@runs(find("guide/speed", "psvar run -n 2 --trace"))
def test_trace(example, folder):
    shell(example.text, folder)
    events = json.loads((folder / "out.json").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event["name"] == "push total"}) == 2


@runs(find("guide/recipes", "psvar run -n 2 -m"))
def test_a_multiverso_script(example, folder):
    shutil.copy(PROGRAMS / "multiverso_train.py", folder / "old_script.py")
    assert shell(example.text, folder).stdout == "[3.0] ['--your-options']\n"


# The guide, whose commands run its own scripts


@pytest.fixture
def readers(example, tmp_path):
    """The folder of one who follows the example's page."""
    (tmp_path / "hosts").write_text(text_block("guide/numpy", "Use several hosts"))
    return save_scripts(example.page, tmp_path)


@runs(
    find("guide/numpy", "python"),
    find("guide/numpy", "psvar run -n"),
    find("guide/numpy", "psvar run --hostfile", marks=thorough),
)
def test_the_first_script_gives_the_loss_of_plain_numpy(example, readers):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(12_000, 20)), np.zeros(20)
    y = X @ rng.normal(size=20) + rng.normal(scale=0.1, size=len(X))
    with psvar.init():
        for rows in psvar.batches(len(X), 600, epochs=4):
            w -= 0.1 * X[rows].T @ (X[rows] @ w - y[rows]) / len(rows)
    outcome = shell(example.text, readers)
    assert outcome.stdout == f"loss {np.mean((X @ w - y) ** 2):.6f}\n"
    assert "psvar:" not in outcome.stderr


@thorough
@runs(find("guide/numpy", "psvar doctor"))
def test_the_hosts_pass_the_doctor(example, readers):
    assert "No problem found" in shell(example.text, readers).stdout


@thorough
@runs(find("guide/numpy", "psvar scale"))
def test_the_first_script_runs_at_every_scale(example, readers):
    rows = [row.split()[:4] for row in shell(example.text, readers).stdout.splitlines()[1:4]]
    assert rows == [[str(k), str(3 * k), str(3 * k), "passed"] for k in (1, 2, 4)]


PRINTED = {
    "pagerank.py": r"node 0 has rank 0\.0\d{5}\n",
    "counts.py": r"\[0 4\] 6\.0\n",
    "monte_carlo.py": r"pi is about 3\.15\n",
    "learner.py": r"(version \d+ scores \S+\n)*version 100 scores 1\.00\n",
    "train_sklearn.py": r"accuracy 0\.89\d\n",
}


@runs(
    find("guide/counts-and-graphs"),
    find("guide/simulations"),
    find("guide/recipes", "psvar run -n 2 train_sklearn.py"),
)
def test_a_script_prints_its_result_and_no_warning(example, readers):
    outcome = shell(example.text, readers)
    assert re.fullmatch(PRINTED[example.text.split()[-1]], outcome.stdout), outcome.stdout
    assert "psvar:" not in outcome.stderr
    assert "Warning" not in outcome.stderr


@runs(find("guide/long-runs", "psvar run"))
def test_a_long_run_goes_on_from_a_shorter_one_on_other_hosts(example, readers):
    script = readers / "long_run.py"
    whole = script.read_text()
    unbroken = run([sys.executable, "-c", whole.replace("run1", "other")], cwd=readers).check()
    run([sys.executable, "-c", whole.replace("epochs=4", "epochs=2")], cwd=readers).check()
    (readers / "hosts").write_text("node1\nnode2\n")
    outcome = shell(example.text, readers)
    assert "resumes after 40 iterations" in outcome.stderr
    assert outcome.stdout == unbroken.stdout
    assert outcome.stdout.startswith("80 steps")


@thorough
@runs(find("guide/pytorch-and-jax", "psvar run -n 2 train_"))
def test_a_frameworks_script_gives_the_loss_of_one_process(example, readers, tmp_path_factory):
    need("torch" if "torch" in example.text else "optax")
    elsewhere = save_scripts(example.page, tmp_path_factory.mktemp("alone"))
    alone = shell(example.text.replace("psvar run -n 2", "python"), elsewhere).stdout
    assert shell(example.text, readers).stdout == alone


@thorough
@runs(find("guide/pytorch-and-jax", "psvar run -n 2 --torch"))
def test_a_script_for_torchrun(example, readers):
    need("torch")
    shutil.copy(PROGRAMS / "ddp.py", readers)
    assert shell(example.text, readers).stdout == "2 2.0\n"


@thorough
@runs(find("guide/recommender", "psvar run"))
def test_the_recommender_trains(example, readers):
    need("torch")
    shell(example.text, readers)
    assert psvar.read_checkpoint(readers / "clicks").step == 80


@thorough
@runs(find("guide/recommender", "python"))
def test_the_recommender_serves_what_one_process_has_trained(example, readers):
    need("torch")
    [export] = find("guide/recommender", "psvar export")
    shell(f"python train_clicks.py && {export.values[0].text}", readers)
    likes, dislikes = json.loads(shell(example.text, readers).stdout)
    assert likes > 0.9 > 0.1 > dislikes


@thorough
@runs(find("guide/recipes", "# notebook.py", "python"))
def test_a_notebook_runs_a_job_on_ipyparallel(example, readers):
    pytest.importorskip("ipyparallel")
    printed = shell("python notebook.py", readers, env={"IPYTHONDIR": readers}).stdout
    assert "[array([2., 2.]), array([2., 2.])]" in printed


# Slurm


@pytest.fixture
def in_slurm(folder, tmp_path):
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin") or os.geteuid():
        pytest.skip("this needs root, and Slurm (Debian: slurm-wlm and libpmix-dev)")

    def run_beside_slurm(line, **options):
        words = [ROOT / "tests" / "cli" / "with_slurm", tmp_path, "sh", "-c", line]
        return run_in_cluster(shlex.join(map(str, words)), hosts=2, cwd=folder, **options)

    return run_beside_slurm


@thorough
@runs(find("reference/launching", "salloc"))
def test_salloc(example, in_slurm):
    assert in_slurm(example.text).check().stdout == trained(8, on_node2=4)


@runs(find("reference/launching", "srun"))
def test_srun_in_an_allocation(example, in_slurm):
    skip_if_for_the_other_mpi(example.text)
    outcome = in_slurm(f"salloc --nodes=2 {example.text}")
    if "can not load PMIx library" in outcome.stderr:
        pytest.skip("Slurm cannot load PMIx (Debian: libpmix-dev)")
    assert outcome.check().stdout == trained(2, on_node2=1)


def digits_accuracy(outcome):
    return float(re.search(r"held-out accuracy ([\d.]+)% with 4 workers", outcome.stdout)[1])


@thorough
@runs(find("reference/launching", "sbatch"))
def test_sbatch(example, folder, in_slurm):
    os.mkfifo(folder / "slurm-1.out")  # Reading it ends when the job does.
    assert digits_accuracy(in_slurm(f"set -e\n{example.text}\ncat slurm-1.out").check()) > 95


@thorough  # Slurm takes a minute to send the signal.
@runs(find("guide/long-runs", "#SBATCH"))
def test_slurm_warns_of_the_time_limit(example, folder, in_slurm):
    (folder / "job").write_text(f"#!/bin/sh\n{example.text}\nexec psvar run train.py\n")
    env = {"RESUME": 1, "STEPS": 1000, "SECONDS_PER_STEP": 0.5}
    outcome = in_slurm("sbatch --wait --nodes=2 --time=3 job", env=env, limit=170)
    output = (folder / "slurm-1.out").read_text()
    assert outcome.status == 75, outcome.output + output
    saved = psvar.read_checkpoint(folder / "run1")
    assert saved["total"] == 2 * saved.step > 0
    assert f"step-{saved.step:09}, as asked" in output


# The applications, on small files in which there is something to learn


def held_out_score(outcome, workers):
    return float(re.search(rf"held-out \w+ ([\d.]+) with {workers} workers", outcome.stdout)[1])


@thorough
@runs(find("guide/examples", "psvar run -n 4 examples/word2vec/word2vec.py"))
def test_word2vec(example, folder):
    rng = np.random.default_rng(0)
    lines = [[f"{topic}{n}" for n in rng.integers(20, size=10)] for topic in "ab" * 1000]
    (folder / "text.txt").write_text("".join(" ".join(line) + "\n" for line in lines))
    outcome = shell(example.text, folder)
    assert "with 4 workers" in outcome.stdout
    rows = np.loadtxt(folder / "vectors.txt", str, skiprows=1)
    assert rows.shape == (40, 101)
    topics, vectors = rows[:, 0].astype("U1"), rows[:, 1:].astype(float)
    vectors -= vectors.mean(axis=0)
    assert ((vectors @ vectors.T > 0) == (topics[:, None] == topics)).all()


@thorough
@runs(
    find("guide/examples", "psvar run -n 4 examples/matrix_factorization/matrix_factorization.py")
)
def test_matrix_factorization(example, folder):
    rows = [
        f"{user},{item},{1 + user % 2 + item % 3}\n" for user in range(30) for item in range(30)
    ]
    (folder / "ratings.csv").write_text("userId,movieId,rating\n" + "".join(rows))
    assert held_out_score(shell(example.text, folder), workers=4) < 0.5  # The mean gives 0.96.
    with np.load(folder / "factors.npz") as saved:
        assert len(saved["user_factors"]) == len(saved["item_factors"]) == 30


@thorough
@runs(find("guide/examples", "psvar run -n 4 examples/lda/lda.py"))
def test_lda(example, folder):
    lines = (" ".join(f"{topic}{n}" for n in range(10)) + "\n" for topic in "abcdefghij" * 20)
    (folder / "news.txt").write_text("".join(lines))
    assert "200 documents, 2,000 tokens, 100 words" in shell(example.text, folder).stdout
    assert (folder / "topics.png").exists()


@thorough
@runs(find("guide/examples", "psvar run -n 4 examples/pagerank/pagerank.py"))
def test_pagerank(example, folder):
    (folder / "edges.csv").write_text("source,target\na,b\nb,a\nc,c\n")
    printed = shell(example.text, folder).stdout
    assert "2 components" in printed and printed.count("0.333333") == 3


CLICK_THROUGH = [
    *find("guide/examples", "psvar run -n 2 examples/click_through"),
    *find("guide/examples", "python examples/click_through"),
]


@thorough
@runs(CLICK_THROUGH)
def test_click_through(example, folder):
    need("torch")
    training, serving = (each.values[0].text for each in CLICK_THROUGH)
    rows = [f"{n % 2},user {n},g{n % 2}|g{2 + n % 5},\n" for n in range(4000)]
    (folder / "clicks.csv").write_text("click,user,genres,words\n" + "".join(rows))
    assert held_out_score(shell(training, folder), workers=2) > 0.99
    chances = np.array(shell(serving, folder).stdout.split(), float)
    assert chances[1::2].mean() > chances[::2].mean()
    with np.load(folder / "model.npz") as saved:
        assert len(saved["user.keys"]) == 530


@thorough
@runs(find("guide/examples", "psvar run -n 4 examples/logistic_regression/logistic_regression.py"))
def test_logistic_regression(example, folder):
    days = ["1 1:1\n0 2:1\n", "1 3:1\n0 4:1\n", "1 1:1\n0 2:1\n1 3:1\n0 4:1\n"]
    for day, lines in enumerate(days, 1):
        (folder / f"day{day}.svm").write_text(lines * 100)
    assert held_out_score(shell(example.text, folder), workers=4) == 1
    with np.load(folder / "model.npz") as saved:
        signs = dict(zip(saved["indices"], np.sign(saved["weights"]), strict=True))
    assert signs == {1: 1, 2: -1, 3: 1, 4: -1}


@thorough
@runs(find("guide/examples", "psvar run -n 2 examples/fine_tuning"))
def test_fine_tuning(example, folder):
    need("transformers")
    (folder / "reviews.txt").write_text("__label__pos a fine film\n__label__neg a bore\n" * 40)
    assert "accuracy 100.0% with 2 workers" in shell(example.text, folder, limit=600).stdout
    assert (folder / "model" / "model.safetensors").exists()


# At full size


def need_the_dictionary():
    if not Path("/usr/share/dictd/gcide.dict.dz").exists():
        pytest.skip("this needs Debian's dict-gcide")


def need_a_cluster():
    run_in_cluster("true", hosts=1).check()  # which skips where there can be none


@thorough
@runs(find("internals/benchmarks", "python benchmarks/applications.py ratings flights"))
def test_the_scores_on_ratings_and_flights(example, folder):
    need_a_cluster()
    assert shell(example.text, folder, limit=1800).stdout.count(" met\n") == 8


@thorough
@runs(find("internals/benchmarks", "python benchmarks/applications.py clicks"))
def test_the_scores_on_clicks(example, folder):
    need_a_cluster()
    need("torch")
    assert shell(example.text, folder, limit=1800).stdout.count(" met\n") == 4


@thorough
@runs(find("internals/benchmarks", "python benchmarks/applications.py words"))
def test_the_scores_on_words(example, folder):
    need_a_cluster()
    need_the_dictionary()
    assert shell(example.text, folder, limit=3600).stdout.count(" met\n") == 4


@thorough
@runs(find("internals/benchmarks", "python benchmarks/applications.py --data data --prepare"))
def test_preparing_the_data(example, folder):
    need_the_dictionary()
    shell(example.text, folder, limit=300)
    lines = {path.name: path.read_bytes().count(b"\n") for path in (folder / "data").iterdir()}
    assert lines["movielens.csv"] == 1 + 100_004
    assert lines["flights-train.svm"] + lines["flights-test.svm"] == 327_346
    assert round(len((folder / "data" / "gcide.txt").read_bytes().split()), -5) == 4_300_000


@thorough
@runs(find("internals/benchmarks", "zcat"))
def test_unpacking_the_dictionary(example, folder):
    need_the_dictionary()
    shell(example.text, folder)
    assert (folder / "gcide.txt").stat().st_size > 10_000_000


@thorough
@runs(find("internals/benchmarks", "tests/testcluster"))
def test_diloco(example, folder):
    need("torch")
    need_a_cluster()
    need_the_dictionary()
    skip_if_for_the_other_mpi(example.text)
    [unpacking] = find("internals/benchmarks", "zcat")
    shell(unpacking.values[0].text, folder)
    outcome = shell(example.text, folder, limit=600)
    assert "110,336 weights" in outcome.stdout
    assert held_out_score(outcome, workers=3) == pytest.approx(2.551, abs=0.1)
    traffic = re.search(r"([\d,]+) bytes pushed, ([\d,]+) sent between hosts", outcome.stdout)
    assert [round(int(n.replace(",", "")) / 1e6, 1) for n in traffic.groups()] == [26.5, 35.3]


# Installing

INSTALL = "python3 -m venv .venv && . .venv/bin/activate && pip install -e "


@thorough  # pip fetches the dependencies from its index.
@runs(find("README", INSTALL + '".[mpich,examples]"'))
def test_installing_and_training(example, tmp_path):
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=leftovers)
    try:
        assert digits_accuracy(shell(example.text, clone, limit=900)) > 95
    finally:
        shutil.rmtree(clone)  # Hundreds of megabytes.


@runs(find("README", INSTALL + '".[mpich,test]"'))
def test_the_test_command_is_left_to_ci(example):
    """Does not run the line, which would run this test. .ci/run does: it must pick this one."""
    picking = re.search(r'bash -c "\$\((grep .* README\.md) ', (ROOT / ".ci" / "run").read_text())
    assert shell(picking[1], ROOT).stdout == example.text + "\n"
