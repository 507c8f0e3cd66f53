"""Trains a small transformer to predict the characters of a text, with DiLoCo.

    psvar run -n 3 examples/diloco/torch_diloco.py text.txt
    psvar run -n 3 examples/diloco/torch_diloco.py text.txt --every 1 --average

Each worker runs AdamW on its part of each batch. Every 50 steps the servers average the workers'
changes, and apply them with Nesterov momentum, as in DiLoCo (Douillard et al., 2023).
"""

import argparse
import math
import sys
import unicodedata
from itertools import islice
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import numpy as np
import torch
from common import Array, InputError
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from tqdm import tqdm

import psvar.torch

CONTEXT = 64
HEADS = 4
HELD_OUT_SHARE = 0.05
HELD_OUT_PASSAGES = 512  # At most.
STEPS_BETWEEN_SAVES = 100  # At least.
TRAFFIC = ("bytes_sent", "network_bytes_sent")


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.to_heads(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class LanguageModel(nn.Module):
    def __init__(self, alphabet: int, width: int, layers: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet, width)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.scores = nn.Linear(width, alphabet, bias=False)
        self.scores.weight = self.characters.weight
        nn.init.normal_(self.characters.weight, std=0.02)

    def forward(self, passages: torch.Tensor) -> torch.Tensor:
        """The mean loss of each character, given those before it."""
        hidden = self.blocks(self.characters(passages[:, :-1]) + self.positions)
        return cross_entropy(self.scores(hidden).flatten(0, 1), passages[:, 1:].flatten())


def read(args: argparse.Namespace) -> tuple[int, Array, Array]:
    """The size of the alphabet, the passages to train on, and those held out."""
    with common.open_text(args.text, args.encoding) as file:
        text = common.refuse_nul(args.text, file.read(args.characters))
    text = " ".join(unicodedata.normalize("NFC", text).split())
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    alphabet, characters = np.unique(codes, return_inverse=True)
    count = len(text) // (CONTEXT + 1)
    if count <= psvar.num_workers():
        needed = (psvar.num_workers() + 1) * (CONTEXT + 1)
        raise InputError(f"{args.text} is too short: it gave {len(text)} characters of {needed}.")
    passages = characters[: count * (CONTEXT + 1)].reshape(count, -1)
    kept = np.clip(int(count * HELD_OUT_SHARE), 1, HELD_OUT_PASSAGES)
    training, held_out = common.split(count, kept / count, args.seed)
    return len(alphabet), passages[training], passages[held_out]


def rate_factor(step: int, steps: int) -> float:
    """Rises for a twentieth of the steps, and falls along a cosine."""
    return min((step + 1) / (steps / 20), (1 + math.cos(math.pi * step / steps)) / 2)


def train(model: nn.Module, passages: torch.Tensor, args: argparse.Namespace) -> Array:
    """Returns the bytes that this worker has sent during the steps."""
    adam = torch.optim.AdamW(model.parameters(), args.lr)
    outer = None if args.average else psvar.optim.SGD(args.outer_lr, momentum=0.9, nesterov=True)
    optimizer = psvar.torch.LocalSGD(adam, model, args.every, outer=outer)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate_factor(n, args.steps))
    epochs = math.ceil(args.steps / math.ceil(len(passages) / args.batch))
    batches = psvar.batches(len(passages), args.batch, epochs=epochs, seed=args.seed)
    steps = tqdm(islice(batches, args.steps), total=args.steps, disable=psvar.worker_id() != 0)
    if args.checkpoints:
        # Right after a sync, when no worker has changes of its own, which fewer workers would lose.
        every = args.every * math.ceil(STEPS_BETWEEN_SAVES / args.every)
        state = {"model": model, "optimizer": optimizer, "schedule": schedule}
        steps = psvar.resumable(steps, args.checkpoints, every=every, state=state)

    psvar.barrier()  # The starting weights are no part of the count.
    before = psvar.stats()
    for rows in steps:
        optimizer.zero_grad()
        model(passages[rows]).backward()
        optimizer.step()
        schedule.step()
    optimizer.flush()
    return np.array([psvar.stats()[key] - before[key] for key in TRAFFIC])


def main(args: argparse.Namespace) -> None:
    alphabet, training, held_out = common.prepare(lambda: read(args), [args.text], save=None)
    torch.manual_seed(args.seed)
    device, me, workers = psvar.torch.device(), psvar.worker_id(), psvar.num_workers()
    model = LanguageModel(alphabet, HEADS * args.head_width, args.layers).to(device)
    passages = torch.tensor(training, device=device)
    pushed, between_hosts = psvar.allreduce(train(model, passages, args))

    if me == 0:
        with torch.no_grad():
            loss = model(torch.tensor(held_out, device=device))
        weights = sum(parameter.numel() for parameter in model.parameters())
        print(f"{weights:,} weights, {alphabet} different characters")
        print(f"{pushed:,} bytes pushed, {between_hosts:,} sent between hosts")
        print(f"held-out loss {loss:.4f} with {workers} workers")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="plain text, or packed as .gz, .bz2 or .xz")
    add("--characters", type=common.count, default=10_000_000, help="read no more than these")
    add("--encoding", type=common.known_encoding, help="of a file that is not UTF-8")
    add("--steps", type=common.count, default=1000, help="of each worker")
    add("--batch", type=common.count, default=12, help="passages in a step, of all workers")
    add("--every", type=common.count, default=50, help="steps from one sync to the next")
    add("--average", action="store_true", help="no outer optimizer: plain local SGD")
    add("--lr", type=common.positive, default=0.005, help="AdamW's highest learning rate")
    add("--outer-lr", type=common.positive, default=0.7, help="the servers' learning rate")
    add("--layers", type=common.count, default=2, help="of the transformer")
    add("--head-width", type=common.count, default=16, help=f"of each of {HEADS} attention heads")
    add("--seed", type=common.natural, default=0, help="of everything that is random")
    add("--checkpoints", type=Path, metavar="FOLDER", help="save there, and resume from there")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    args = parse()
    psvar.run(lambda: main(args))
