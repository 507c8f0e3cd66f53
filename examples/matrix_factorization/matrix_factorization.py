"""Learns to predict ratings from a table of user, item and rating.

    python examples/matrix_factorization/matrix_factorization.py ratings.csv --save factors.npz
    psvar run -n 4 examples/matrix_factorization/matrix_factorization.py ratings.csv --columns 2 1 3

A rating is predicted as mean + user bias + item bias + user factors . item factors. Users and
items are rows of two tables, and Adagrad runs on the servers. In `sync` mode the result is that
of one process, to rounding.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import numpy as np
from common import Array
from ratings_file import Ratings, read_ratings

import psvar

STARTING_SPREAD = 0.03


class Model:
    """A row is a bias and then the factors, for ratings scaled to mean 0 and deviation 1."""

    def __init__(self, ratings: Ratings, training: Array, args: argparse.Namespace) -> None:
        self.ratings, self.l2 = ratings, args.l2
        self.mean = ratings.values[training].mean()
        self.deviation = ratings.values[training].std() or 1.0  # One --lr suits any scale.
        self.users, self.items = (
            psvar.table(
                name,
                (len(ids), 1 + args.factors),
                init=psvar.normal(STARTING_SPREAD, seed=2 * args.seed + side),
                optimizer=psvar.optim.Adagrad(args.lr, initial_accumulator_value=0.1),
            )
            for side, (name, ids) in enumerate(
                [("users", ratings.user_ids), ("items", ratings.item_ids)]
            )
        )

    def descend(self, batch: Array) -> float:
        """Pushes the gradients of these ratings. Returns their summed squared error."""
        user_rows, item_rows = self.ratings.users[batch], self.ratings.items[batch]
        users, items = self.users.pull(user_rows), self.items.pull(item_rows)
        truth = (self.ratings.values[batch] - self.mean) / self.deviation
        errors = (predict(users, items) - truth).astype(np.float32)
        self.users.push(user_rows, grad=gradient(errors, users, items, self.l2))
        self.items.push(item_rows, grad=gradient(errors, items, users, self.l2))
        return float(errors @ errors) * self.deviation**2

    def rmse(self, indices: Array) -> float:
        users = self.users.pull(self.ratings.users[indices])
        items = self.items.pull(self.ratings.items[indices])
        errors = self.mean + self.deviation * predict(users, items) - self.ratings.values[indices]
        return float(np.sqrt(np.mean(errors**2)))

    def save(self, path: Path) -> None:
        """In the file's own units."""
        users, items = self.users.pull(), self.items.pull()
        scale = np.float32(self.deviation)
        common.save_arrays(
            path,
            mean=self.mean,
            user_ids=self.ratings.user_ids,
            user_biases=users[:, 0] * scale,
            user_factors=users[:, 1:] * np.sqrt(scale),
            item_ids=self.ratings.item_ids,
            item_biases=items[:, 0] * scale,
            item_factors=items[:, 1:] * np.sqrt(scale),
        )


def predict(users: Array, items: Array) -> Array:
    return users[:, 0] + items[:, 0] + np.einsum("ij,ij->i", users[:, 1:], items[:, 1:])


def gradient(errors: Array, own: Array, other: Array, l2: float) -> Array:
    slope = errors[:, None] * other
    slope[:, 0] = errors
    return slope + l2 * own


def main(args: argparse.Namespace) -> None:
    def read() -> tuple[Ratings, Array, Array]:
        ratings = read_ratings(args.ratings, args.columns, args.encoding, args.separator)
        return ratings, *common.split(len(ratings.values), args.held_out, args.seed)

    ratings, training, held_out = common.prepare(read, [args.ratings], args.save)
    model = Model(ratings, training, args)

    loop = common.Training(len(training), args.batch, args)
    for _, rows in loop.steps():
        loop.add(model.descend(training[rows]), len(rows))
        psvar.step()

    if psvar.worker_id() == psvar.live_workers()[0]:
        users, items = len(ratings.user_ids), len(ratings.item_ids)
        baseline = np.sqrt(np.mean((ratings.values[held_out] - model.mean) ** 2))
        print(f"{len(ratings.values):,} ratings by {users:,} users of {items:,} items")
        print(
            f"held-out RMSE {model.rmse(held_out):.4f} with {len(psvar.live_workers())} workers "
            f"(the mean alone gives {baseline:.4f})"
        )
        if args.save:
            model.save(args.save)


if __name__ == "__main__":
    parser = common.parser_for(__doc__.splitlines()[0], epochs=15, batch=4096, held_out=0.2)
    add = parser.add_argument
    add("ratings", type=Path, help="a CSV file or the like")
    add("--columns", nargs=3, metavar=("USER", "ITEM", "RATING"), help="names, or numbers from 1")
    add("--separator", help="between columns, if it is not plain from the first row, such as ::")
    add("--factors", type=common.count, default=32, help="for each user and item")
    add("--lr", type=common.positive, default=0.1, help="Adagrad's learning rate")
    add("--l2", type=common.not_negative, default=0.12, help="penalty on large rows")
    args = parser.parse_args()
    psvar.run(lambda: main(args))
