"""Control messages carry psvar's own records and plain values, and nothing else."""

import enum
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from launching import run_job, write_script

from psvar._protocol import calls, messages
from psvar._transport import frames
from psvar._transport.memory import PrivateMemory


def sent(message):
    return frames.loads(bytearray(frames.Writer().dumps(message)))


def test_records_and_plain_values_arrive_as_they_are():
    call = calls.Call("allreduce", "é", leaves=(("x", (2,), "int8"),))
    values = {0: [b"x" * 100_000, 2**80, 1j, Path("/a"), None, {1}, calls.Path.DEVICE]}
    offer = messages.Offer(calls.Kind.BARRIER, call, 3, value=values)
    assert repr(sent(offer)) == repr(offer)


def test_a_users_kind_of_number_or_text_arrives_plain():
    op, count = enum.Enum("Op", {"SUM": "sum"}, type=str).SUM, enum.IntEnum("N", "ONE").ONE
    given = [np.int32(2), np.float32(0.5), np.float64(1), np.True_, np.complex64(1j), np.str_("a")]
    assert repr(sent([*given, op, count])) == "[2, 0.5, 1.0, True, 1j, 'a', 'sum', 1]"


@pytest.mark.parametrize("stranger", [os.getcwd, eval, np.zeros(1), PrivateMemory(), frames.loads])
def test_any_other_class_or_function_is_refused(stranger):
    with pytest.raises(pickle.UnpicklingError, match="not psvar's own"):
        frames.loads(pickle.dumps(messages.Failure("Error", stranger, 0)))


def test_a_rank_runs_no_code_from_a_control_message_but_takes_any_value_of_the_users(tmp_path):
    source = """
        import os, psvar
        from psvar._protocol.messages import Failure

        class Own(list):
            pass

        class Folder:
            def __reduce__(self):
                return os.mkdir, ("made",)

        job = psvar.init()
        assert type(psvar.broadcast(Own())) is type(psvar.allgather(Own())[1]) is Own
        print("users' values arrive", flush=True)
        psvar.barrier()
        if psvar.worker_id() == 1:
            session = job._context.session
            with session._driver._service.turn:
                session.rank.transport.send(0, Failure("Error", Folder(), 1))
        psvar.barrier()
    """
    outcome = run_job(2, write_script(tmp_path, source), cwd=tmp_path)
    assert "users' values arrive" in outcome.stdout
    assert outcome.status != 0 and "posix.mkdir, not psvar's own" in outcome.stderr
    assert not (tmp_path / "made").exists()
