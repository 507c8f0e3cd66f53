"""Evolution strategies learn a Gymnasium task, with episodes of very different lengths.

A perturbation is a slice of a noise table that each host holds once. Whichever worker is free tries
the next one. The result does not depend on who that is, nor on the number of workers.

    psvar run -n 4 examples/reinforcement/evolution_strategies.py --plot returns.png
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from environments import Array, count, make, parser_for, play, plot, shape_of
from tqdm import tqdm

import psvar

NOISE_ELEMENTS = 1 << 22
SIGMA = 0.1
RATE = 0.05


class RunningStatistics:
    """Of all observations so far, which the policy sees standardized."""

    def __init__(self, size: int) -> None:
        self.sums = np.zeros((3, size))  # of 1, x and x squared

    def standardizer(self) -> tuple[Array, Array]:
        seen, total, squares = self.sums
        if not seen.all():
            return total, np.ones_like(total)
        return total / seen, np.sqrt(np.maximum(squares / seen - (total / seen) ** 2, 1e-8))

    @staticmethod
    def of(observations: Array) -> Array:
        return np.stack([(observations.astype(float) ** power).sum(axis=0) for power in range(3)])


def try_out(
    env: Any, weights: Array, statistics: RunningStatistics, seed: int
) -> tuple[float, Array]:
    mean, deviation = statistics.standardizer()
    episode = play(env, lambda x: int(np.argmax((x - mean) / deviation @ weights)), seed)
    return float(episode.rewards.sum()), statistics.of(episode.observations)


def main() -> None:
    parser = parser_for(__doc__.partition("\n")[0])
    parser.add_argument("--generations", type=count, default=30, help="updates of the weights")
    parser.add_argument("--pairs", type=count, default=24, help="of opposite perturbations in each")
    args = parser.parse_args()
    env, rng, history = make(args.env), np.random.default_rng(args.seed), []
    weights, statistics = np.zeros(shape := shape_of(env)), RunningStatistics(shape[0])

    with psvar.init():
        table_rng = np.random.default_rng([args.seed, 1])
        noise = psvar.constant(lambda: table_rng.standard_normal(NOISE_ELEMENTS, "f4"), "noise")
        bar = tqdm(range(args.generations), unit="generation", disable=psvar.worker_id() > 0)
        generations: Iterable[int] = bar
        if args.checkpoints:
            state = {"weights": weights, "sums": statistics.sums, "history": history, "rng": rng}
            generations = psvar.resumable(bar, args.checkpoints, every=args.every, state=state)
        for _ in generations:
            starts = rng.integers(len(noise) - weights.size, size=args.pairs)
            directions = np.stack(
                [noise[start:][: weights.size].reshape(shape) for start in starts]
            )
            # Each pair has a row that one worker fills, so the sums over workers are exact.
            mine = {
                "returns": np.zeros((args.pairs, 2)),
                "sums": np.zeros((args.pairs, 3, shape[0])),
            }
            for pair in psvar.tasks(args.pairs):
                for side, sign in enumerate((SIGMA, -SIGMA)):
                    tried = weights + sign * directions[pair]
                    mine["returns"][pair, side], sums = try_out(
                        env, tried, statistics, int(starts[pair])
                    )
                    mine["sums"][pair] += sums
            found = psvar.allreduce(mine)
            returns = found["returns"]
            gains = (returns[:, 0] - returns[:, 1]) / (returns.std() + 1e-8)
            weights += RATE * np.tensordot(gains, directions, 1) / args.pairs
            statistics.sums += found["sums"].sum(axis=0)
            history.append(returns.mean())
            bar.set_postfix(mean_return=f"{history[-1]:.1f}")

        if psvar.worker_id() == 0:
            score = np.mean([try_out(env, weights, statistics, seed)[0] for seed in range(10)])
            print(f"mean return {score:.1f}, with weights of norm {np.linalg.norm(weights):.12f}")
            if args.plot:
                plot(args.plot, range(1, len(history) + 1), history, "generation", args.env)


if __name__ == "__main__":
    main()
