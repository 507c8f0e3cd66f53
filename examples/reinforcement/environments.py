"""What the two examples share: a Gymnasium task with discrete actions, and the plot."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

from common import Array, InputError, add_checkpoint_options, check_destination, count, natural

__all__ = ["Array", "Episode", "count", "make", "parser_for", "play", "plot", "shape_of"]


class Episode(NamedTuple):
    observations: Array
    actions: Array
    rewards: Array


def parser_for(summary: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--env", default="CartPole-v1", help="a task with discrete actions")
    parser.add_argument("--plot", type=_plot_file, metavar="FILE", help="draw the returns here")
    parser.add_argument("--seed", type=natural, default=0, help="of everything that is random")
    add_checkpoint_options(parser, every=10)
    return parser


def _plot_file(text: str) -> Path:
    """Better known now than after the training."""
    try:
        check_destination(path := Path(text), [])
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("--save ")) from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    return path


def make(name: str) -> Any:
    try:
        env = gymnasium.make(name)
    except gymnasium.error.Error as error:
        sys.exit(f"error: --env {name}: {error}")
    is_vector = len(env.observation_space.shape or ()) == 1
    if not (is_vector and isinstance(env.action_space, gymnasium.spaces.Discrete)):
        sys.exit(f"error: --env {name} needs a vector of observations, and discrete actions.")
    return env


def shape_of(env: Any) -> tuple[int, int]:
    """Of a linear policy: observations by actions."""
    return env.observation_space.shape[0], int(env.action_space.n)


def play(env: Any, policy: Callable[[Array], int], seed: int) -> Episode:
    observation, steps, is_over = env.reset(seed=seed)[0], [], False
    while not is_over:
        action = policy(observation)
        following, reward, *ends, _ = env.step(action)
        steps.append((observation, action, reward))
        observation, is_over = following, any(ends)
    return Episode(*map(np.array, zip(*steps, strict=True)))


def plot(path: Path, x: Sequence[int], returns: Sequence[float], x_label: str, title: str) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6, 3.5), layout="constrained")).subplots()
    axes.plot(x, returns)
    axes.set(xlabel=x_label, ylabel="mean return", title=title)
    figure.savefig(path)
