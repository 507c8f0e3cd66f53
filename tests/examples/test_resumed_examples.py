"""Each example goes on from the middle of its run, on another number of workers."""

import itertools
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from launching import PROGRAMS, run_job
from packages import need

import psvar

pytestmark = [pytest.mark.long, pytest.mark.one_mpi]

COMMANDS = {
    "numpy": [
        "digits/digits.py --epochs 2 --every 10",
        "digits/jax_digits.py --epochs 2 --every 10",
        "matrix_factorization/matrix_factorization.py table.csv --epochs 2 --batch 99 --every 5",
        "logistic_regression/logistic_regression.py lines.svm --epochs 2 --batch 99 --every 5",
        "word2vec/word2vec.py text.txt --epochs 2 --batch 300 --sample 0.01 --every 5",
        "lda/lda.py text.txt --epochs 2 --batch 99 --max-share 1 --every 5",
        "reinforcement/evolution_strategies.py --generations 3 --pairs 4 --every 2",
    ],
    "torch": [
        "digits/torch_digits.py --epochs 2 --every 10",
        "click_through/click_through.py table.csv --epochs 2 --batch 99 --every 5",
        "diloco/torch_diloco.py text.txt --steps 110 --every 10 --layers 1 --head-width 2",
    ],
}
DEPEND_ON_THE_WORKERS = {"word2vec", "torch_diloco"}  # by their noise words, and their local steps


def write_inputs(folder):
    rows = np.random.default_rng(0).integers([20, 30, 5, 2], size=(1000, 4))
    np.savetxt(folder / "table.csv", rows, "%d", ",", header="user,item,rating,click", comments="")
    np.savetxt(folder / "lines.svm", rows[:, [3, 0, 1]], "%d %d:1 1%02d:1")
    np.savetxt(folder / "text.txt", rows, "w%d")


def samples_by_step(folder, name, run):
    workers = [pickle.loads(path.read_bytes()) for path in folder.glob(f"{name}-{run}-*")]
    return [sorted(itertools.chain(*parts)) for parts in zip(*workers, strict=True)]


def model_in(folder):
    saved = psvar.read_checkpoint(folder)
    return {name: saved[name] for name in saved if not name.startswith("worker")}


@pytest.mark.parametrize("kind", COMMANDS)
@pytest.mark.parametrize(
    ("before", "after"), [(1, 2), pytest.param(3, 2, marks=pytest.mark.thorough)]
)
def test_it_sees_the_samples_and_gives_the_model_of_an_unbroken_run(tmp_path, kind, before, after):
    need("torch" if kind == "torch" else "jax")
    write_inputs(tmp_path)
    program, names = (
        PROGRAMS / "example_resumes.py",
        [Path(c.split()[0]).stem for c in COMMANDS[kind]],
    )
    run_job(before, program, tmp_path, "unbroken", *COMMANDS[kind], limit=300).check()
    models, done = {name: model_in(tmp_path / name) for name in names}, {}
    for name in names:
        for later in sorted((tmp_path / name).glob("step-*"))[1:]:
            shutil.rmtree(later)
        done[name] = psvar.read_checkpoint(tmp_path / name).step

    run_job(after, program, tmp_path, "resumed", *COMMANDS[kind], limit=300).check()
    for name in names:
        rest = samples_by_step(tmp_path, name, "unbroken")[done[name] :]
        assert rest, name
        assert samples_by_step(tmp_path, name, "resumed") == rest, name
        resumed = model_in(tmp_path / name)
        for key, array in () if name in DEPEND_ON_THE_WORKERS else models[name].items():
            np.testing.assert_allclose(resumed[key], array, atol=1e-3, err_msg=f"{name}: {key}")
