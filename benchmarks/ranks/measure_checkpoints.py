"""The ranks' side of the checkpoint cases. The files go to the temporary folder."""

import contextlib
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from cases import Case, MiB

import psvar
from ranks.memory_use import forget_peak, proc_bytes
from ranks.timing import WORLD, Result, medians

ALLOWED_BYTES = 128 * MiB
ROW_WIDTH = 64


def keys_of(case: Case) -> np.ndarray:
    count = case.variable_bytes // 4 // ROW_WIDTH
    hashed = np.random.default_rng(1).integers(-(2**63), 2**63, count)
    return hashed if case.is_open else np.arange(count)


@contextlib.contextmanager
def model_in_folder(case: Case) -> Iterator[tuple[np.ndarray, Path, Callable[[], None]]]:
    """Yields the values, a folder, and a check that the job holds those values."""
    values = np.random.default_rng(0).random(case.variable_bytes // 4, np.float32)
    with tempfile.TemporaryDirectory() as folder, psvar.init():
        if case.in_table:
            rows = values.reshape(-1, ROW_WIDTH)
            keys, some = keys_of(case), slice(None, None, 4099)
            if case.is_open:
                table = psvar.table("E", (None, ROW_WIDTH))
                table.assign(keys, rows)
            else:
                table = psvar.table("E", rows.shape, init=rows)
            holds = lambda: np.array_equal(table.pull(keys[some]), rows[some])  # noqa: E731
        else:
            variable = psvar.shared(values.copy(), "W")
            holds = lambda: np.array_equal(variable.value, values)  # noqa: E731

        def check() -> None:
            if not holds():
                raise AssertionError(f"{case.name}: wrong values on rank {WORLD.rank}")

        yield values, Path(psvar.broadcast(folder)), check
        psvar.barrier()


def timed(work: Callable[[], object], alone: bool = False) -> float:
    """With `alone`, rank 0 works while the others sleep in a barrier."""
    psvar.barrier()
    start = time.perf_counter()
    if not alone or WORLD.rank == 0:
        work()
    seconds = time.perf_counter() - start
    return float(psvar.allreduce(seconds, "max"))


def numpy_save(path: Path, values: np.ndarray) -> None:
    with path.open("xb") as file:
        np.save(file, values)
        file.flush()
        os.fsync(file.fileno())


def set_cache(folder: Path, is_warm: bool) -> None:
    for path in filter(Path.is_file, folder.rglob("*")) if WORLD.rank == 0 else ():
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while is_warm and file.read(MiB):
                pass


def compared(seconds: dict[str, list[float]]) -> Result:
    ours, theirs = median = [statistics.median(samples) for samples in seconds.values()]
    return {
        "figure": ours / theirs,
        "summary": "; ".join(f"{n} {t:.3g} s" for n, t in zip(seconds, median, strict=True)),
        "seconds_by_turn": seconds,
    }


def save(case: Case, turns: int) -> Result:
    seconds: dict[str, list[float]] = {"psvar": [], "np.save and fsync": []}
    with model_in_folder(case) as (values, folder, check):
        for _ in range(turns):
            for path in filter(Path.is_file, list(folder.rglob("*"))) if WORLD.rank == 0 else ():
                path.unlink()
            seconds["psvar"].append(timed(lambda: psvar.save(folder / "saved")))
            peer = timed(lambda: numpy_save(folder / "peer.npy", values), alone=True)
            seconds["np.save and fsync"].append(peer)
        psvar.load(folder / "saved")
        check()
    return compared(seconds)


def load(case: Case, turns: int) -> Result:
    def read(path: Path) -> np.ndarray:
        return psvar.read_checkpoint(path)["E"]

    ours = read if case.kind == "read" else psvar.load
    seconds: dict[str, list[float]] = {"psvar": [], "np.load": []}
    with model_in_folder(case) as (values, folder, check):
        psvar.save(folder / "saved")
        timed(lambda: numpy_save(folder / "peer.npy", values), alone=True)
        for _ in range(turns):
            set_cache(folder, case.is_cached)
            seconds["psvar"].append(timed(lambda: ours(folder / "saved"), alone=ours is read))
            seconds["np.load"].append(timed(lambda: np.load(folder / "peer.npy"), alone=True))
        check()
        if ours is read:
            by_key = values.reshape(-1, ROW_WIDTH)[keys_of(case).argsort()]
            np.testing.assert_array_equal(read(folder / "saved")[::4099], by_key[::4099])
    return compared(seconds)


def memory(case: Case, turns: int) -> Result:
    with model_in_folder(case) as (_, folder, check):
        psvar.sync()
        forget_peak()
        before = proc_bytes("status", "VmRSS")
        psvar.save(folder / "saved")
        psvar.load(folder / "saved")
        added = max(WORLD.allgather(proc_bytes("status", "VmHWM") - before))
        check()
    summary = f"adds {added / MiB:.0f} MiB to a rank"
    return {"figure": added / ALLOWED_BYTES, "summary": summary, "added_bytes": added}


def pauses(case: Case, turns: int, background: bool) -> tuple[list[float], list[float]]:
    """The time between two passes that a save takes, and that of a copy into new memory."""
    paused, copied = [], []
    with model_in_folder(case) as (values, folder, check):
        start = 0.0
        for turn in psvar.resumable(range(turns + 1), folder, every=1, background=background):
            if turn:
                paused.append(float(psvar.allreduce(time.perf_counter() - start, "max")))
                # Saves are seconds apart, so one does not wait for the last.
                while not (folder / f"step-{turn:09}" / "manifest.json").exists():
                    time.sleep(0.05)
                copied.append(timed(values.copy, alone=True))
                # With nothing to patch, the next save is whole.
                shutil.rmtree(folder / f"step-{turn:09}", ignore_errors=True)
            psvar.barrier()
            start = time.perf_counter()
        psvar.load(folder)
        check()
    return paused, copied


def pause(case: Case, turns: int) -> Result:
    behind, copied = pauses(case, turns, background=True)
    waiting, _ = pauses(case, turns, background=False)
    seconds = {"pause": behind, "without background": waiting, "copy": copied}
    median = medians(seconds)
    return {
        "figure": median["pause"] / median["copy"],
        "summary": "; ".join(f"{name} {each:.3g} s" for name, each in median.items()),
        "seconds_by_turn": seconds,
    }


def cut_host(case: Case, _turns: int) -> Result:
    """The first job loses its last host. The second, after the restart, takes one step."""
    folder = Path(sys.argv[1]).parent  # the order's, which outlasts both
    cut_at, is_restart = folder / "cut-at", os.environ["PSVAR_RESTART_COUNT"] != "0"
    with psvar.init():
        counter = psvar.shared(np.zeros(case.variable_bytes // 4, np.float32), "W", reduce="mean")
        for step in psvar.resumable(itertools.count(), folder / "saved", every=10):
            counter += 1
            psvar.sync()
            if is_restart:
                break
            if step == 25 and psvar.worker_id() == 0:
                cut_at.write_text(str(time.time()))
                subprocess.run(["cut-off", f"node{case.layout.hosts}"], check=True)
        seconds, hosts = time.time() - float(cut_at.read_text()), psvar.stats()["hosts"]
        if step != 20 or hosts != case.layout.hosts - 1 or not np.allclose(counter.value, 21):
            raise AssertionError(f"{case.name}: went on at step {step}, on {hosts} hosts")
    return {"figure": seconds, "summary": f"trains again on {hosts} hosts"}
