"""One resumable loop that trains five ways: `resumed_training.py FOLDER [SIGNAL PASSES]`.

With a signal, a worker sends it to itself at a random moment after so many passes of this run. At
the end each worker prints a digest of each model.
"""

import hashlib
import itertools
import os
import random
import signal
import sys
import threading

import jax
import numpy as np
import optax
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import psvar.torch

EPOCHS, BATCHES = 8, 7

psvar.init()
me = psvar.worker_id()
torch.manual_seed(0)
averaged = nn.Sequential(
    nn.Linear(4, 32), nn.BatchNorm1d(32, track_running_stats=False), nn.Dropout(), nn.Linear(32, 1)
)
adamw = torch.optim.AdamW(averaged.parameters(), 0.01)
warm_up = torch.optim.lr_scheduler.LinearLR(adamw, 0.1, total_iters=40)
scaler = torch.amp.GradScaler("cpu", growth_interval=9)

local_model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
outer = psvar.optim.SGD(0.7, momentum=0.9)
local_sgd = psvar.torch.LocalSGD(
    torch.optim.Adam(local_model.parameters()), local_model, 5, outer=outer
)

words = psvar.torch.Embedding(None, 2, "words", optimizer=psvar.optim.Adagrad(0.1))
with_rows = nn.Sequential(words, nn.Linear(2, 1, dtype=torch.float32))
momentum = torch.optim.SGD(with_rows.parameters(), 0.1, momentum=0.9)

adam, params = (
    optax.adam(0.1),
    {"w": jax.numpy.zeros(4, jax.numpy.bfloat16), "b": jax.numpy.asarray(0.0)},
)
in_jax, keys = {"params": params, "adam": adam.init(params)}, {"key": jax.random.key(me)}

weights, rng = psvar.shared(np.zeros(4), "W", reduce="mean"), np.random.default_rng(me)


@jax.jit
def jax_gradient(params, key, x):
    key, noise = jax.random.split(key)
    return key, jax.grad(lambda p: ((x @ p["w"] + p["b"] - jax.random.normal(noise)) ** 2).mean())(
        params
    )


def train_on(number, x):
    scaler.scale((averaged(x) - x[:, :1]).square().mean()).backward()
    if number % 4 == 3:  # so most saves hold accumulated gradients
        psvar.torch.average_gradients(averaged)
        scaler.unscale_(adamw)
        nn.utils.clip_grad_norm_(averaged.parameters(), 0.5)
        scaler.step(adamw)
        scaler.update()
        warm_up.step()
        adamw.zero_grad()

    weights.value -= 0.1 * (weights.value - rng.standard_normal(4))
    weights.sync()

    local_sgd.zero_grad()
    (local_model(x) - x[:, :1]).square().mean().backward()
    local_sgd.step(weight=1 + me)

    keys["key"], gradient = jax_gradient(in_jax["params"], keys["key"], x.numpy())
    updates, in_jax["adam"] = adam.update(psvar.average(gradient), in_jax["adam"])
    in_jax["params"] = optax.apply_updates(in_jax["params"], updates)

    momentum.zero_grad()  # last, so that its gradients are held between the passes
    with_rows((x * 5).long()).square().mean().backward()
    psvar.torch.average_gradients(with_rows)
    momentum.step()


torch.manual_seed(1 + me)
loader = DataLoader(TensorDataset(torch.randn(4 * BATCHES, 4)), 4, shuffle=True)
state = {
    "averaged": averaged, "adamw": adamw, "warm-up": warm_up, "scaler": scaler,
    "with rows": with_rows, "momentum": momentum, "jax": in_jax,
}  # fmt: skip
local = {"local sgd": local_sgd, "keys": keys, "numpy": rng}
batches = enumerate(itertools.chain.from_iterable([loader] * EPOCHS))
passes, timer = 0, None
for number, (x,) in psvar.resumable(batches, sys.argv[1], every=3, state=state, local=local):
    train_on(number, x)
    passes += 1
    if sys.argv[2:] and passes == int(sys.argv[3]) and me == passes % 2:
        fate = os.getpid(), getattr(signal, sys.argv[2])
        (timer := threading.Timer(random.uniform(0, 0.03), os.kill, fate)).start()
    if timer and passes == int(sys.argv[3]) + 4:  # or a fast run might end first
        timer.join()
psvar.step()  # the last rows, which no weight may reach
local_sgd.flush()

models = {
    "averaged": averaged.state_dict().values(),
    "local sgd": local_model.state_dict().values(),
    "with rows": [*with_rows.state_dict().values(), words.table.pull(range(-20, 20), create=False)],
    "jax": in_jax["params"].values(),
    "numpy": [weights.value],
}
for name, arrays in models.items():
    digest = hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()
    os.write(1, f"{name} on {me}: {digest}\n".encode())
os.write(1, f"{passes} passes\n".encode())
