import sys
import time

import numpy as np
import pytest
from setups import TIME_LIMIT

import psvar

on_two_hosts = pytest.mark.only(mode="async", servers=None, path="two_hosts")


@on_two_hosts
def test_the_gil_changes_hands_sooner_during_the_job_only(setup):
    usual = sys.getswitchinterval()
    assert setup.run(sys.getswitchinterval) < usual / 10
    assert sys.getswitchinterval() == usual


@on_two_hosts
@pytest.mark.parametrize("chosen", [0.0049, 0.00005])
def test_the_programs_own_switch_interval_stays(setup, chosen):
    sys.setswitchinterval(chosen)
    try:
        assert setup.run(sys.getswitchinterval) == pytest.approx(chosen, abs=2e-6)
        assert sys.getswitchinterval() == pytest.approx(chosen, abs=2e-6)
    finally:
        sys.setswitchinterval(0.005)


@pytest.mark.only(mode="async", servers=None, path="shared_memory")
def test_a_coordinator_that_only_makes_calls_without_waits_still_answers(job):
    flag, last = psvar.shared(np.zeros(1), "flag"), psvar.num_workers() - 1
    psvar.barrier()
    if psvar.worker_id() == last:
        psvar.shared(np.ones(1), "late", root=last)  # which the coordinator must number
        flag.push(np.ones(1))
    deadline = time.monotonic() + TIME_LIMIT
    while psvar.worker_id() == 0 and not flag.pull().any():
        assert time.monotonic() < deadline
    if psvar.worker_id() != last:
        assert psvar.shared(np.zeros(1), "late", root=last) == 1
