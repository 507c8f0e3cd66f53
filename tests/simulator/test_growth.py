import math

import pytest

from psvar._protocol import membership
from psvar._protocol.specs import Spec
from simulator.traffic import (
    Job,
    Traffic,
    bytes_against_level,
    count_delays,
    count_traffic,
    messages_against_logarithm,
)

ByHosts = dict[int, dict[str, Traffic]]
ROOM_FOR_HEADERS = 1.05


@pytest.fixture(scope="module")
def by_hosts() -> ByHosts:
    return {hosts: count_traffic(hosts, per_host=2) for hosts in (4, 16, 32)}


def test_the_bytes_of_a_host_stay_level(by_hosts: ByHosts) -> None:
    assert 1 <= bytes_against_level(by_hosts) <= ROOM_FOR_HEADERS


def test_the_busiest_ranks_messages_grow_at_most_as_the_logarithm(by_hosts: ByHosts) -> None:
    assert messages_against_logarithm(by_hosts) <= 1


@pytest.mark.parametrize("hosts", [2, 3, 4, 5, 7, 8, 17])
def test_a_small_step_takes_half_the_message_delays_of_recursive_doubling(hosts):
    assert count_delays(hosts) == math.ceil(math.log2(hosts) / 2)


@pytest.mark.parametrize("size", [4, 1000])
def test_a_maximum_reaches_all_of_many_hosts(size):
    job = Job(hosts=6, per_host=2)
    job.declare(Spec("highest", (size,), "float32", 4, "max"))
    job.run([rank.step(total=12) for rank in job.ranks])  # whose candidates are 1 to 12
    assert all((rank.copy.value == 12).all() for rank in job.ranks)


def test_a_copy_for_each_worker_would_show() -> None:
    assert bytes_against_level({4: count_traffic(4, per_host=2, sharing=False)}) > ROOM_FOR_HEADERS


def test_one_coordinator_for_all_hosts_would_show(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(membership, "HOST_FANOUT", 16)
    assert messages_against_logarithm({n: count_traffic(n, per_host=2) for n in (4, 16)}) > 1
