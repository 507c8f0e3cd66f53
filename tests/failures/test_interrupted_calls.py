"""An exception from a signal handler can strike anywhere in a call, and may be caught."""

import sys

import pytest
from launching import run, write_script

PROGRAM = """
    import collections, itertools, sys
    import numpy as np, psvar

    class Alarm(Exception):
        pass

    def strike_at(place):
        places = itertools.count()

        def look(frame, event, _):  # where Python runs signal handlers, but for loops
            if event in ("call", "c_return") and "psvar" in frame.f_globals["__name__"]:
                if next(places) == place:
                    raise Alarm

        sys.setprofile(look)

    def outcome_at(place, mode):
        with psvar.init(mode):
            W = psvar.shared(np.zeros(1), "W", optimizer=psvar.optim.SGD(0.5))
            W += 2
            strike_at(place)
            try:
                psvar.sync(wait=False).wait()
                return "whole"
            except Alarm:
                pass
            finally:
                sys.setprofile(None)
            psvar.sync()
            W.pull()
            return "goes on" if W.value[0] == 1 else "wrong"

    outcomes = collections.Counter()
    while not outcomes["whole"]:
        try:
            outcomes[outcome_at(outcomes.total(), sys.argv[1])] += 1
        except psvar.Error as error:
            outcomes["ends" if "interrupted" in str(error) else str(error)] += 1
    print(*sorted(outcomes), sep=", ")
    """


@pytest.mark.one_mpi
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_wherever_a_sync_is_interrupted_the_sum_is_right_or_the_job_ends(tmp_path, mode):
    outcome = run([sys.executable, write_script(tmp_path, PROGRAM), mode]).check()
    assert outcome.stdout == "ends, goes on, whole\n"
