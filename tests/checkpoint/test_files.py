"""What a checkpoint is on disk, and what happens when that is not as it should be."""

import errno
import json
import os
import shutil
import zlib

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from launching import ROOT
from numpy.testing import assert_array_equal

import psvar
from psvar import optim
from psvar._checkpoint import manifest
from psvar._data.dtypes import SUPPORTED

NAMES = [
    "a/b",
    "..",
    "../up",
    "/etc/x",
    "Größe 模型",
    "\ud800",
    "a\nb\0",
    "__metadata__",
    "x" * 300,
]


@pytest.fixture(autouse=True)
def _job(_no_settings_from_the_shell):
    psvar.init()
    yield
    psvar.shutdown()


@pytest.fixture
def saved(tmp_path):
    """A checkpoint of ones, in a job that has since moved on to twos."""
    variable = psvar.shared(np.ones(9), "W", optimizer=optim.SGD(1, momentum=0.5))
    table = psvar.table("E", (4, 2), init=1)
    psvar.save(tmp_path)
    variable.assign(np.full(9, 2))
    table.assign(range(4), np.full((4, 2), 2))
    return lambda: {*variable.pull(), *table.pull().flat}


def shard(folder):
    (path,) = folder.glob("*.safetensors")
    return path


def rewrite_manifest(folder, change):
    """With a checksum that matches, as docs/internals/checkpoint-format.md describes it."""
    fields = json.loads((folder / "manifest.json").read_text())
    del fields["crc32"]
    change(fields)
    head = json.dumps(fields)[:-1] + ", "
    (folder / "manifest.json").write_text(f'{head}"crc32": {zlib.crc32(head.encode())}}}')


def test_every_dtype_shape_and_name_comes_back(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {name: np.array([n]) for n, name in enumerate(NAMES)}
    for dtype in SUPPORTED:
        for shape in [(), (0, 3), (3, 5)]:
            value = rng.normal(size=shape) * (99 + 7j if "complex" in dtype else 99)
            arrays[f"{dtype}{shape}"] = np.array(value, getattr(ml_dtypes, dtype, dtype), order="F")
    arrays["special"] = np.array([np.inf, -np.inf, np.nan, -0.0])
    variables = [psvar.shared(array.copy("K"), name) for name, array in arrays.items()]
    extra = {"epoch": 3, "best": float("inf"), "tags": ["é", None], "crc32": 1}
    psvar.save(tmp_path / "new" / "folder", extra)
    for variable in variables:
        variable.assign(np.zeros_like(variable.value))

    assert psvar.load(tmp_path / "new" / "folder") == extra
    read = psvar.read_checkpoint(tmp_path / "new" / "folder")
    assert (list(read), read.extra) == (list(arrays), extra)
    for variable, (name, array) in zip(variables, arrays.items(), strict=True):
        for copy in (variable.value, read[name]):
            assert (copy.dtype, copy.shape, copy.tobytes()) == (
                array.dtype,
                array.shape,
                array.tobytes(),
            )
    assert len(list(tmp_path.rglob("*"))) == 4


def test_tables_of_many_blocks_come_back(tmp_path):
    keys = np.random.default_rng(0).integers(2**64, size=50_000, dtype=np.uint64)
    tables = [
        psvar.table(f"E{rows}", (rows, 3, 7), init=psvar.normal(1)) for rows in (None, 50_000, 0)
    ]
    tables += [psvar.table("unused", (None,), "int32")]
    tables[0].pull(keys)
    expected = [table.pull() for table in tables]
    psvar.save(tmp_path)
    tables[1].push(range(9), np.ones((9, 3, 7)))
    tables[3].push([5], [1])
    psvar.load(tmp_path)
    read = psvar.read_checkpoint(tmp_path)
    for table, rows in zip(tables, expected, strict=True):
        assert_array_equal(table.pull(), rows, strict=True)
        assert_array_equal(read[table.name], rows, strict=True)
        assert_array_equal(read.row_keys(table.name), table.keys())


def test_the_safetensors_package_reads_a_shard(saved, tmp_path):
    arrays = safetensors.numpy.load_file(shard(tmp_path))
    assert sorted(arrays) == ["0.state0", "0.values", "1.keys", "1.values"]
    assert_array_equal(arrays["1.values"], np.ones((4, 2), np.float32), strict=True)


def test_a_change_of_any_byte_is_refused_before_a_value_changes(saved, tmp_path):
    for path, stride in [(shard(tmp_path), 7), (tmp_path / "manifest.json", 23)]:
        whole = path.read_bytes()
        flipped = (
            whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]
            for at in range(0, len(whole) - 3, stride)
        )
        for damaged in [b"", whole[:-3], whole + b"0", *flipped]:
            path.write_bytes(damaged)
            with pytest.raises(psvar.CheckpointError, match=path.name):
                psvar.load(tmp_path)
        path.unlink()
        with pytest.raises(psvar.CheckpointError, match=f"{path.name} is missing"):
            psvar.load(tmp_path)
        path.write_bytes(whole)
    assert saved() == {2}
    psvar.load(tmp_path)
    assert saved() == {1}


def test_reading_touches_only_the_arrays_that_are_asked_for(saved, tmp_path):
    shard(tmp_path).write_bytes(shard(tmp_path).read_bytes()[:-1] + b"\1")
    read = psvar.read_checkpoint(tmp_path)
    assert "E" in read
    assert_array_equal(read["W"], 1)
    with pytest.raises(psvar.CheckpointError, match="table 'E' fails its checksum"):
        read["E"]
    with pytest.raises(KeyError, match="It has 'W', 'E'"):
        read["w"]


def first_array(fields):
    return fields["entries"][0]["pieces"][0]["arrays"]["values"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda fields: fields.update(version=4), "format version 4.*newer psvar"),
        (
            lambda fields: fields["files"][0].update(name="../x"),
            "'../x' is not the name of a shard",
        ),
        (lambda fields: first_array(fields).update(offset=10**6), "variable 'W'.*outside its file"),
        (
            lambda fields: fields["entries"][0].update(dtype="object"),
            "unknown kind, dtype or shape",
        ),
        (lambda fields: fields["entries"][0].update(pieces=[]), "do not make up its shape"),
        (lambda fields: fields.pop("step"), "a field is missing"),
    ],
)
def test_a_manifest_that_is_whole_but_wrong_is_refused(saved, tmp_path, change, cause):
    rewrite_manifest(tmp_path, change)
    for read in (psvar.load, psvar.read_checkpoint):
        with pytest.raises(psvar.CheckpointError, match=cause):
            read(tmp_path)


def test_a_manifest_past_the_limit_is_refused_unread_and_a_save_replaces_it(saved, tmp_path):
    os.truncate(tmp_path / "manifest.json", 1 << 40)  # sparse, and far more than the memory
    for read in (psvar.load, psvar.read_checkpoint):
        with pytest.raises(psvar.CheckpointError, match=r"json is too large.*256 MiB at most"):
            read(tmp_path)
    psvar.save(tmp_path)
    assert_array_equal(psvar.read_checkpoint(tmp_path)["W"], 2)


def test_a_save_replaces_a_manifest_that_is_nested_too_deeply_to_read(saved, tmp_path):
    (tmp_path / "manifest.json").write_text("[" * 200_000)
    psvar.save(tmp_path)
    assert_array_equal(psvar.read_checkpoint(tmp_path)["W"], 2)


def test_a_save_and_a_load_agree_on_the_limit(saved, tmp_path, monkeypatch):
    psvar.save(tmp_path, "x")  # The checksums' digits make the size vary by a few bytes.
    limit = (tmp_path / "manifest.json").stat().st_size + 20
    monkeypatch.setattr(manifest, "MAX_BYTES", limit)
    refused = 0
    for length in range(1, 50):
        try:
            psvar.save(tmp_path, "x" * length)
            newest = length
        except psvar.CheckpointError as error:
            assert "manifest would have" in str(error)
            refused += 1
        assert psvar.load(tmp_path) == "x" * newest
    assert 20 < refused < 40


def test_too_large_an_extra_is_refused_before_anything_is_written(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_BYTES", 10_000)
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("it has written"))
    with pytest.raises(psvar.CheckpointError, match="data in arrays"):
        psvar.save(tmp_path, "x" * 10_000)


def test_no_manifest_is_written_that_would_not_parse():
    with pytest.raises(psvar.CheckpointError, match="a step is no count"):
        manifest.dump(manifest.Manifest(-1, (), None, (), ()))


def test_a_shard_may_not_link_out_of_its_folder(saved, tmp_path, tmp_path_factory):
    path = shard(tmp_path)
    path.symlink_to(shutil.move(path, tmp_path_factory.mktemp("elsewhere")))
    with pytest.raises(psvar.CheckpointError, match="links out of its folder"):
        psvar.load(tmp_path)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: psvar.shared(np.zeros((3, 3)), "W"), r"'W' was saved as .*\(9,\).*\(3, 3\)"),
        (lambda: psvar.shared(np.zeros(9, np.float32), "W"), "'W' .*float64.*float32"),
        (lambda: psvar.table("E", (None, 2)), "'E' was saved as table .* as open table"),
    ],
)
def test_another_shape_dtype_or_kind_never_loads(saved, tmp_path, declare, cause):
    psvar.init()
    declare()
    with pytest.raises(psvar.CheckpointError, match=cause):
        psvar.load(tmp_path, strict=False)


def test_names_on_one_side_only_need_strict_false(saved, tmp_path):
    psvar.init()
    old, new = psvar.shared(np.zeros(9), "W"), psvar.shared(np.full(2, 5), "new")
    with pytest.raises(psvar.CheckpointError, match=r"not declared: 'E'.*checkpoint: 'new'"):
        psvar.load(tmp_path)
    new += 1
    psvar.load(tmp_path, strict=False)
    assert ({*old}, {*new}) == ({1}, {5})


def test_another_optimizer_needs_strict_false_and_starts_afresh(saved, tmp_path):
    psvar.init()
    variable = psvar.shared(np.zeros(9), "W", optimizer=optim.Adagrad(1))
    psvar.table("E", (4, 2))
    variable.push(grad=np.full(9, 100))
    with pytest.raises(psvar.CheckpointError, match=r"'W' was saved with .*SGD.*Adagrad"):
        psvar.load(tmp_path)
    psvar.load(tmp_path, strict=False)
    variable.push(grad=np.ones(9))
    np.testing.assert_allclose(variable.pull(), 0, atol=1e-9)


def test_saving_again_clears_its_own_files_and_no_others(saved, tmp_path):
    leftover = tmp_path / f"psvar-{'0' * 32}-00007.safetensors"
    theirs = ["model.safetensors", "psvar-notes.pending", "manifest.json.bak"]
    for path in [leftover, *(tmp_path / name for name in theirs)]:
        path.write_text("kept")
    before = set(tmp_path.glob("psvar-*.safetensors"))
    psvar.save(tmp_path)
    assert len(before) == 2
    assert not any(path.exists() for path in before)
    assert [(tmp_path / name).read_text() for name in theirs] == ["kept"] * 3
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize("content", ['{"name": "my app"}', "[]", "not JSON", ""])
def test_a_manifest_that_is_not_psvars_stays(tmp_path, content):
    (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(psvar.CheckpointError, match="not written by psvar"):
        psvar.save(tmp_path)
    with pytest.raises(psvar.CheckpointError, match="is a file"):
        psvar.save(tmp_path / "manifest.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_a_large_manifest_that_is_not_psvars_stays(tmp_path):
    (path := tmp_path / "manifest.json").touch()
    os.truncate(path, 1 << 40)
    with pytest.raises(psvar.CheckpointError, match="not written by psvar"):
        psvar.save(tmp_path)
    assert path.stat().st_size == 1 << 40


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_failed_save_removes_the_folders_that_it_made(saved, tmp_path, monkeypatch, failing):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    (mine := tmp_path / "mine").mkdir()
    monkeypatch.setattr(os, failing, fail)
    for path in (mine, mine / "new" / "deeper"):
        with pytest.raises(psvar.CheckpointError, match="No space left"):
            psvar.save(path)
        assert list(mine.iterdir()) == []


def test_a_folder_that_cannot_be_made_leaves_no_parent(tmp_path):
    with pytest.raises(psvar.CheckpointError, match="too long"):
        psvar.save(tmp_path / "new" / ("x" * 300))
    assert list(tmp_path.iterdir()) == []


def test_all_is_on_the_disk_before_the_switch_and_the_switch_before_the_old_files_go(
    saved, tmp_path, monkeypatch
):
    events = []

    def record(name, describe):
        shipped = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: (events.append(describe(*a)), shipped(*a))[1])

    record("fsync", lambda fd: f"flush {os.path.splitext(os.readlink(f'/dev/fd/{fd}'))[1]}")
    record("replace", lambda *_: "switch")
    record("unlink", lambda *_: "remove")
    psvar.save(tmp_path)
    folder = "flush "
    assert events[:5] == ["flush .safetensors", "flush .pending", folder, "switch", folder]
    assert events[5:] == ["remove"] * 2  # the old shard, and the lock


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda path: psvar.save(path, {"x": print}), "'extra/x' is a builtin"),
        (lambda path: psvar.save(None), "path=None"),
        (lambda path: psvar.resumable([], path, every=0), "every=0"),
        (lambda path: psvar.resumable([], path, seconds=-1), "seconds=-1"),
        (lambda path: psvar.resumable([], path, keep=0), "keep=0"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, call, cause):
    with pytest.raises(psvar.UsageError, match=cause):
        call(tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_extra_comes_back_as_it_was_from_valid_json(tmp_path):
    extra = {"label": {0: "cat"}, "shape": (2, 3), "odd": [np.nan, -np.inf, complex(np.nan, 1)]}
    extra |= {"arrays": [np.arange(3), np.array(["a"])], "long": [*range(99)], "l": (np.nan,) * 99}
    psvar.table("E", (None,), init=0.5)
    psvar.save(tmp_path, extra)
    json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert repr(psvar.load(tmp_path)) == repr(psvar.read_checkpoint(tmp_path).extra) == repr(extra)
    assert list(psvar.read_checkpoint(tmp_path)) == ["E"]


def test_a_strict_load_leaves_out_no_state_and_the_global_generators_alone(tmp_path):
    model = np.zeros(2)
    for _ in psvar.resumable(range(3), tmp_path / "loop", state={"m": model}, local={"l": [1]}):
        model += 1
        psvar.save(tmp_path / "best", state={"m": model}, local={"l": [2]})
    for path, own in ((tmp_path / "loop", [1]), (tmp_path / "best", [2])):
        with pytest.raises(psvar.CheckpointError, match="state but not given: 'm'"):
            psvar.load(path)
        psvar.load(path, strict=False)
        psvar.load(path, state={"m": (loaded := np.zeros(2))})
        np.random.seed(1)
        psvar.load(path, state={"m": model}, local={"l": (local := [])})
        assert (loaded.tolist(), local) == ([3, 3], own)
        assert np.random.rand() == np.random.RandomState(1).rand()


def test_a_fixed_table_loads_into_a_longer_one(tmp_path):
    psvar.table("E", (3,), init=1)
    psvar.save(tmp_path)
    for rows, strict in ((5, True), (2, False)):
        psvar.init()
        psvar.table("E", (rows,))
        with pytest.raises(psvar.CheckpointError, match="was saved as table of shape"):
            psvar.load(tmp_path, strict=strict)
    psvar.init()
    table = psvar.table("E", (5,), init=7)
    psvar.load(tmp_path, strict=False)
    assert table.pull().tolist() == [1, 1, 1, 7, 7]


def test_a_private_checkpoint_is_followed_by_private_ones(tmp_path):
    def write(total):
        psvar.init()
        psvar.shared(np.ones(1), "W")
        psvar.save(tmp_path / "best")
        list(psvar.resumable(range(total), tmp_path / "loop", every=1))
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    for path in write(1):
        path.chmod(0o600)
    assert {path.stat().st_mode & 0o777 for path in write(4)} == {0o600}


def test_the_checkpoint_of_format_version_1_opens_whole():
    """fixtures/make_checkpoint.py wrote it on 3 ranks. It must never be written again."""
    from fixtures.make_checkpoint import declare, read, train

    path = ROOT / "tests" / "fixtures" / "checkpoint-v1"
    model = declare()
    train(model, range(3))
    after_three = read(model)
    train(model, range(3, 5))
    after_five = read(model)

    psvar.init()
    model, saved = declare(), psvar.read_checkpoint(path)
    assert (psvar.load(path), saved.step) == ({"note": "version 1"}, 3)
    np.testing.assert_equal(dict(saved), read(model))
    train(model, range(3, 5))
    for arrays, expected in [(saved, after_three), (read(model), after_five)]:
        assert list(arrays) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(arrays[name], array, 1e-6, err_msg=name)
