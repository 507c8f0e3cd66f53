"""Variables with reduce="min" or "max"."""

import numpy as np
import pytest
from setups import LARGE, SMALL

import psvar

WAYS = {
    "plain": lambda v, x: (v.__setitem__(..., x), v.sync()),
    "with a barrier": lambda v, x: (v.__setitem__(..., x), v.sync(barrier=True)),
    "overlapped": lambda v, x: (v.__setitem__(..., x), psvar.sync(v, wait=False).wait()),
    "pushed": lambda v, x: (v.push(v.value), v.push(x), v.push(v.value), v.sync()),
}


@pytest.mark.every_setup
def test_the_best_candidate_wins(job):
    me, kinds = psvar.worker_id(), [("min", "f4"), ("max", "f2"), ("min", "i4"), ("max", "i8")]
    for (reduce, dtype), size in zip(kinds * 2, [SMALL] * 4 + [LARGE] * 4, strict=True):
        sign, rng = 1 if reduce == "min" else -1, np.random.default_rng(size)
        worst = np.inf if dtype[0] == "f" else np.iinfo(dtype).max
        best = np.full(size, sign * worst, dtype)
        variable = psvar.shared(best.copy(), f"{reduce} {dtype} {size}", reduce=reduce)
        for number, offer in enumerate(WAYS.values()):
            candidates = sign * rng.integers(-200 * number, 1000, (job.workers, size)).astype(dtype)
            candidates[:, ::2] = sign * worst
            offer(variable, candidates[me])
            best = getattr(np, reduce)([best, *candidates], axis=0)
            if job.mode == "sync":
                np.testing.assert_array_equal(variable.value, best)
            psvar.barrier()
            np.testing.assert_array_equal(variable.pull(), best)
            psvar.barrier()


def test_a_candidate_made_during_an_overlapped_sync_is_kept(job):
    bound = psvar.shared(np.full(2, np.inf), "bound", reduce="min")
    bound[:] = 10 + psvar.worker_id()
    handle = psvar.sync(wait=False)
    bound[1] = 7
    handle.wait()
    assert bound[1] == 7
    bound.sync(barrier=True)
    assert bound.value.tolist() == [10, 7]


def test_what_makes_no_sense_is_refused(job):
    for dtype, options, cause in [
        (float, {"optimizer": psvar.optim.SGD(1)}, "takes no optimizer"),
        (float, {"compress": "int8"}, "cannot be compressed"),
        (complex, {}, "needs real numbers"),
    ]:
        with pytest.raises(psvar.UsageError, match=cause):
            psvar.shared(np.zeros(2, dtype), "W", reduce="max", **options)
