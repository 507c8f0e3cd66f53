"""Runs the manual's blocks for JAX on two workers."""

import jax
import numpy as np
from blocks import block, execute

import psvar

with block("# train_jax.py") as text:
    params = execute(text)["model"]["params"]
    assert isinstance(params["w"], jax.Array)
    assert np.allclose([*params["w"], *params["b"]], 1, atol=0.02)
    assert (psvar.broadcast(params["w"]) == params["w"]).all()

with block("handle.sync") as text, psvar.init():
    me = psvar.worker_id()
    start = {"w": jax.device_put(np.full(2, 20 + me, np.float32))}
    given = {"train_step": lambda params, batch: {"w": params["w"] + batch}, "psvar": psvar}
    params = execute(text, params=start, batches=[2 * me] * 60, **given)["params"]
    assert params["w"].tolist() == [80, 80]  # from worker 0's 20, by 1 in a step on average
    assert psvar.stats()["steps"] == 2
