"""One saver at a time in a folder, and no lock that outlives its job."""

import contextlib
import errno
import fcntl
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest
from launching import environment

import psvar
from psvar._checkpoint import folder, lock

# Stops in the middle of a save. Its child lives on until its input ends, as a data loader might.
SAVER = """
import os, sys, psvar

def fork_and_wait(*_):
    if not os.fork():
        os.write(1, b"saving\\n")
    os.read(0, 1)
    os._exit(0)

psvar.init()
os.replace = fork_and_wait
psvar.save(sys.argv[1])
"""
# What the server of a network file system sees of a saver on another host.
TRY_THE_LOCK = """
import fcntl, sys
try:
    fcntl.lockf(open(sys.argv[1], "r+"), fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print("taken")
"""


@pytest.fixture(autouse=True)
def _job(_no_settings_from_the_shell):
    with psvar.init():
        psvar.shared(np.ones(3), "W")
        yield


def refused():
    return pytest.raises(psvar.CheckpointError, match="another job is saving")


def suffixes(path):
    return sorted(each.suffix for each in path.iterdir())


@contextlib.contextmanager
def draft_in(path):
    with contextlib.closing(folder.Draft(path)) as draft:
        draft.begin()
        yield draft


def test_a_saving_job_blocks_others_until_it_is_killed_though_its_child_lives(tmp_path):
    command = ["timeout", "--foreground", "120", sys.executable, "-c", SAVER, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as saver:
        assert saver.stdout.readline() == b"saving\n"
        before = set(tmp_path.iterdir())
        with refused():
            psvar.save(tmp_path)
        with refused():
            folder.remove_checkpoint(tmp_path)
        assert set(tmp_path.iterdir()) == before

        saver.send_signal(signal.SIGTERM)  # which `timeout` passes to the job alone
        saver.wait(60)
        psvar.save(tmp_path)
        assert suffixes(tmp_path) == [".json", ".safetensors"]
        saver.stdin.write(b"!")  # fails unless the child is still there
        saver.stdin.flush()


def test_a_second_saver_in_the_process_is_refused_and_the_first_keeps_its_record_lock(tmp_path):
    (alias := tmp_path / "alias").symlink_to(path := tmp_path / "saved")
    with draft_in(path):
        for spelling in (path, alias):
            with refused():
                psvar.save(spelling)
        command = [sys.executable, "-c", TRY_THE_LOCK, path / "psvar.lock"]
        assert subprocess.check_output(command, timeout=60) == b"taken\n"
    psvar.save(path)


def test_a_lock_on_a_file_that_its_holder_has_just_removed_does_not_count(tmp_path, monkeypatch):
    def lock_after_a_handover(*arguments, shipped=fcntl.lockf):
        (tmp_path / "psvar.lock").unlink()
        (tmp_path / "psvar.lock").touch()  # a third job's
        shipped(*arguments)

    monkeypatch.setattr(fcntl, "lockf", lock_after_a_handover)
    with refused():
        psvar.save(tmp_path)
    assert suffixes(tmp_path) == [".lock"]


def test_whoever_may_write_to_the_folder_may_take_the_lock_over(tmp_path):
    tmp_path.chmod(0o770)
    with draft_in(tmp_path):
        assert stat.S_IMODE((tmp_path / "psvar.lock").stat().st_mode) == 0o660


def test_a_file_system_without_locks_saves_with_one_warning(tmp_path, monkeypatch, caplog):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    lock._warn_once_of_no_locks.cache_clear()
    monkeypatch.setattr(fcntl, "lockf", no_locks)
    for _ in range(2):
        psvar.save(tmp_path)
    [warning] = caplog.messages
    assert "has no locks (Function not implemented)" in warning
    assert suffixes(tmp_path) == [".json", ".safetensors"]


def test_where_the_lock_misses_a_job_the_save_that_is_overtaken_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "locked", lambda _: contextlib.nullcontext())
    with draft_in(tmp_path) as slow:
        psvar.save(tmp_path, "fast")
        with refused():
            slow.commit(folder.manifest.Manifest(0, (), "slow", (), ()))
    assert psvar.load(tmp_path) == "fast"


def test_the_lock_file_of_a_killed_save_is_pruned_with_its_folder(tmp_path):
    (tmp_path / "step-000000007").mkdir()
    (tmp_path / "step-000000007" / "psvar.lock").touch()
    previous = signal.getsignal(signal.SIGUSR1)
    assert list(psvar.resumable(range(1), tmp_path)) == [0]
    psvar.shutdown()
    signal.signal(signal.SIGUSR1, previous)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000000001"]
