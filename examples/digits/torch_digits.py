"""Trains a convolutional network on handwritten digits with PyTorch, on any number of workers.

    python examples/digits/torch_digits.py
    psvar run -n 4 examples/digits/torch_digits.py

It is an ordinary training loop: the lines that matter to psvar are marked. The data are the 1,797
digits by E. Alpaydin and C. Kaynak that scikit-learn ships.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import psvar.torch

BATCH_SIZE = 64  # Of all workers together.


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, 10),
    )


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    device = psvar.torch.device()  # psvar
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)
    training, held_out = map(torch.tensor, common.split(len(labels), held_out=0.2, seed=0))

    model = network().to(device)  # The seed gives every worker the same.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batches = psvar.batches(len(training), BATCH_SIZE, epochs=args.epochs)  # psvar
    loader = DataLoader(TensorDataset(images[training], labels[training]), batch_sampler=batches)
    if args.checkpoints:
        state = {"model": model, "optimizer": optimizer}
        loader = psvar.resumable(loader, args.checkpoints, every=args.every, state=state)  # psvar
    for inputs, answers in loader:
        optimizer.zero_grad()
        cross_entropy(model(inputs), answers).backward()
        psvar.torch.average_gradients(model, weight=len(inputs))  # psvar
        optimizer.step()

    if psvar.worker_id() == 0:
        with torch.no_grad():
            guesses = model.eval()(images[held_out]).argmax(dim=1)
        accuracy = (guesses == labels[held_out]).float().mean()
        print(f"held-out accuracy {accuracy:.1%} with {psvar.num_workers()} workers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=common.count, default=10)
    common.add_checkpoint_options(parser)
    args = parser.parse_args()
    psvar.run(lambda: main(args))
