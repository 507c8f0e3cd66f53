"""The ranks' side of the cases that time one exchange beside its peers and its limit."""

from cases import Case

from ranks.contenders import CONTENDERS
from ranks.limits import limit_name, nominal_link_seconds, time_limit
from ranks.model import Model
from ranks.timing import Result, in_milliseconds, in_turns, mean_seconds, medians, slowest


def time_one_turn(case: Case, contender: str) -> float:
    """The mean seconds that the slowest rank spends in one exchange."""
    if contender == limit_name(case):
        return time_limit(case)
    model = Model(case)
    with CONTENDERS[contender](case, model.arrays) as exchange:
        seconds = mean_seconds(case.rounds, model.change, exchange)
    model.check(contender)
    return slowest(seconds)


def compared(case: Case, seconds: dict[str, list[float]]) -> Result:
    median, limit = medians(seconds), limit_name(case)
    if case.kind == "link":
        peer = "nominal"
        median[peer] = nominal_link_seconds(case)
    else:
        peer = min(case.peers, key=median.__getitem__)
    speed_up = median[peer] / median["psvar"]
    return {
        "figure": 1 / speed_up if case.kind == "delay" else speed_up,
        "summary": in_milliseconds(median, "psvar", peer, limit),
        "peer": peer,
        "speed_up": speed_up,
        "seconds_by_turn": {name: seconds[name] for name in ("psvar", *case.peers, limit)},
    }


def exchange(cases: list[Case], turns: int) -> list[Result]:
    first = cases[0]
    names = ["psvar", *(peer for case in cases for peer in case.peers), limit_name(first)]
    seconds = in_turns(names, turns, lambda name: time_one_turn(first, name))
    return [compared(case, seconds) for case in cases]
