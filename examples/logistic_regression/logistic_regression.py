"""Trains a sparse two-class logistic regression on files in the libsvm format.

    python examples/logistic_regression/logistic_regression.py clicks.svm --save model.npz
    psvar run -n 4 examples/logistic_regression/logistic_regression.py day[12].svm --test day3.svm

The weights are an open table: an index is any 64-bit number, and only those that occur take
memory. FTRL runs on the servers, and its L1 penalty leaves many weights at exactly 0. In `sync`
mode the result is that of one process, to rounding.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import numpy as np
from common import Array, InputError
from libsvm_file import Examples, read_libsvm

import psvar


class Model:
    def __init__(self, args: argparse.Namespace) -> None:
        penalised = psvar.optim.FTRL(args.alpha, args.beta, args.l1, args.l2)
        free = psvar.optim.FTRL(args.alpha, args.beta, 0, 0)
        self.weights = psvar.table("weights", (None,), optimizer=penalised)
        self.intercept = psvar.table("intercept", (1,), optimizer=free)

    def margins(self, batch: Examples) -> Array:
        """The log-odds of the positive class."""
        terms = self.weights.pull(batch.keys) * batch.values
        return np.bincount(batch.owners(), terms, len(batch)) + self.intercept.pull([0])

    def descend(self, batch: Examples) -> float:
        """Pushes the gradient of these examples. Returns their summed loss."""
        margins = self.margins(batch)
        errors = np.exp(-np.logaddexp(0, -margins)) - batch.labels
        self.weights.push(batch.keys, grad=errors[batch.owners()] * batch.values)
        self.intercept.push([0], grad=[errors.sum()])
        return summed_loss(margins, batch.labels)


def summed_loss(margins: Array, labels: Array) -> float:
    return float(np.logaddexp(0, np.where(labels, -margins, margins)).sum())


def read(args: argparse.Namespace) -> tuple[Examples, Examples]:
    """The examples to train on, and those held out."""
    training = read_libsvm(args.files, args.encoding)
    if args.test:
        return training, read_libsvm([args.test], args.encoding)
    training, held_out = map(training.take, common.split(len(training), args.held_out, args.seed))
    if any(len(np.unique(part.labels)) < 2 for part in (training, held_out)):
        raise InputError(
            "a class is too rare to be both trained on and held out. Try --held-out 0.5, or give "
            "a --test file."
        )
    return training, held_out


def report(model: Model, examples: int, held_out: Examples, save: Path | None) -> None:
    from sklearn.metrics import roc_auc_score  # Slow to import, and only worker 0 needs it.

    keys = model.weights.keys(np.uint64)  # Before the score's pull adds rows.
    weights = model.weights.pull(keys)
    used = weights != 0
    margins = model.margins(held_out)
    print(f"{examples:,} examples with {len(keys):,} features, of which {used.sum():,} are used")
    print(
        f"held-out AUC {roc_auc_score(held_out.labels, margins):.4f} with {psvar.num_workers()} "
        f"workers (log loss {summed_loss(margins, held_out.labels) / len(held_out):.4f})"
    )
    if save:
        intercept = model.intercept.pull([0])[0]
        common.save_arrays(save, indices=keys[used], weights=weights[used], intercept=intercept)


def main(args: argparse.Namespace) -> None:
    inputs = [*args.files, args.test] if args.test else args.files
    training, held_out = common.prepare(lambda: read(args), inputs, args.save)
    model = Model(args)

    loop = common.Training(len(training), args.batch, args)
    for _, rows in loop.steps():
        loop.add(model.descend(training.take(rows)), len(rows))
        psvar.step()

    if psvar.worker_id() == psvar.live_workers()[0]:
        report(model, len(training), held_out, args.save)


if __name__ == "__main__":
    parser = common.parser_for(__doc__.splitlines()[0], epochs=3, batch=1024, held_out=0.2)
    add = parser.add_argument
    add("files", type=Path, nargs="+", help="lines of `label index:value ...`")
    add("--test", type=Path, metavar="FILE", help="score on this file, and hold nothing out")
    add("--alpha", type=common.positive, default=0.1, help="FTRL's learning rate")
    add("--beta", type=common.positive, default=1.0, help="damps a feature's first steps")
    add("--l1", type=common.not_negative, default=1.0, help="penalty that sets weights to 0")
    add("--l2", type=common.not_negative, default=1.0, help="penalty on large weights")
    args = parser.parse_args()
    psvar.run(lambda: main(args))
