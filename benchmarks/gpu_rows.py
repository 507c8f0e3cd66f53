"""A click model's step on a GPU: psvar's tables beside `nn.EmbeddingBag`s on the card.

    python benchmarks/gpu_rows.py           26 tables of 1,000,000 x 64, and 4,096 bags of 4 ids
    python benchmarks/gpu_rows.py --quick   a small form, also without a GPU

psvar's rows stay in host memory. The status is 0 if its step gives the same loss, and is no slower.
"""

import argparse
import copy
import statistics
import sys
import time

import numpy as np
import torch
from torch import nn

import psvar.torch

TABLES, WIDTH, BAG_SIZE, STEPS = 26, 64, 4, 20


def train(forward, parameters, batches: torch.Tensor) -> tuple[float, float]:
    """The seconds of a step, and the last loss."""
    optimizer, seconds = torch.optim.Adagrad(parameters, 0.01, initial_accumulator_value=0.1), []
    for ids in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := (forward(ids) - 1).square().mean()).backward()
        optimizer.step()
        value = loss.item()  # which waits for the card
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[3:]), value


def main(is_quick: bool) -> bool:
    rows, bags, hidden = (1000, 32, 16) if is_quick else (10**6, 4096, 1024)
    if (device := psvar.torch.device()).type == "cpu" and not is_quick:
        sys.exit("There is no GPU. --quick runs on the CPU.")
    torch.sparse.check_sparse_tensor_invariants.disable()
    drawn = np.random.default_rng(0).zipf(1.1, (STEPS, TABLES, bags, BAG_SIZE))
    batches = torch.from_numpy(drawn * 2654435761 % rows).to(device)
    layers = nn.Linear(TABLES * WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    top = nn.Sequential(*layers, nn.Linear(hidden, 1)).to(device)

    rule = psvar.optim.Adagrad(0.01, initial_accumulator_value=0.1)
    options = {"optimizer": rule, "init": 0.01, "mode": "sum", "device": device}
    names, own_top = list(map(str, range(TABLES))), copy.deepcopy(top)
    features = psvar.torch.EmbeddingCollection(
        {name: psvar.torch.EmbeddingBag(rows, WIDTH, name, **options) for name in names}
    )
    ours, our_loss = train(
        lambda ids: own_top(torch.cat([*features(dict(zip(names, ids, strict=True))).values()], 1)),
        [*features.parameters(), *own_top.parameters()],
        batches,
    )

    starts = (torch.full((rows, WIDTH), 0.01, device=device) for _ in names)
    plain = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(s, False, mode="sum", sparse=True) for s in starts
    )
    theirs, their_loss = train(
        lambda ids: top(torch.cat([bag(own) for bag, own in zip(plain, ids, strict=True)], 1)),
        [*plain.parameters(), *top.parameters()],
        batches,
    )
    print(f"psvar: {ours * 1e3:.1f} ms, loss {our_loss:.6f}")
    print(f"nn.EmbeddingBag on {device}: {theirs * 1e3:.1f} ms, loss {their_loss:.6f}")
    return np.isclose(our_loss, their_loss, rtol=1e-3) and (is_quick or ours <= theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a small form, with no target")
    with psvar.init():
        is_met = main(parser.parse_args().quick)
    sys.exit(not is_met)
