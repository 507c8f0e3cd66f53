import sys

import pytest

pytestmark = pytest.mark.only(mode="async", servers=None, path="two_hosts")


def test_the_gil_changes_hands_sooner_during_the_job_only(setup):
    usual = sys.getswitchinterval()
    assert setup.run(sys.getswitchinterval) < usual / 10
    assert sys.getswitchinterval() == usual


@pytest.mark.parametrize("chosen", [0.0049, 0.00005])
def test_the_programs_own_switch_interval_stays(setup, chosen):
    sys.setswitchinterval(chosen)
    try:
        assert setup.run(sys.getswitchinterval) == pytest.approx(chosen, abs=2e-6)
        assert sys.getswitchinterval() == pytest.approx(chosen, abs=2e-6)
    finally:
        sys.setswitchinterval(0.005)
