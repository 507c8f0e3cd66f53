"""Labels, masks and sparse formats are kept, or refused with the cure."""

import numpy as np
import pytest

import psvar


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def test_allreduce_refuses_labels_and_takes_what_has_none(job, pd):
    counts = pd.Series(["cat", "dog", "cat"]).value_counts()
    for labelled in (counts, counts.to_frame(), [counts, counts]):
        with pytest.raises(psvar.UsageError, match=r"labels would be lost.*reindex"):
            psvar.allreduce(labelled)
    pd.testing.assert_series_equal(
        psvar.allreduce(pd.Series([1, 2])), job.workers * pd.Series([1, 2])
    )


def test_broadcast_keeps_a_frames_labels_and_its_integers(job, pd):
    ids = np.arange(1000) + 2**60 + 1
    for frame in (pd.DataFrame({"id": ids, "score": 0.5}), pd.DataFrame({0: ids, 1: 0.5})):
        pd.testing.assert_frame_equal(psvar.broadcast(frame), frame)
        with pytest.raises(psvar.UsageError, match=r"integer column .* would be rounded"):
            psvar.shared(frame, "frame")
    series = pd.Series({"cat": 3, "dog": 1})
    pd.testing.assert_series_equal(psvar.broadcast(series), series)


def test_labels_that_differ_between_workers_or_pushes_are_refused(job, pd):
    def counts(*words):
        return pd.Series(words).value_counts().astype(float)

    cats, dogs = counts("cat", "cat", "dog"), counts("dog", "dog", "cat")
    named, bare = psvar.shared(0 * cats, "named"), psvar.shared(np.zeros(2), "bare")
    table = psvar.table("E", (2, 2))
    if psvar.worker_id() == 0:
        bare.push(cats)
        table.push([0], cats.to_frame().T)
    psvar.barrier()
    for variable in (named, bare):
        for write in (variable.push, variable.__iadd__, variable.assign):
            with pytest.raises(psvar.UsageError, match=r"other labels.*worker \d.*reindex"):
                write(dogs)
        with pytest.raises(psvar.UsageError, match="other labels"):
            variable.value = dogs
        variable.push(dogs.reindex(cats.index))
    with pytest.raises(psvar.UsageError, match="other labels"):
        table.push([0], dogs.to_frame().T)
    numbers, ids = psvar.table("n", (2,)), counts(1, 1, 0)
    with pytest.raises(psvar.UsageError, match=r"another order.*x.index"):
        numbers.push([0, 1], ids)
    numbers.push(ids.index, ids)
    psvar.sync(barrier=True)
    assert named.value.tolist() == numbers.pull().tolist() == [job.workers, 2 * job.workers]


def test_a_mask_is_kept_or_refused_however_deep_it_lies(job):
    masked, variable = np.ma.array([1.0, 2.0], mask=[0, 1]), psvar.shared(np.zeros((1, 2)), "W")
    for call in (psvar.allreduce, variable.push):
        for nested in ([masked], ([1.0, np.ma.masked],)):
            with pytest.raises(psvar.UsageError, match=r"mask would be lost.*filled"):
                call(nested)
    assert psvar.broadcast(masked).tolist() == psvar.broadcast([masked])[0].tolist() == [1.0, None]


def test_a_sparse_change_is_refused_with_the_cure(job):
    sparse = pytest.importorskip("scipy.sparse")
    variable, table = psvar.shared(np.zeros((2, 2)), "W"), psvar.table("E", (2, 2))
    for delta in (sparse.csr_matrix(np.eye(2)), sparse.coo_array(np.eye(2))):
        for call in (variable.push, variable.__iadd__, lambda x: table.put([0, 1], x)):
            with pytest.raises(psvar.UsageError, match=r"is a sparse \w+. Pass x.toarray\(\).$"):
                call(delta)
    assert not variable.value.any()
