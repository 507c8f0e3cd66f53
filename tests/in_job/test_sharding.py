"""Bytes are spread evenly over the servers, at the thresholds that users get."""

import numpy as np
import pytest
from setups import RANKS, TIME_LIMIT

import psvar

MODELS = {
    "one large variable": [1_000_003],
    "many small variables": [1024] * 200,
    "layers and biases": [784 * 512, 512, 512 * 512, 512, 512 * 10, 10],
}


@pytest.mark.parametrize("sizes", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(("hosts", "servers"), [("1,3", None), ("2", 3)])
def test_bytes_are_spread_evenly(monkeypatch, sizes, hosts, servers):
    monkeypatch.setenv("PSVAR_PRETEND_HOSTS", hosts)

    def main():
        for index, size in enumerate(sizes):
            psvar.shared(np.zeros(size, np.float32), f"layer{index}")
        shard_bytes = psvar.stats()["shard_bytes"]
        assert len(shard_bytes) == (servers or RANKS)
        assert sum(shard_bytes) == 4 * sum(sizes)
        assert max(shard_bytes) <= 1.15 * np.mean(shard_bytes)

    psvar.run(main, servers=servers, timeout=TIME_LIMIT)
