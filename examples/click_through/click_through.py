"""Learns to predict clicks from a table of ids, with a bounded embedding table for each column.

    python examples/click_through/click_through.py clicks.csv --bags genres words
    psvar run -n 4 examples/click_through/click_through.py clicks.csv --max-rows 100000

Ids are any text, and need no vocabulary. The rows of all features travel together, and RowAdagrad
runs on the servers. A small network on top is trained by averaging its gradients.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import torch
from clicks_file import Clicks, read_clicks
from common import Array
from sklearn.metrics import roc_auc_score
from torch import nn

import psvar.torch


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
        inputs = len(self.features) * args.width
        self.head = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, columns: list[list[Array]]) -> torch.Tensor:
        """Each column has its keys, and for a bag also the offsets."""
        tensors = ([*map(torch.from_numpy, arrays)] for arrays in columns)
        rows = self.features(dict(zip(self.features, tensors, strict=True)))
        return self.head(torch.cat(list(rows.values()), dim=1))[:, 0]

    def save(self, path: Path) -> None:
        arrays = {f"head.{name}": each.numpy() for name, each in self.head.state_dict().items()}
        for table in (module.table for module in self.features.values()):
            arrays |= {f"{table.name}.keys": table.keys(), f"{table.name}.rows": table.pull()}
        common.save_arrays(path, **arrays)


def main(args: argparse.Namespace) -> None:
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
    for _, rows in loop.steps(state={"model": model, "optimizer": optimizer}):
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
            model.save(args.save)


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
    args = parser.parse_args()
    psvar.run(lambda: main(args))
