"""`psvar inspect` and `psvar export`."""

import os
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy
from launching import ROOT, run, run_job, write_script
from numpy.testing import assert_array_equal, assert_equal

import psvar
from psvar._checkpoint import table_rows
from psvar._cli.main import _parser

FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"
LOOP_FIXTURE = FIXTURE.with_name("checkpoint-v2")
LOADERS = {".npz": np.load, ".safetensors": safetensors.numpy.load_file}


def command(*words):
    args = _parser().parse_args(list(map(str, words)))
    return args.execute(args)


def test_inspect_lists_and_verifies_with_no_mpi(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('there is no MPI here')")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    inspect = [sys.executable, "-m", "psvar", "inspect", "--verify"]
    lines = run([*inspect, FIXTURE], env=env).check().stdout.splitlines()
    assert "step 3" in lines[0]
    assert " ".join(lines[3].split()) == "layer/W variable (4, 15) float64 480 B Adam"
    assert lines[-1] == "All checksums match."

    outcome = run([*inspect, tmp_path], env=env)
    assert outcome.status == 2
    assert outcome.stderr == f"psvar inspect: error: {tmp_path}/manifest.json is missing.\n"


def test_inspect_finds_damage_only_when_asked_to(tmp_path):
    save_numbered(tmp_path, "counter")
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert command("inspect", tmp_path) == 0
    with pytest.raises(psvar.CheckpointError, match="'counter' fails its checksum"):
        command("inspect", tmp_path, "--verify")


@pytest.mark.parametrize(("suffix", "load"), LOADERS.items())
def test_export_writes_one_file_that_other_tools_read(tmp_path, suffix, load):
    out, saved = tmp_path / f"model{suffix}", psvar.read_checkpoint(FIXTURE)
    expected = {**saved, "open.keys": saved.row_keys("open")}
    if suffix == ".safetensors":
        expected["phase"] = expected["phase"].view(np.float32).reshape(2, 2)
    command("export", FIXTURE, out)
    np.testing.assert_equal(dict(load(out)), expected)

    with pytest.raises(psvar.CheckpointError, match="exists"):
        command("export", FIXTURE, out, "b")
    command("export", FIXTURE, out, "b", "--force")
    assert list(load(out)) == ["b"]
    assert list(tmp_path.iterdir()) == [out]


def save_numbered(folder, *names):
    with psvar.init():
        for number, name in enumerate(names):
            psvar.shared(np.array([number]), name)
        psvar.save(folder)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.npy", "a"], "would read 'a' in place of 'a.npy'"),
        (["é" * 2**15], "too long"),
        *(([name], "path outside") for name in ["/c", "../d", "e/../../f", "..\\g", "C:h"]),
    ],
    ids=lambda names: names[0][:9] if isinstance(names, list) else "",
)
def test_names_that_an_npz_file_cannot_hold_go_to_safetensors(tmp_path, names, cause):
    save_numbered(saved := tmp_path / "saved", *names)
    with pytest.raises(psvar.CheckpointError, match=cause):
        command("export", saved, tmp_path / "model.npz")
    assert list(tmp_path.iterdir()) == [saved]
    command("export", saved, out := tmp_path / "model.safetensors")
    assert safetensors.numpy.load_file(out) == {name: n for n, name in enumerate(names)}


def test_awkward_names_come_back_from_an_npz_file(tmp_path):
    names = ["a.npy", "a.npy.npy.npy", "b/", "b", "..", "file", "Größe 模型", "e\\f", "e/f"]
    save_numbered(tmp_path, *names)
    command("export", tmp_path, out := tmp_path / "model.npz")
    with np.load(out) as archive:
        assert dict(archive) == {name: n for n, name in enumerate(names)}


def test_an_exported_safetensors_file_names_its_format(tmp_path):
    command("export", FIXTURE, out := tmp_path / "model.safetensors")
    with safetensors.safe_open(out, "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_inspect_and_export_reach_the_state(tmp_path, capsys):
    command("inspect", LOOP_FIXTURE, "--verify")
    listing = capsys.readouterr().out
    assert 'state: ["model", "counter"]' in listing
    assert "state:model/w" in listing
    command("export", LOOP_FIXTURE, out := tmp_path / "all.npz")
    assert set(np.load(out)) == {"W", "E", "E.keys", "state:model/w", "state:model/at/y"}
    command("export", LOOP_FIXTURE, out, "--state", "model", "--force")
    assert_array_equal(np.load(out)["w"], [3, 3])
    with pytest.raises(psvar.CheckpointError, match="It has 'model', 'counter'"):
        command("export", LOOP_FIXTURE, out, "--state", "modle")


def test_a_plain_torch_model_loads_an_exported_one_with_its_tables(tmp_path):
    torch = pytest.importorskip("torch")
    load_file = pytest.importorskip("safetensors.torch").load_file
    nn, ids = torch.nn, torch.tensor([[0, 2], [3, 4]])

    def outputs(model):
        return model["head"](model["words"](ids).sum(1) + model["tags"](ids))

    def over_tables(rows):
        options = {"optimizer": psvar.optim.Adagrad(1), "init": psvar.normal(1)}
        words = psvar.torch.Embedding(rows, 3, "words", padding_idx=2, **options)
        tags = psvar.torch.EmbeddingBag(rows, 3, "tags", **options)
        return nn.ModuleDict({"words": words, "tags": tags, "head": nn.Linear(3, 1)})

    def exported(rows):
        with psvar.init():
            outputs(model := over_tables(rows)).sum().backward()
            psvar.sync()
            psvar.save(tmp_path / "saved", state={"model": model})
            out = tmp_path / f"{rows}.safetensors"
            command("export", tmp_path / "saved", out, "--state", "model")
            with torch.no_grad():
                return load_file(out), outputs(model)

    state, right = exported(5)
    modules = {"words": nn.Embedding(5, 3, 2), "tags": nn.EmbeddingBag(5, 3)}
    (plain := nn.ModuleDict({**modules, "head": nn.Linear(3, 1)})).load_state_dict(state)
    torch.testing.assert_close(outputs(plain), right)

    state, right = exported(None)
    assert state["tags.keys"].tolist() == [0, 2, 3, 4]
    state["tags.weight"] += 1
    with psvar.init(), torch.no_grad():
        (again := over_tables(None)).load_state_dict(state)
        torch.testing.assert_close(outputs(again), right + again["head"].weight.sum())


def test_a_private_export_stays_private(tmp_path):
    (out := tmp_path / "model.npz").touch(0o600)
    command("export", FIXTURE, out, "--force")
    assert (out.stat().st_mode & 0o777, np.load(out)["count"]) == (0o600, 13)


def test_a_damaged_checkpoint_leaves_the_earlier_export(tmp_path):
    saved = shutil.copytree(FIXTURE, tmp_path / "saved")
    for path in saved.glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"\1")
    (out := tmp_path / "model.npz").write_text("earlier")
    with pytest.raises(psvar.CheckpointError, match="fails its checksum"):
        command("export", saved, out, "--force")
    assert (out.read_text(), {*tmp_path.iterdir()}) == ("earlier", {saved, out})


def test_tables_of_many_servers_and_blocks_come_out_in_order(tmp_path, monkeypatch):
    script = write_script(
        tmp_path,
        """
        import sys, numpy as np, psvar
        psvar.init()
        keys = np.random.default_rng(0).integers(-2**63, 2**63, 3000)
        chosen = {"hashed": keys, "rising": range(3000), "falling": range(3000, 0, -1), "none": []}
        tables = {name: psvar.table(name, (None, 2, 3), init=psvar.normal(1)) for name in chosen}
        for name, table in tables.items():
            table.pull(chosen[name])
        for name, shape in {"fixed": (3001,), "wide": (5, 3000), "empty": (0, 2)}.items():
            tables[name] = psvar.table(name, shape, "bfloat16", init=psvar.normal(1))
        psvar.save(sys.argv[1])
        rows = {name: table.pull().astype("float32") for name, table in tables.items()}
        rows |= {f"{name}.keys": tables[name].keys() for name in chosen}
        if psvar.worker_id() == 0:
            np.savez(sys.argv[2], **rows)
        """,
    )
    run_job(3, script, saved := tmp_path / "saved", tmp_path / "right.npz").check()
    right = dict(np.load(tmp_path / "right.npz"))
    monkeypatch.setattr(table_rows, "_SORT_BYTES", 5000)
    command("export", saved, out := tmp_path / "model.npz")
    assert_equal(dict(np.load(out)), right)
    read = psvar.read_checkpoint(saved)
    assert_equal({n: read[n].astype("f4") for n in read}, {n: right[n] for n in read})


MEASURE = """
import resource, sys
import psvar
from psvar._cli.main import main

status = dict(line.split(":") for line in open("/proc/self/status"))
limit = (int(status["VmData"].split()[0]) << 10) + (int(sys.argv[2]) << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
assert psvar.read_checkpoint(sys.argv[1]).pull("E", range(0, 999_999, 99)).min() == 1
sys.exit(main(["export", sys.argv[1], sys.argv[3]]))
"""


@pytest.mark.parametrize(
    ("is_open", "mebibytes", "suffix"),
    [
        (True, 256, ".npz"),
        (False, 256, ".safetensors"),
        pytest.param(True, 2048, ".safetensors", marks=pytest.mark.thorough),
        pytest.param(False, 2048, ".npz", marks=pytest.mark.thorough),
    ],
)
def test_export_and_pull_need_less_memory_than_the_table(tmp_path, is_open, mebibytes, suffix):
    rows, saved, out = mebibytes << 12, tmp_path / "saved", tmp_path / f"model{suffix}"
    with psvar.init():
        table = psvar.table("E", (None if is_open else rows, 64), init=1)
        for some in np.array_split(np.random.default_rng(0).permutation(rows), 64) * is_open:
            table.pull(some)
        psvar.save(saved)
    run([sys.executable, "-c", MEASURE, saved, 160, out]).check()
    assert out.stat().st_size > mebibytes << 20
    shutil.rmtree(tmp_path)
