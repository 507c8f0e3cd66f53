"""A loop's saves write only the rows that have changed, and each folder is whole by itself."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from launching import PROGRAMS, ROOT, run
from numpy.testing import assert_array_equal
from programs import patched_saves

import psvar
from psvar._checkpoint import export, folder, lock, manifest, reader, saving, shard_files, source

ROWS, WIDTH = 20_000, 32
TABLE_BYTES = ROWS * WIDTH * 4


@pytest.fixture(autouse=True)
def _job(_no_settings_from_the_shell, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with psvar.init():
        yield


def step_folder(path, step):
    return path / f"step-{step:09}"


def files_in(path):
    return {file.stat().st_ino: file.stat().st_size for file in path.rglob("*.*")}


def patches_of(path, name="E"):
    return len(reader.open_newest(path).entry(name).pieces[0].patches)


def everything_in(path):
    """Of a save by hand: every array of every table, in the order of the keys."""
    source, found = reader.open_newest(path).source, {}
    for entry, piece, are_candidates in (each for pieces in source.pieces for each in pieces):
        data = np.fromfile(path / source.manifest.files[piece.file].name, np.uint8)
        arrays = {role: data[at : at + n] for role, (at, n, _) in piece.arrays.items()}
        order = arrays["keys"].view(np.int64).argsort()
        for role, array in arrays.items():
            found[entry.name, are_candidates, role] = array.reshape(piece.size, -1)[order].tobytes()
    return found


def push_some(table, rng, share=0.01):
    rows = rng.choice(ROWS, int(share * ROWS), replace=False)
    table.push(rows, rng.random((len(rows), WIDTH)))
    psvar.sync()


@pytest.mark.parametrize("is_behind", [False, True])
def test_every_reader_gets_from_patches_what_a_whole_save_gives(tmp_path, monkeypatch, is_behind):
    monkeypatch.setattr(shard_files, "_LEAST_BYTES_APART", 0)
    monkeypatch.setattr(source, "_WINDOW", 1100 if is_behind else 1 << 16)
    monkeypatch.setattr(saving, "_LEAST_BYTES_BEHIND", 0 if is_behind else 2**62)
    rng, adam, start = np.random.default_rng(0), psvar.optim.Adam(0.1), psvar.normal(1)
    tables = {
        "fixed": psvar.table("fixed", (3000, 4), init=start, optimizer=adam),
        "twin": psvar.table("twin", (3000, 4), init=start),
        "other twin": psvar.table("other twin", (2000, 4), init=start),
        "open": psvar.table("open", (None, 4), init=start, optimizer=adam),
        "lru": psvar.table("lru", (None, 4), init=start, max_rows=1500),
        "lfu": psvar.table("lfu", (None, 4), max_rows=1500, evict="lfu", min_count=2),
    }
    for table in [*tables.values()] * 2:
        table.push(range(2000), np.ones((2000, 4)))
        psvar.sync()
    tables["lfu"].push(range(5000, 6000), np.ones((1000, 4)))
    for step in psvar.resumable(range(8), tmp_path / "loop", every=1, keep=99):
        for table in tables.values():
            is_open = table.shape[0] is None
            keys = rng.choice(2400 if is_open else 2000, 30, replace=False)
            if step == 3:
                table.assign(keys, rng.random((30, 4)))
            elif step in (2, 5) and is_open:
                table.delete(keys)
            elif step == 4 and is_open:
                table.pull(keys + 10_000)  # which may make rows
            elif step == 1 and not table.name.startswith(("fixed", "open")):
                table.put(keys[:10], rng.random((10, 2)), columns=slice(1, 3))
                table.push_at(keys[10:], keys[10:] % 4, rng.random(20))
                table.push(keys[:0] if is_open else slice(70, 90), 1, columns=slice(2))
            elif step == 7 and table.name == "twin":
                for _, values in table.local(write=True):
                    values += 1
            elif step != 6 and "twin" not in table.name:
                table.push(keys, rng.random((30, 4)))
        twins = [tables["twin"], tables["other twin"]]
        psvar.push_many([(twin, rng.choice(2000, 9), rng.random((9, 4))) for twin in twins])
        psvar.sync()
        psvar.save(tmp_path / f"whole{step + 1}")
    assert min(patches_of(step_folder(tmp_path / "loop", 7), name) for name in tables) >= 4
    assert reader.open_newest(tmp_path / "loop").entry("lfu").candidates[0].patches
    for step in range(1, 9):
        alone = shutil.copytree(step_folder(tmp_path / "loop", step), tmp_path / f"alone{step}")
        patched, whole = map(psvar.read_checkpoint, (alone, tmp_path / f"whole{step}"))
        export.export(patched._reader, export.by_name(patched._reader, ()), alone / "a.npz", False)
        exported = np.load(alone / "a.npz")
        for name, table in tables.items():
            assert_array_equal(patched.row_keys(name), whole.row_keys(name))
            assert_array_equal(patched[name], whole[name])
            assert_array_equal(exported[name], whole[name])
            keys = np.arange(table.shape[0] or 2500)
            assert_array_equal(patched.pull(name, keys), whole.pull(name, keys))
        psvar.load(alone, strict=False)
        psvar.save(tmp_path / "again")
        assert everything_in(tmp_path / "again") == everything_in(tmp_path / f"whole{step}")


@pytest.mark.parametrize(("share", "saves"), [(0.01, 45), (0.3, 5), (1, 3)])
def test_a_save_writes_what_has_changed_and_the_disk_stays_bounded(tmp_path, share, saves):
    table, rng = psvar.table("E", (ROWS, WIDTH)), np.random.default_rng(0)
    known, written = set(), []
    for _ in psvar.resumable(range(saves), tmp_path, every=1):
        sizes = {file.name: file.stat().st_size for file in tmp_path.rglob("*.safetensors")}
        written.append(sum(size for name, size in sizes.items() if name not in known))
        known |= sizes.keys()
        assert sum(files_in(tmp_path).values()) < 3 * TABLE_BYTES
        push_some(table, rng, share)
    merges = [nbytes for nbytes in written[2:] if nbytes > 3 * share * TABLE_BYTES]
    assert len(merges) == (share < 1)
    assert_array_equal(psvar.read_checkpoint(tmp_path)["E"], table.pull())


def test_the_disk_holds_three_checkpoints_at_most_even_within_a_save(tmp_path, monkeypatch):
    def commit(draft, new, commit=folder.Draft.commit):
        peaks.append(sum(files_in(tmp_path).values()))
        commit(draft, new)

    table, rng, peaks = psvar.table("E", (ROWS, WIDTH)), np.random.default_rng(0), []
    monkeypatch.setattr(folder.Draft, "commit", commit)
    for share in psvar.resumable([1, 0.3, 1, 1, 1], tmp_path, every=1):
        push_some(table, rng, share)
    assert max(peaks) < 3.01 * peaks[0]
    assert len(list(tmp_path.glob("step-*"))) == 2


def test_a_reader_of_patches_needs_no_memory_for_each_row(tmp_path, monkeypatch):
    table = psvar.table("E", (rows := 4_000_000,), dtype="int8")
    for step in psvar.resumable(range(2), tmp_path, every=1):
        table.push([step, rows - 1], [1, 1])
        psvar.sync()
    assert patches_of(tmp_path) == 1
    monkeypatch.setattr(source, "_WINDOW", 1 << 16)
    saved = psvar.read_checkpoint(tmp_path)
    tracemalloc.start()
    try:
        assert saved.pull("E", [1, 2, rows - 1]).tolist() == [1, 0, 2]
        assert tracemalloc.get_traced_memory()[1] < rows
    finally:
        tracemalloc.stop()


def test_a_restart_waits_for_the_job_before_it_to_let_go(tmp_path, monkeypatch):
    hold = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'w'), 2); print(); input()"
    command = [sys.executable, "-u", "-c", hold, tmp_path / lock.OF_LOOP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as earlier:
        earlier.stdout.readline()
        with pytest.raises(psvar.CheckpointError, match="another job is saving"):
            psvar.resumable(range(2), tmp_path)
        monkeypatch.setenv("PSVAR_RESTART_COUNT", "1")
        waits = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: earlier.communicate(b"\n"))
        monkeypatch.setattr(lock, "time", waits)
        assert list(psvar.resumable(range(2), tmp_path)) == [0, 1]


@pytest.mark.parametrize("mishap", ["no links", "deleted", "cut", "full disk", "a NaN"])
def test_the_saves_after_a_mishap_are_right(tmp_path, monkeypatch, mishap):
    def refuse(*_):
        raise OSError(errno.EPERM if mishap == "no links" else errno.ENOSPC, "refused")

    table, rng = psvar.table("E", (ROWS, WIDTH)), np.random.default_rng(0)
    rows, patches = {}, {}
    for step in psvar.resumable(range(6), tmp_path, every=1):
        if (last := step_folder(tmp_path, step)).exists():
            assert_array_equal(psvar.read_checkpoint(last)["E"], rows[step])
            patches[step] = patches_of(last)
        push_some(table, rng)
        if step == 2 and mishap == "no links":
            monkeypatch.setattr(os, "link", refuse)
        elif step == 2 and mishap == "deleted":
            shutil.rmtree(last)
        elif step == 2 and mishap == "cut":
            os.truncate(max(last.iterdir(), key=os.path.getsize), 100)
        elif step in (2, 3) and mishap == "full disk":
            monkeypatch.setattr(manifest, "dump", refuse) if step == 2 else monkeypatch.undo()
        elif step in (2, 3) and mishap == "a NaN":
            table.assign([0], np.full((1, WIDTH), np.nan if step == 2 else 0))
        rows[step + 1] = table.pull()
    after = {"no links": {3: 2, 4: 0, 5: 0}, "deleted": {3: 0, 4: 1, 5: 2}}
    after["a NaN"] = {3: 2, 4: 0, 5: 1}
    assert patches == {1: 0, 2: 1} | after.get(mishap, {4: 0, 5: 1})
    assert reader.open_newest(tmp_path).manifest.before_nan is None


@pytest.mark.parametrize("change", ["nothing", "more rows", "an optimizer", "a damaged copy"])
def test_a_resumed_loop_patches_what_it_has_loaded_if_that_fits(tmp_path, change):
    def train(passes, rows=ROWS, **options):
        psvar.shutdown(), psvar.init()
        table = psvar.table("E", (rows, WIDTH), init=psvar.normal(1), **options)
        for step in psvar.resumable(range(passes), tmp_path / "loop", every=1, strict=False):
            push_some(table, np.random.default_rng(step))
        psvar.save(tmp_path / "whole")

    train(3)
    if change == "a damaged copy":
        base = max(step_folder(tmp_path / "loop", 3).iterdir(), key=os.path.getsize)
        data = base.read_bytes()
        base.unlink()
        base.write_bytes(data[:-1] + b"\7")
    options = {"optimizer": psvar.optim.Adagrad(1)} if change == "an optimizer" else {}
    train(4, ROWS + 5 * (change == "more rows"), **options)
    assert patches_of(tmp_path / "loop") == (0 if change in ("more rows", "an optimizer") else 3)
    psvar.load(tmp_path / "loop", strict=False)
    psvar.save(tmp_path / "again")
    assert everything_in(tmp_path / "again") == everything_in(tmp_path / "whole")


def test_a_resumed_loop_patches_an_open_table_that_was_saved_whole(tmp_path):
    table = psvar.table("E", (None, WIDTH), init=psvar.normal(1))
    for _ in psvar.resumable(range(1), tmp_path):
        table.pull(range(ROWS))
    psvar.shutdown(), psvar.init()
    table = psvar.table("E", (None, WIDTH))
    for _ in psvar.resumable(range(2), tmp_path):
        push_some(table, np.random.default_rng(0))
    assert patches_of(tmp_path) == 1
    assert_array_equal(psvar.read_checkpoint(tmp_path)["E"], table.pull(range(ROWS)))


def test_a_write_that_sets_no_mark_is_refused():
    psvar.table("fixed", (3, 2)), psvar.table("open", (None, 2)).pull([1])
    for table in psvar.init()._context.session.rank.store.tables.values():
        with pytest.raises(ValueError, match="read-only"):
            table.shards[0].arrays[0][0] = 1


@pytest.mark.parametrize("damage", [None, "altered", "missing", "rows", "a slot"])
def test_the_fixture_opens_and_its_damage_is_found(tmp_path, damage):
    saved = shutil.copytree(ROOT / "tests" / "fixtures" / "checkpoint-v3-patched", tmp_path / "a")
    contents = reader.open_newest(saved).manifest
    fixed, grown = contents.entries[:2]
    piece = max(grown.pieces, key=lambda piece: len(piece.patches))
    file = saved / contents.files[piece.patches[0].file].name
    if damage == "altered":
        file.write_bytes(file.read_bytes()[:-1] + b"\7")
    elif damage == "a slot":
        offset, nbytes, _ = piece.patches[0].arrays["slots"]
        (data := bytearray(file.read_bytes()))[offset + nbytes - 1] = 7
        file.write_bytes(data)
    elif damage == "missing":
        file.unlink()
    elif damage == "rows":
        longer = piece.patches[-1]._replace(rows=piece.size + 1)
        pieces = [piece._replace(patches=(*piece.patches[:-1], longer))]
        grown = grown._replace(pieces=tuple(pieces), shape=(longer.rows,))
        (saved / manifest.NAME).write_bytes(
            manifest.dump(contents._replace(entries=(fixed, grown)))
        )
    tables = psvar.table("fixed", (patched_saves.ROWS, 2)), psvar.table("open", (None,))
    if damage:
        with pytest.raises(psvar.CheckpointError, match=r"is missing|has been altered"):
            psvar.load(saved)
        assert not tables[0].pull().any()
    else:
        patched_saves.check(saved)
        psvar.load(saved)
        assert_array_equal(tables[0].pull(), patched_saves.expected(3)[0])
        assert_array_equal(np.sort(tables[1].keys()), patched_saves.expected(3)[1])


def test_a_kill_at_every_point_of_a_patch_and_of_a_merge(tmp_path):
    command = [sys.executable, PROGRAMS / "patched_saves.py", tmp_path / "saved", *range(1, 200)]
    *killed, last = map(int, run(command, limit=300).check().stdout.split())
    assert (killed, last) == ([-signal.SIGKILL] * len(killed), 0)
    assert len(killed) > 60
    assert patches_of(tmp_path / "saved", "fixed") == 1  # the fourth save was a merge
