"""The path of GPU arrays: on a card if there is one, and always with CPU tensors in its place."""

import re
import sys

import pytest
from launching import PROGRAMS, run, run_job
from packages import need

import psvar

torch = pytest.importorskip("torch")

PROGRAM = PROGRAMS / "device_job.py"
CHECKS = re.findall(r"^@check\ndef (\w+)", PROGRAM.read_text(), re.M)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def outcome(request, tmp_path_factory):
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return run_job(3, PROGRAM, tmp_path_factory.mktemp("device"), request.param, limit=400, env=env)


@pytest.mark.parametrize("name", CHECKS)
def test_on_three_workers(outcome, name):
    if f"skipped: {name}\n" in outcome.stdout:
        pytest.skip("it needs a JAX that can use the device")
    assert f"passed: {name}\n" in outcome.stdout, outcome.output


def test_the_job_ends_without_a_warning(outcome):
    assert not re.search("IPC|Warning|psvar:", outcome.check().complaints)
    assert outcome.survivors == []


def test_jax_arrays_take_it_though_the_script_has_not_imported_torch():
    need("jax")
    script = """if True:
        import jax, psvar
        from psvar._api import devices
        devices.TORCH_DEVICE = devices.JAX_PLATFORM = "cpu"
        with psvar.init():
            print(psvar.average(jax.numpy.full(2, 1.5)), psvar.stats()["gpu"]["path"])
    """
    outcome = run([sys.executable, "-c", script], env={"JAX_PLATFORMS": "cpu"})
    assert outcome.check().stdout == "[1.5 1.5] device\n"


@pytest.mark.parametrize(
    "call", [psvar.average, psvar.allreduce, psvar.share, lambda x: psvar.shared(x, "W")]
)
def test_a_cupy_array_is_refused_with_the_cure(call):
    array = type("ndarray", (), {"__module__": "cupy", "__cuda_array_interface__": {}})()
    with psvar.init(), pytest.raises(psvar.UsageError, match=r"of cupy.*torch\.as_tensor.*get\(\)"):
        call(array)
