"""One learner, several actors and an evaluator learn a Gymnasium task by policy gradients.

The learner is the job's only worker, and publishes its weights. The others are observers. Each
actor publishes its rollouts under a name of its own, and the evaluator scores the newest weights.

    psvar run -n 4 --observers 3 examples/reinforcement/actor_learner.py --plot returns.png
"""

import argparse
import sys
from typing import Any

import numpy as np
from environments import Array, count, make, parser_for, play, plot, shape_of
from tqdm import trange

import psvar

DISCOUNT = 0.99
RATE = 0.03
EVALUATION_EPISODES = 5


def probabilities(weights: Array, observations: Array) -> Array:
    logits = observations @ weights
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def discounted(rewards: Array) -> Array:
    returns = rewards.astype(float)
    for step in reversed(range(len(returns) - 1)):
        returns[step] += DISCOUNT * returns[step + 1]
    return returns


def rollout(env: Any, weights: Array, steps: int, rng: np.random.Generator) -> dict[str, Array]:
    """Always so many steps, as a published name keeps its shapes."""

    def sample(observation: Array) -> int:
        return int(np.argmax(observation @ weights + rng.gumbel(size=weights.shape[1])))

    episodes = []
    while sum(len(each.rewards) for each in episodes) < steps:
        episodes.append(play(env, sample, int(rng.integers(2**31))))
    observations = np.concatenate([each.observations for each in episodes])
    actions = np.concatenate([each.actions for each in episodes])
    returns = np.concatenate([discounted(each.rewards) for each in episodes])
    kept = rng.choice(len(actions), steps, replace=False)
    chances = probabilities(weights, observations)[np.arange(len(actions)), actions]
    columns = {
        "observations": observations,
        "actions": actions,
        "returns": returns,
        "chances": chances,
    }
    return {name: column[kept] for name, column in columns.items()}


def gradient(weights: Array, batch: dict[str, Array]) -> Array:
    """The actor's weights may be a few versions old, so its steps count by importance."""
    chances, rows = probabilities(weights, batch["observations"]), np.arange(len(batch["actions"]))
    importance = np.minimum(chances[rows, batch["actions"]] / batch["chances"], 1)
    advantages = (batch["returns"] - batch["returns"].mean()) / (batch["returns"].std() + 1e-8)
    chances[rows, batch["actions"]] -= 1
    return batch["observations"].T @ (chances * (importance * advantages)[:, None]) / len(rows)


def learn(env: Any, actors: int, args: argparse.Namespace) -> None:
    weights = psvar.shared(np.zeros(shape_of(env)), "weights", optimizer=psvar.optim.Adam(RATE))
    updates = trange(args.updates, unit="update")
    if args.checkpoints:
        updates = psvar.resumable(updates, args.checkpoints, every=args.every)
    psvar.publish(weights)
    seen = [0] * actors
    for update in updates:
        actor = update % actors
        if not (found := psvar.latest(f"rollout {actor}", after=seen[actor])):
            sys.exit(f"actor {actor} has left")
        seen[actor], batch = found
        weights.push(grad=gradient(weights.value, batch))
        psvar.publish(weights.pull())


def act(env: Any, actor: int, args: argparse.Namespace) -> None:
    rng, version = np.random.default_rng([args.seed, actor]), 0
    while found := psvar.latest(after=version):  # None once the learner has left
        version, weights = found
        psvar.publish(rollout(env, weights, args.steps, rng), f"rollout {actor}")


def evaluate(env: Any, args: argparse.Namespace) -> None:
    versions, scores = [0], []
    while found := psvar.latest(after=versions[-1]):
        version, weights = found
        episodes = (
            play(env, lambda x: int(np.argmax(x @ weights)), seed)  # noqa: B023
            for seed in range(EVALUATION_EPISODES)
        )
        versions.append(version)
        scores.append(float(np.mean([each.rewards.sum() for each in episodes])))
    print(
        f"mean return {scores[-1]:.1f} at version {versions[-1]}, after {len(scores)} evaluations"
    )
    if args.plot:
        plot(args.plot, versions[1:], scores, "version of the weights", args.env)


def main() -> None:
    parser = parser_for(__doc__.partition("\n")[0])
    parser.add_argument("--updates", type=count, default=150, help="steps of the learner")
    parser.add_argument("--steps", type=count, default=1000, help="in a rollout")
    args = parser.parse_args()
    env = make(args.env)
    with psvar.init():
        actors, me = psvar.stats()["observers"] - 1, psvar.worker_id()
        if psvar.num_workers() > 1 or actors < 1:
            cure = "error: start one worker and 2 observers or more, as with -n 4 --observers 3."
            sys.exit(cure if me == 0 else 0)
        if not psvar.is_observer():
            learn(env, actors, args)
        elif me <= actors:
            act(env, me - 1, args)
        else:
            evaluate(env, args)


if __name__ == "__main__":
    main()
