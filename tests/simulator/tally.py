"""An update rule that keeps a record of its runs, and what that record must be in the end."""

from collections import defaultdict

from psvar.optim import Optimizer
from simulator.violation import Violation

CONSTANT_RATE = 0.5


def schedule(done):
    return done + 1


class Tally(Optimizer):
    """It adds as plain pushes do, so the ledgers hold. Its state sums its runs and their rates."""

    slots = 2

    def __init__(self, rule):
        self.lr = schedule if rule == "schedule" else CONSTANT_RATE

    def update(self, value, grad, state, count, lr):
        runs, rates = state
        runs += 1
        if (runs != count).any():
            raise Violation(f"the rule was given the count {count} in its run {runs}")
        rates += lr
        value -= grad


def check_record(model, name, row, state):
    """`state` is that of a variable's shard, or with `row` that of one row of a table."""
    pushes = model.pushes[name]
    certain = pushes if model.in_rounds else filter(model.is_certain, pushes)
    fewest_runs, least, _ = _expected_record(model, name, row, certain)
    runs, _, most = _expected_record(model, name, row, pushes)
    label = name if row is None else f"{name}[{row}]"
    for ran, rates in set(zip(*(array.tolist() for array in state), strict=True)):
        if not fewest_runs <= ran <= runs:
            raise Violation(f"the rule ran {ran} times on {label}, and must run {runs} times")
        if not least <= rates <= most:
            raise Violation(f"the rates on {label} add up to {rates}, not from {least} to {most}")


def _expected_record(model, name, row, pushes):
    runs = least = most = done = 0
    for phase, updates, hits in _batches(model, name, row, pushes):
        rates = [_rate(model, name, phase, done + order) for order in range(updates)]
        least += sum(rates[:hits])
        most += sum(rates[updates - hits :])
        runs, done = runs + hits, done + updates
    return runs, least, most


def _batches(model, name, row, pushes):
    """Yields a phase, a number of updates that may come in any order, and how many hit the row."""
    hits = defaultdict(list)
    for push in pushes:
        if not model.abstains(name, push):
            batch = push.step if model.in_rounds else push.step[:1]
            hits[batch].append(row is None or row in push.rows)
    for batch, each in sorted(hits.items()):
        yield (batch[0], 1, any(each)) if model.in_rounds else (batch[0], len(each), sum(each))


def _rate(model, name, phase, done):
    if earlier := [change for change in model.rates[name] if change[0] < phase]:
        return max(earlier)[1]
    return schedule(done) if model.variables[name].rule == "schedule" else CONSTANT_RATE
