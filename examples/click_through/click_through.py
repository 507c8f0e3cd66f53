"""Learns to predict clicks from a table of ids, with a bounded embedding table for each column.

    python examples/click_through/click_through.py clicks.csv --bags genres words --save model.npz
    python examples/click_through/click_through.py new.csv --serve model.npz

With --checkpoints, a run that is killed goes on where it was. --kill-at shows that.

Ids are any text, and need no vocabulary. The rows of all features travel together, and RowAdagrad
runs on the servers. A small network on top is trained by averaging its gradients. The exported
model is served by plain numpy and torch, with no job.
"""

import argparse
import os
import signal
import sys
import zipfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import numpy as np
import torch
from clicks_file import Clicks, read_clicks, read_features
from common import Array
from sklearn.metrics import roc_auc_score
from torch import nn

import psvar.torch


def network(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))


class Model(nn.Module):
    def __init__(self, clicks: Clicks, args: argparse.Namespace) -> None:
        super().__init__()
        self.features = psvar.torch.EmbeddingCollection()
        for number, name in enumerate(clicks.columns):
            kind = psvar.torch.EmbeddingBag if name in clicks.bags else psvar.torch.Embedding
            # A module's name may have no dot, and a column's may.
            self.features[f"column{number}"] = kind(
                None, args.width, name, optimizer=psvar.optim.RowAdagrad(args.lr), init=0,
                max_rows=args.max_rows, evict=args.evict, min_count=args.min_count,
            )  # fmt: skip
        self.head = network(len(self.features) * args.width)

    def forward(self, columns: list[list[Array]]) -> torch.Tensor:
        """Each column has its keys, and for a bag also the offsets."""
        tensors = ([*map(torch.from_numpy, arrays)] for arrays in columns)
        rows = self.features(dict(zip(self.features, tensors, strict=True)))
        return self.head(torch.cat(list(rows.values()), dim=1))[:, 0]

    def export(self, path: Path, clicks: Clicks) -> None:
        arrays = {f"head.{name}": each.numpy() for name, each in self.head.state_dict().items()}
        for table in (module.table for module in self.features.values()):
            arrays |= {f"{table.name}.keys": table.keys(), f"{table.name}.rows": table.pull()}
        common.save_arrays(path, columns=list(clicks.columns), bags=list(clicks.bags), **arrays)


def serve(args: argparse.Namespace) -> None:
    """Prints the chance of a click for each example."""
    try:
        with np.load(args.serve) as file:
            saved = dict(file)
        names, bags = saved["columns"].tolist(), saved["bags"].tolist()
    except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        raise common.InputError(f"{args.serve} is no model from --save: {error}") from None
    clicks = read_features(args.clicks, names, bags, args.encoding)
    features = []
    for name, (ids, *offsets) in zip(
        names, clicks.take(np.arange(len(clicks.labels))), strict=True
    ):
        keys, rows = saved[f"{name}.keys"], saved[f"{name}.rows"]
        found = np.zeros((len(ids), rows.shape[1]), rows.dtype)  # An id with no row reads as 0.
        is_known = np.isin(ids, keys)
        found[is_known] = rows[keys.searchsorted(ids[is_known])]
        places = torch.arange(len(ids))
        starts = torch.from_numpy(offsets[0]) if offsets else places
        features.append(nn.functional.embedding_bag(places, torch.from_numpy(found), starts))
    inputs = torch.cat(features, dim=1)
    head = network(inputs.shape[1]).requires_grad_(False)
    head.load_state_dict({key: torch.from_numpy(saved[f"head.{key}"]) for key in head.state_dict()})
    np.savetxt(sys.stdout, head(inputs).sigmoid(), "%.6f")


def train(args: argparse.Namespace) -> None:
    def read() -> tuple[Clicks, Array, Array]:
        clicks = read_clicks(args.clicks, args.label, args.bags, args.encoding)
        training, held_out = common.split(len(clicks.labels), args.held_out, args.seed)
        if len(set(clicks.labels[held_out])) < 2:
            raise common.InputError("the held-out examples all have one label, and so no AUC.")
        return clicks, training, held_out

    clicks, training, held_out = common.prepare(read, [args.clicks], args.save)
    torch.manual_seed(args.seed)
    model, labels = Model(clicks, args), torch.from_numpy(clicks.labels)
    optimizer = torch.optim.Adam(model.head.parameters(), 0.003)

    loop = common.Training(len(training), args.batch, args)
    steps = loop.steps(state={"model": model, "optimizer": optimizer})
    for done, (step, rows) in enumerate(steps):
        if done == step == args.kill_at and psvar.worker_id() == 0:  # So not once it has resumed.
            os.kill(os.getpid(), signal.SIGKILL)
        batch = training[rows]
        optimizer.zero_grad()
        scores = model(clicks.take(batch))
        loss = nn.functional.binary_cross_entropy_with_logits(
            scores, labels[batch], reduction="sum"
        )
        workers = len(psvar.live_workers())
        (loss * workers / args.batch).backward()  # The workers' mean is the batch's.
        psvar.torch.average_gradients(model.head)
        optimizer.step()
        psvar.step()  # One update of all tables.
        loop.add(loss.item(), len(batch))

    if psvar.worker_id() == psvar.live_workers()[0]:
        with torch.no_grad():  # Which makes no rows.
            auc = roc_auc_score(labels[held_out], model(clicks.take(held_out)))
        tables = psvar.stats()["tables"].values()
        total = {name: sum(table[name] for table in tables) for name in next(iter(tables))}
        print(
            f"{len(labels):,} examples, {len(tables)} features, {total['rows']:,} rows; "
            f"{total['evicted']:,} evicted, {total['dropped']:,} pushes dropped"
        )
        print(f"held-out AUC {auc:.4f} with {psvar.num_workers()} workers")
        if args.save:
            model.export(args.save, clicks)


if __name__ == "__main__":
    parser = common.parser_for(__doc__.splitlines()[0], epochs=1, batch=256, held_out=0.2)
    add = parser.add_argument
    add("clicks", type=Path, help="a CSV file or the like, with a header")
    add("--label", default="click", help="the column of 0 and 1; all others are features")
    add("--bags", nargs="+", default=[], metavar="COLUMN", help="those with ids like a|b|c")
    add("--width", type=common.count, default=8, help="of a row")
    add("--lr", type=common.positive, default=0.05, help="RowAdagrad's learning rate")
    add("--max-rows", type=common.count, help="of each table")
    add("--evict", choices=["lru", "lfu"], default="lru", help="which rows go beyond that")
    add("--min-count", type=common.count, default=1, help="the push at which an id gets a row")
    add("--kill-at", type=common.count, metavar="STEP", help="kill a fresh run there, as a trial")
    add("--serve", type=Path, metavar="MODEL", help="train nothing: score the file with this model")
    args = parser.parse_args()
    if args.kill_at and not (args.checkpoints and args.kill_at > 2 * args.every):
        parser.error("--kill-at needs --checkpoints, and a step after the second of them")
    if args.serve:
        try:
            serve(args)
        except common.InputError as error:
            sys.exit(f"error: {error}")
    else:
        psvar.run(lambda: train(args))
