"""A sync that raises gives the user's array back, though its step may still close elsewhere."""

import numpy as np

from psvar._protocol.placement import Spec
from psvar._worker.replica import select
from simulator.traffic import Job


def test_the_others_get_the_whole_push_and_the_array_is_left_alone():
    job = Job(hosts=2, per_host=1)
    job.declare(Spec("W", (1000,), "float32", 4, "sum"))
    job.step()
    failing, healthy = job.ranks
    before = healthy.replica.value.copy()

    failing.replica.value += np.arange(1000)
    call = failing.worker.sync(select(failing.replica), 1, barrier=False)
    while next(call) is None:
        pass
    call.close()  # as the driver does on an error
    failing.replica.value[...] = -7

    job.run([None, healthy.worker.sync(select(healthy.replica), 1, barrier=False)])
    np.testing.assert_array_equal(healthy.replica.value, before + np.arange(1000))
    np.testing.assert_array_equal(failing.replica.value, -7)
