"""Trains a network on handwritten digits with JAX and optax, on any number of workers.

    python examples/digits/jax_digits.py
    psvar run -n 4 examples/digits/jax_digits.py

Each worker takes the gradient of its part of a batch, and all run Adam on the mean of those.
It needs the extras [examples] and [jax], and takes its data from digits.py.
"""

import argparse
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import optax
from digits import load, starting_weights

import psvar

Params = dict[str, Any]

BATCH_SIZE = 64  # Of all workers together.
OPTIMIZER = optax.adam(0.01)


def scores(params: Params, images: Any) -> jax.Array:
    return jax.nn.relu(images @ params["W1"] + params["b1"]) @ params["W2"] + params["b2"]


@jax.jit
@jax.grad
def gradient(params: Params, images: Any, labels: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(scores(params, images), labels).mean()


@jax.jit
def update(model: dict[str, Any], grads: Params) -> dict[str, Any]:
    updates, adam = OPTIMIZER.update(grads, model["adam"], model["params"])
    return {"params": optax.apply_updates(model["params"], updates), "adam": adam}


def main(args: argparse.Namespace) -> None:
    images, labels, test_images, test_labels = load("digits")
    params = jax.device_put(starting_weights(pixels=images.shape[1]))  # The same on every worker.
    model = {"params": params, "adam": OPTIMIZER.init(params)}

    batches: Iterable[Any] = psvar.batches(len(labels), BATCH_SIZE, epochs=args.epochs)
    if args.checkpoints:
        state = {"model": model}
        batches = psvar.resumable(batches, args.checkpoints, every=args.every, state=state)
    for rows in batches:
        grads = gradient(model["params"], images[rows], labels[rows])
        model.update(update(model, psvar.average(grads, weight=len(rows))))

    if psvar.worker_id() == 0:
        guesses = np.argmax(np.asarray(jax.jit(scores)(model["params"], test_images)), axis=1)
        accuracy = np.mean(guesses == test_labels)
        print(f"held-out accuracy {accuracy:.1%} with {psvar.num_workers()} workers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a small network with JAX and optax.")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoints", metavar="FOLDER", help="save there, and resume from there")
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    args = parser.parse_args()
    psvar.run(lambda: main(args))
