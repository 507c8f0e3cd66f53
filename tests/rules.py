"""A user's own rule and schedule, importable on every rank, and oracles for the built-in ones."""

import numpy as np

import psvar


class SignMomentum(psvar.optim.Optimizer):
    slots = 1

    def __init__(self, lr):
        self.lr = lr

    def update(self, value, grad, state, count, lr):
        (signs,) = state
        signs += np.sign(grad)
        value -= lr * signs


def tenfold(done):
    """With gradients of 1, each update leaves a digit of its own in the value."""
    return 10.0**done


def adam(start, grads, lr):
    """Algorithm 1 of Kingma and Ba, with its default constants."""
    value, mean, squares = start, 0, 0
    for count, grad in enumerate(grads, 1):
        mean, squares = 0.9 * mean + 0.1 * grad, 0.999 * squares + 0.001 * grad**2
        unbiased, size = mean / (1 - 0.9**count), np.sqrt(squares / (1 - 0.999**count))
        value = value - lr * unbiased / (size + 1e-8)
    return value
