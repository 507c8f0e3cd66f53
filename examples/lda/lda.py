"""Finds the topics of a text that has a document on each line, by LDA with Gibbs sampling.

    python examples/lda/lda.py news.txt --topics 20
    psvar run -n 4 examples/lda/lda.py news.txt --topics 20 --plot topics.png

The sampler is the collapsed one of Griffiths and Steyvers (2004), except that the counts of words
change only between steps. A worker pulls the rows of its batch's words, and pushes the few counts
that have changed. In `sync` mode the result is that of one process, bit for bit.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import numba
import numpy as np
from common import Array, InputError
from text_file import read_text

import psvar

NO_TOPIC = -1  # Of a token that has not been sampled yet.
SHOWN_WORDS = 10


class Model:
    """All its state is in tables, so any worker can take any document."""

    def __init__(self, words: Array, bounds: Array, args: argparse.Namespace) -> None:
        self.words, self.bounds, self.args = words, bounds, args
        self.topics = psvar.table("topic of each token", words.shape, "int16", init=NO_TOPIC)
        self.counts = psvar.table("counts", (words.max() + 1, args.topics), "int32")
        self.totals = psvar.table("totals", (args.topics,), "int64")

    def resample(self, documents: Array, step: int) -> tuple[float, int]:
        """Returns the summed loss of their tokens, and how many those are."""
        lengths = self.bounds[documents + 1] - self.bounds[documents]
        shifts = self.bounds[documents + 1] - lengths.cumsum()
        tokens = np.arange(lengths.sum()) + shifts.repeat(lengths)
        words, old = self.words[tokens], self.topics.pull(tokens)
        rows, places = np.unique(words, return_inverse=True)
        counts = self.counts.pull(rows)
        alpha, beta = self.args.alpha, self.args.beta
        totals = self.totals.pull() + beta * self.counts.shape[0]
        seeds = np.random.default_rng([self.args.seed, step]).integers(2**31) + documents
        new, loss = draw_topics(places, old, lengths, seeds, counts, totals, alpha, beta)

        moved = new != old
        self.topics.put(tokens[moved], new[moved])
        for chosen, topics, change in (moved, new, 1), (moved & (old != NO_TOPIC), old, -1):
            self.counts.push_at(words[chosen], topics[chosen], change)
            self.totals.push(slice(None), change * np.bincount(topics[chosen], None, len(totals)))
        return loss, len(tokens)


@numba.njit(nogil=True, cache=True)  # Without the GIL, this worker goes on serving its rows.
def draw_topics(
    words: Array,
    old: Array,
    lengths: Array,
    seeds: Array,
    counts: Array,
    totals: Array,
    alpha: float,
    beta: float,
) -> tuple[Array, float]:
    """The loss of a token is -log of its word's probability, given all other tokens."""
    new, loss, end, topics = old.copy(), 0.0, 0, len(totals)
    chances = np.empty(topics)
    for document, length in enumerate(lengths):
        np.random.seed(seeds[document])  # So that the draws are the same on any worker.
        start, end = end, end + length
        in_document = np.zeros(topics + 1)  # The last place is that of NO_TOPIC.
        for token in range(start, end):
            in_document[old[token]] += 1
        for token in range(start, end):
            of_word, own, total = counts[words[token]], old[token], 0.0
            in_document[own] -= 1
            for k in range(topics):
                share = (of_word[k] - (k == own) + beta) / (totals[k] - (k == own))
                total += (in_document[k] + alpha) * share
                chances[k] = total
            new[token] = np.searchsorted(chances[:-1], np.random.random() * total)
            in_document[new[token]] += 1
            loss -= np.log(total / (length - 1 - in_document[NO_TOPIC] + topics * alpha))
    return new, loss


def read(args: argparse.Namespace) -> tuple[Array, Array, Array]:
    """The vocabulary, each token's place in it, and where the documents begin and end."""
    vocabulary, text = read_text(args.text, args.min_count, args.verbatim, args.encoding)
    pairs = np.unique(text.lines.astype(np.int64) * len(vocabulary) + text.words)
    documents = len(np.unique(text.lines))
    is_kept = np.bincount(pairs % len(vocabulary)) <= args.max_share * documents
    if is_kept.sum() < 2:
        raise InputError(
            f"nearly every word of {args.text} is in over {args.max_share:.0%} of its {documents} "
            "line(s). Put a document on each line, or raise --max-share."
        )
    text = text.take(is_kept[text.words])
    bounds = np.flatnonzero(np.diff(text.lines, prepend=-1, append=-1))
    return np.array(vocabulary, object)[is_kept], (is_kept.cumsum() - 1)[text.words], bounds


def describe(counts: Array, vocabulary: Array) -> list[tuple[float, str]]:
    """Each topic's share of the tokens, and the words that most set it apart."""
    shares = counts.sum(axis=0) / counts.sum()
    expected = np.outer(counts.sum(axis=1), shares)
    best = np.argsort(-counts * np.log((counts + 1) / (expected + 1)), axis=0, kind="stable")
    return [(share, " ".join(vocabulary[best[:SHOWN_WORDS, k]])) for k, share in enumerate(shares)]


def plot(path: Path, losses: dict[int, float], topics: list[tuple[float, str]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(list(losses), np.exp(list(losses.values())))
    left.set(xlabel="epoch", ylabel="perplexity of a token, given all others")
    shares, words = zip(*sorted(topics)[-25:], strict=True)
    right.barh(range(len(shares)), shares, tick_label=[" ".join(w.split()[:6]) for w in words])
    right.set(xlabel="share of the tokens")
    figure.savefig(path)


def main(args: argparse.Namespace) -> None:
    vocabulary, words, bounds = common.prepare(
        lambda: read(args), [args.text], args.save, args.plot
    )
    model = Model(words, bounds, args)

    loop = common.Training(len(bounds) - 1, args.batch, args)
    for step, documents in loop.steps():
        loop.add(*model.resample(documents, step))
        psvar.step()

    if psvar.worker_id() == psvar.live_workers()[0]:
        topics = describe(counts := model.counts.pull(), vocabulary)
        print(f"{len(bounds) - 1:,} documents, {len(words):,} tokens, {len(vocabulary):,} words")
        for number, (share, best) in enumerate(topics):
            print(f"{number:3} {share:6.1%}  {best}")
        if args.save:
            common.save_arrays(args.save, words=vocabulary.astype(str), counts=counts)
        if args.plot:
            plot(args.plot, loop.losses, topics)


if __name__ == "__main__":
    parser = common.parser_for(__doc__.splitlines()[0], epochs=100, batch=4096)
    add = parser.add_argument
    topic_count = common.number(int, "a whole number from 2 to 32,767", lambda n: 2 <= n < 2**15)
    add("text", type=Path, help="plain text, with a document on each line")
    add("--verbatim", action="store_true", help="split at spaces only: keep case and punctuation")
    add("--topics", type=topic_count, default=20, help="how many to find")
    add("--alpha", type=common.positive, default=0.1, help="prior count of a topic in a document")
    add("--beta", type=common.positive, default=0.01, help="prior count of a word in a topic")
    add("--min-count", type=common.count, default=5, help="leave out rarer words")
    add("--max-share", type=common.positive, default=0.2, help="and those in more of the documents")
    add("--plot", type=common.picture, metavar="FILE.png", help="draw the perplexity and topics")
    args = parser.parse_args()
    psvar.run(lambda: main(args))
