"""Learns word vectors from a text, by skip-gram with negative sampling.

    python examples/word2vec/word2vec.py text.txt --save vectors.txt
    psvar run -n 4 --mode async examples/word2vec/word2vec.py text.txt.gz --save vectors.bin

The objective is that of Mikolov et al. (2013). The text is cut into runs of words that share
their noise words, so that a run's scores are one matrix product. Adagrad runs on the servers,
and the next batch's rows are prefetched while this one computes.
"""

import argparse
import functools
import sys
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import numpy as np
from common import Array, InputError
from text_file import Text, read_text

import psvar

RUN_WORDS = 32
NOISE_WORDS = 32  # Drawn for each run, and weighted to count as --negative for each pair.
PASSAGE_WORDS = 256  # The text is held out in pieces of this length.
SAVED_ROWS = 10_000  # Pulled at a time, so that worker 0 never holds a whole table.


@dataclass
class Batch:
    centres: Array  # (runs, RUN_WORDS)
    targets: Array  # (runs, targets): the words in and around each run, then its noise words
    weights: Array  # (runs, RUN_WORDS, targets): how much each pair counts

    def pairs(self) -> float:
        return float(self.weights[..., :-NOISE_WORDS].sum())


class Sampler:
    """Turns text into batches."""

    def __init__(self, text: Text, args: argparse.Namespace) -> None:
        self.window, self.negative, self.seed = args.window, args.negative, args.seed
        self.runs_in_batch = -(-args.batch // RUN_WORDS)
        counts = np.bincount(text.words)
        self.noise = np.cumsum(counts**0.75)
        rarity = (args.sample or np.inf) * len(text) / counts
        self.keep = (np.sqrt(rarity) + rarity).astype(np.float32)
        self.rng = np.random.default_rng([args.seed, psvar.worker_id()])

        # word2vec draws a window of 1 to `window` for each word. These are its chances.
        self.span = np.arange(-self.window, RUN_WORDS + self.window)
        distance = np.abs(self.span - np.arange(RUN_WORDS)[:, None])
        nearness = np.maximum(self.window + 1 - distance, 0) / self.window
        self.nearness = (nearness * (distance > 0)).astype(np.float32)

    def length(self, text: Text) -> int:
        """How many words `thin` leaves, or a few less."""
        return max(round(np.minimum(self.keep, 1)[text.words].sum(dtype=float)), 1)

    def thin(self, text: Text, epoch: int) -> Text:
        """Drops some of the most frequent words, the same on every worker."""
        draws = np.random.default_rng([self.seed, epoch, 1]).random(len(text), np.float32)
        draws /= self.keep[text.words]
        last = self.length(text) - 1  # The limit is about 1, and gives all epochs as many runs.
        return text.take(draws <= np.partition(draws, last)[last])

    def batch(self, text: Text, starts: Array) -> Batch:
        places = starts[:, None] + self.span
        words, lines = text.words.take(places, mode="clip"), text.lines.take(places, mode="clip")
        inside = (places >= 0) & (places < len(text))
        run = slice(self.window, -self.window)
        paired = (lines[:, run, None] == lines[:, None]) & inside[:, run, None] & inside[:, None]
        context = paired * self.nearness
        share = context.sum(axis=2, keepdims=True) * (self.negative / NOISE_WORDS)
        draws = self.rng.uniform(0, self.noise[-1], (len(starts), NOISE_WORDS))
        return Batch(
            centres=words[:, run],
            targets=np.concatenate([words, np.searchsorted(self.noise, draws)], axis=1),
            weights=np.concatenate([context, share.repeat(NOISE_WORDS, axis=2)], axis=2),
        )


class Model:
    def __init__(self, words: int, args: argparse.Namespace) -> None:
        shape, limit = (words, args.dimensions), 1 / args.dimensions
        adagrad = psvar.optim.Adagrad(args.lr, initial_accumulator_value=1.0)
        start = psvar.uniform(-limit, limit, seed=args.seed)
        self.vectors = psvar.table("vectors", shape, init=start, optimizer=adagrad)
        self.contexts = psvar.table("contexts", shape, optimizer=adagrad)

    def prefetch(self, batch: Batch) -> tuple[Batch, psvar.Prefetch, psvar.Prefetch]:
        return batch, self.vectors.prefetch(batch.centres), self.contexts.prefetch(batch.targets)

    def descend(self, batch: Batch, centres: Array, targets: Array) -> float:
        """Pushes the gradients of this batch. Returns its summed loss."""
        loss, slopes = loss_and_slopes(batch, centres, targets)
        self.vectors.push(batch.centres, grad=slopes @ targets)
        self.contexts.push(batch.targets, grad=slopes.swapaxes(1, 2) @ centres)
        return loss

    def save(self, path: Path, vocabulary: list[str], dimensions: int) -> None:
        """In word2vec's binary format if the name ends in .bin, else in its text format."""
        numbers = " ".join(["%.6g"] * dimensions)
        with path.open("wb") as file:
            file.write(f"{len(vocabulary)} {dimensions}\n".encode())
            for start in range(0, len(vocabulary), SAVED_ROWS):
                words = vocabulary[start : start + SAVED_ROWS]
                vectors = self.vectors.pull(range(start, start + len(words)))
                for word, vector in zip(words, vectors, strict=True):
                    if path.suffix == ".bin":
                        row = vector.astype("<f4").tobytes()
                    else:
                        row = (numbers % tuple(vector.tolist())).encode()
                    file.write(word.encode() + b" " + row + b"\n")


def loss_and_slopes(batch: Batch, centres: Array, targets: Array) -> tuple[float, Array]:
    """The summed loss, and its derivative by the score of each pair."""
    signs = np.full(targets.shape[1], -1, np.float32)
    signs[-NOISE_WORDS:] = 1
    odds_of_error = np.exp((centres @ targets.swapaxes(1, 2) * signs).clip(-30, 30))
    loss = np.vdot(batch.weights, np.log(1 + odds_of_error))
    return float(loss), batch.weights * signs * odds_of_error / (1 + odds_of_error)


def train(model: Model, sampler: Sampler, text: Text, args: argparse.Namespace) -> None:
    loop = common.Training(-(-sampler.length(text) // RUN_WORDS), sampler.runs_in_batch, args)
    thinned = functools.lru_cache(1)(functools.partial(sampler.thin, text))

    def prefetch(step: int, runs: Array) -> tuple[Batch, psvar.Prefetch, psvar.Prefetch]:
        return model.prefetch(sampler.batch(thinned(step // loop.steps_in_epoch), runs * RUN_WORDS))

    coming, with_next = None, pairwise(chain(loop.batches, [None]))
    for step, (runs, next_runs) in loop.steps(with_next, local={"noise": sampler.rng}):
        batch, centres, targets = coming or prefetch(step, runs)
        coming = None if next_runs is None else prefetch(step + 1, next_runs)
        loop.add(model.descend(batch, centres.result(), targets.result()), batch.pairs())
        psvar.step()


def held_out_loss(model: Model, sampler: Sampler, held_out: Text) -> float:
    """The mean loss of a pair and its noise words. The workers share the work."""
    text = sampler.thin(held_out, epoch=0)
    mine = np.arange(0, len(text), RUN_WORDS)[psvar.worker_id() :: psvar.num_workers()]
    totals = np.zeros(2)
    for first in range(0, len(mine), sampler.runs_in_batch):
        batch = sampler.batch(text, mine[first : first + sampler.runs_in_batch])
        centres, targets = model.vectors.pull(batch.centres), model.contexts.pull(batch.targets)
        totals += loss_and_slopes(batch, centres, targets)[0], batch.pairs()
    loss, pairs = psvar.allreduce(totals)
    return loss / pairs if pairs else np.nan


def read(args: argparse.Namespace) -> tuple[list[str], Text, Array]:
    """The vocabulary, the text, and for each word whether it is held out."""
    vocabulary, text = read_text(args.text, args.min_count, args.verbatim, args.encoding)
    if not (text.lines[1:] == text.lines[:-1]).any():
        raise InputError(f"no line of {args.text} has two words. A context ends with its line.")
    passages = -(-len(text) // PASSAGE_WORDS)
    if passages < 2:
        raise InputError(f"{args.text} is too short: it needs over {PASSAGE_WORDS} frequent words.")
    share = np.clip(args.held_out, 1 / passages, 1 - 1 / passages)
    held_out = np.isin(np.arange(passages), common.split(passages, share, args.seed)[1])
    held_out = held_out.repeat(PASSAGE_WORDS)[: len(text)]
    text.lines[1:] += np.cumsum(held_out[1:] != held_out[:-1])  # No context spans a gap.
    return vocabulary, text, held_out


def main(args: argparse.Namespace) -> None:
    vocabulary, text, held_out = common.prepare(lambda: read(args), [args.text], args.save)
    sampler, model = Sampler(text, args), Model(len(vocabulary), args)
    train(model, sampler, text.take(~held_out), args)

    loss = held_out_loss(model, sampler, text.take(held_out))
    if psvar.worker_id() == psvar.live_workers()[0]:
        baseline = np.log1p(args.negative) + args.negative * np.log1p(1 / args.negative)
        print(f"{len(text):,} words, {len(vocabulary):,} different")
        print(
            f"held-out loss {loss:.4f} with {psvar.num_workers()} workers "
            f"(one score for all pairs gives {baseline:.4f})"
        )
        if args.save:
            model.save(args.save, vocabulary, args.dimensions)


if __name__ == "__main__":
    parser = common.parser_for(__doc__.splitlines()[0], epochs=5, batch=4096, held_out=0.01)
    add = parser.add_argument
    add("text", type=Path, help="plain text, with a sentence or a paragraph on each line")
    add("--verbatim", action="store_true", help="split at spaces only: keep case and punctuation")
    add("--dimensions", type=common.count, default=100, help="of a vector")
    add("--window", type=common.count, default=5, help="greatest distance to a context word")
    add("--negative", type=common.count, default=5, help="noise words for each pair")
    add("--min-count", type=common.count, default=5, help="leave out rarer words")
    add("--sample", type=common.not_negative, default=1e-3, help="thin out words above this share")
    add("--lr", type=common.positive, default=0.1, help="Adagrad's learning rate")
    args = parser.parse_args()
    psvar.run(lambda: main(args))
