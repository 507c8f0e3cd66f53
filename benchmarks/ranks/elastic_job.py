"""The job of elastic.py: `elastic_job.py FOLDER MIB SAVE_SECONDS`. A sample trains one row."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import psvar

WIDTH, BATCH = 64, 384
# The test hosts share their cores. With sleep for the computing, fewer of them still take longer.
SECONDS_A_SAMPLE = 0.0004


def rows_in(mib: int) -> int:
    return (mib << 20) // (4 * WIDTH)


def batches(rows: int) -> Iterable[np.ndarray]:
    return psvar.batches(rows, BATCH, epochs=10**6)


def running(folder: Path, host: str, role: str) -> int | None:
    """The id of that process."""
    for path in folder.glob(f"{host}-*.{role}"):
        with contextlib.suppress(OSError):
            pid = int(path.stem.rpartition("-")[2])
            if str(folder) in Path(f"/proc/{pid}/cmdline").read_text():
                return pid
    return None


def main(folder: Path, mib: int, save_seconds: float) -> None:
    (own := folder / f"{socket.gethostname()}-{os.getpid()}.server").touch()
    psvar.init()  # from which a server does not return
    own.rename(own.with_suffix(".worker"))
    table, must_tell = psvar.table("E", (rows_in(mib), WIDTH), dtype="float32"), True
    for part in psvar.resumable(batches(rows_in(mib)), folder / "saved", seconds=save_seconds):
        delta = 0.1 * (np.sin(part, dtype=np.float32)[:, None] - table.pull(part))
        delta[:, 0] = 1  # which counts the sample
        time.sleep(SECONDS_A_SAMPLE * len(part))
        table.push(part, delta)
        psvar.step()
        if must_tell and psvar.worker_id() == 0:
            with open(folder / "starts", "a") as starts:
                print(time.time(), file=starts)
        must_tell = False


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
