import sys

import pytest

pytestmark = pytest.mark.only(mode="async", servers=None, path="two_hosts")


def test_the_gil_changes_hands_sooner_during_the_job_only(setup):
    usual = sys.getswitchinterval()
    assert setup.run(sys.getswitchinterval) < usual / 10
    assert sys.getswitchinterval() == usual


def test_the_programs_own_switch_interval_stays(setup):
    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.002)
    try:
        assert setup.run(sys.getswitchinterval) == pytest.approx(0.002)
        assert sys.getswitchinterval() == pytest.approx(0.002)
    finally:
        sys.setswitchinterval(usual)
