"""A script for Multiverso that checks its tables in both modes, on every worker."""

import multiprocessing
import socket
import sys

import multiverso as mv
import numpy as np
from multiverso.theano_ext import sharedvar
from multiverso.theano_ext.param_manager import MVModelParamManager
from numpy.testing import assert_array_equal

import psvar

sys.modules["pytensor"] = None  # as if it were not installed


class ListManager(MVModelParamManager):
    def get_all_param_values(self):
        return self.model

    def set_all_param_values(self, params):
        self.model[:] = params


def expect(actual, expected):
    assert_array_equal(actual, np.array(expected, np.float32), strict=True)


def check_arrays(me, workers):
    for size in (1, 1000):
        table = mv.ArrayTableHandler(size, init_value=[7 + me] * size)
        for done in (1, 2, 3):
            table.add(range(size))
            table.add(np.ones(size), sync=me % 2 == 0)
            mv.barrier()
            expect(table.get(), 7 + np.arange(1, size + 1) * done * workers)
            mv.barrier()


def check_matrices(me, workers):
    start = np.arange(12).reshape(4, 3)
    given_by_master = mv.MatrixTableHandler(4, 3, np.asfortranarray(start) if me == 0 else None)
    given_by_others = mv.MatrixTableHandler(1, 1, None if me == 0 else [5])
    given_by_master.add(np.asfortranarray(start))
    given_by_master.add(range(9), [3, 0, 3], sync=True)
    given_by_others.add([1])
    mv.barrier()
    expected = start + workers * (start + np.array([[3, 4, 5], [0] * 3, [0] * 3, [6, 8, 10]]))
    expect(given_by_master.get(), expected)
    expect(given_by_master.get([3, 1, 3]), expected[[3, 1, 3]])
    expect(given_by_others.get(), [[workers]])


def check_variables_and_models(me, workers):
    first, second = (sharedvar.mv_shared(np.float32([n + me]), name="W") for n in (10, 20))
    model = [np.full((2, 2), me, np.float32), np.array(2**40 + me)]
    manager = ListManager(model)
    expect([first.get_value(), second.get_value()], [[10], [20]])
    for _ in range(1 + me):  # unequal numbers of rounds
        first.set_value(first.get_value() + 1)
        model[1] += 1
        sharedvar.sync_all_mv_shared_vars()
        manager.sync_all_param()
    mv.barrier()
    sharedvar.sync_all_mv_shared_vars()
    manager.sync_all_param()
    rounds = sum(range(workers + 1))
    expect([first.get_value(), second.get_value()], [[10 + rounds], [20]])
    expect(model[0], np.zeros((2, 2)))
    assert model[1] == 2**40 + rounds


def check_that_a_round_holds_all_adds(me, workers):
    array, matrix = mv.ArrayTableHandler(1), mv.MatrixTableHandler(2, 1)
    for done in range(1, 6):
        array.add([1], sync=me == 0)
        matrix.add([1], [me % 2])
        expect(array.get(), [done * workers])
        assert matrix.get().sum() == done * workers


def check_that_a_blocking_add_needs_no_barrier(me, workers):
    array, matrix = mv.ArrayTableHandler(2**18), mv.MatrixTableHandler(2**10, 2**8)
    for table in (array, matrix):
        table.add(np.ones(2**18), sync=True)
        psvar.worker_comm().Barrier()  # which flushes nothing
        assert (table.get() == workers).all()


def check_that_nobody_waits_for_the_master(me, workers):
    table = mv.ArrayTableHandler(1)
    if me:
        table.add([1])
    while table.get() < workers - 1:  # a sync job would stay here
        pass


def check_that_unlike_creations_are_an_error(me, workers):
    try:
        mv.barrier() if me else mv.ArrayTableHandler(1)
    except psvar.MismatchError as error:
        assert "the creation of multiverso/" in str(error)
    else:
        raise AssertionError("a creation was matched with a barrier")


def check_a_spawned_child():
    child = multiprocessing.get_context("spawn").Process(target=int)  # imports this script
    child.start()
    child.join()
    assert child.exitcode == 0


def main():
    for sync in (True, False):
        mv.init(sync=sync)
        ids = mv.worker_id(), mv.workers_num()
        assert mv.server_id() == psvar.worker_id() and mv.workers_num() == psvar.num_servers()
        check_arrays(*ids)
        check_matrices(*ids)
        check_variables_and_models(*ids)
        if sync:
            check_that_a_round_holds_all_adds(*ids)
        else:
            check_that_a_blocking_add_needs_no_barrier(*ids)
            check_that_nobody_waits_for_the_master(*ids)
            check_that_unlike_creations_are_an_error(*ids)
        mv.shutdown()
    if mv.is_master_worker():
        check_a_spawned_child()
    print(f"worker {mv.worker_id()} of {mv.workers_num()} checked on {socket.gethostname()}")


if __name__ == "__main__":
    main()
