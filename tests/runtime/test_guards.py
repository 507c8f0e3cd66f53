"""Bad numbers, too little memory, and the wrong launcher."""

import re
import sys

import pytest
from launching import is_open_mpi, run


@pytest.mark.one_mpi
def test_check_finite_refuses_before_any_value_changes(script):
    program = script(
        """
        def refuse(call):
            try:
                call()
            except psvar.UsageError as error:
                print(error, flush=True)

        def main():
            good = psvar.shared(np.array([0, -np.inf]), "good")
            W = psvar.shared(np.zeros(2, np.float16), "W")
            good += 1
            if psvar.worker_id() == 1:
                refuse(lambda: W.push([1, np.nan]))
                refuse(lambda: W.push([1, 1e9]))  # finite, but not as a float16
                W[0] = np.inf
                refuse(psvar.sync)
                W[0] = 0
            psvar.sync(barrier=True)
            assert good.tolist() == [2, -np.inf] and W.tolist() == [0, 0]

        for mode in ("sync", "async"):
            psvar.run(main, mode=mode, check_finite=True)
        """
    )
    stdout = program.run(2).check().stdout
    assert len(re.findall(r"worker 1 on \S+ would push a NaN .*? to variable 'W'", stdout)) == 4
    assert stdout.count("variable 'W' goes beyond what float16 holds") == 2


@pytest.mark.one_mpi
def test_variable_too_large_for_memory_is_refused_with_the_sizes(script):
    program = script(
        """
        import resource

        def refuse(value):
            try:
                psvar.shared(value, "W")
            except psvar.UsageError as error:
                print(error, flush=True)

        psvar.init()
        refuse(np.broadcast_to(np.float32(0), 2**44))
        value = np.zeros(2**25)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + value.nbytes, resource.RLIM_INFINITY))
        refuse(value)
        W = psvar.shared(np.zeros(3), "W")
        W += 1
        psvar.sync()
        assert (W.value == 2).all()
        """
    )
    stdout = program.run(2).check().stdout
    too_large = (
        r"'W' of 65536.00 GiB does not fit .*? needs 458752.00 GiB on \S+, where .*? is avail"
    )
    assert len(re.findall(too_large, stdout)) == 2
    assert len(re.findall(r"'W' of 256.0 MiB does not fit .*?ulimit -v", stdout)) == 2


@pytest.mark.one_mpi
def test_many_tables_need_no_descriptors_and_a_full_one_says_so(script):
    program = script(
        """
        import resource

        def limit_memory(more):
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + more, resource.RLIM_INFINITY))

        def many():
            tables = [psvar.table(f"t{i}", (None if i % 2 else 16, 4)) for i in range(1100)]
            tables[-1].push([3], np.ones((1, 4)))
            assert (tables[-1].pull([3]) == 2).all()

        def growing():
            table = psvar.table("ids", (None, 256))
            limit_memory(200 << 20)
            for block in range(10**4):
                table.pull(np.arange(2000 * block, 2000 * (block + 1)))

        def out_of_memory(*_):
            raise MemoryError

        def starved():
            table = psvar.table("busy", (8, 2))
            psvar._data.tables.shards.FixedShard.apply = out_of_memory
            table.push(range(8), np.ones((8, 2)))
            psvar.barrier()

        def unmappable():
            psvar.barrier()
            psvar._transport.mapping.map_shared = lambda *_: os.open("/dev/null/x", 0)
            psvar.table("wide", (1 << 20, 1))

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        psvar.run(many)
        for main in (growing, starved, unmappable):
            try:
                psvar.run(main)
            except psvar.Error as error:
                print(error)
            limit_memory(1 << 40)
        """
    )
    stdout = program.run(2).check().stdout
    assert (
        len(re.findall(r"open table 'ids' cannot grow.* rows in [\d.]+ MiB.*more hosts", stdout))
        == 2
    )
    assert len(re.findall(r"raise ulimit -v or vm.max_map_count", stdout)) == 2
    assert len(re.findall(r"to serve table 'busy'.* 4 rows in 32 B.*fewer rows", stdout)) == 2
    assert len(re.findall(r"cannot make room for table 'wide' of 4.0 MiB.*ulimit", stdout)) == 2


@pytest.mark.one_mpi
def test_a_load_that_outgrows_memory_is_an_error_that_names_the_table(script, tmp_path):
    program = script(
        f"""
        def saving():
            psvar.table("ids", (None, 256)).pull(np.arange(20_000))
            psvar.save("{tmp_path}/saved")

        def loading():
            table = psvar.table("ids", (None, 256))
            psvar._transport.free_memory.available = lambda: 1 << 20
            psvar.load("{tmp_path}/saved")

        psvar.run(saving)
        try:
            psvar.run(loading)
        except psvar.Error as error:
            print(error)
        """
    )
    assert program.run(2).check().stdout.count("open table 'ids' cannot grow") == 2


def test_memory_stays_level_when_workers_outpace_a_server(script):
    program = script(
        """
        import resource
        from mpi4py import MPI
        from psvar._data.buffers import FlatBuffer

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        apply = FlatBuffer.apply
        FlatBuffer.apply = lambda *arguments: (time.sleep(0.0005), apply(*arguments))
        delta, pushes = np.ones(2**17), 200

        def main():
            W = psvar.shared(np.zeros_like(delta), "W")
            for _ in range(pushes):
                W.push(delta)
            psvar.barrier()
            assert (W.pull() == 2 * pushes).all()

        before = peak()
        psvar.run(main, mode="async", servers=1)
        # A queue without a bound would hold nearly all of the pushes.
        assert peak() - before < pushes * delta.nbytes / 4, peak() - before
        """
    )
    program.run(3, env={"PSVAR_PRETEND_HOSTS": 1}).check()


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.one_mpi
def test_steps_leave_no_objects_behind(script, mode):
    program = script(
        """
        import gc
        psvar.init()
        W, V = psvar.shared(np.zeros(3), "W"), psvar.shared(np.zeros(9000), "V")

        def blocks_after(steps):
            for _ in range(steps):
                W[0] += 1
                psvar.sync()
            psvar.barrier()
            gc.collect()
            return sys.getallocatedblocks()

        before = blocks_after(200)
        assert blocks_after(800) - before < 400
        """
    )
    program.run(2, env={"PSVAR_MODE": mode, "PSVAR_PRETEND_HOSTS": 1}).check()


@pytest.mark.parametrize("first_line", ["", "from mpi4py import MPI"])
def test_launcher_of_another_mpi_gives_no_silent_jobs_of_one(script, first_line):
    """The environment is what the other MPI's launcher gives to rank 0 of 2."""
    other = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}
    if is_open_mpi():
        other = {"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}
    program = script(f"{first_line}\npsvar.init()\nprint('joined')")
    outcome = run([sys.executable, program.path], env=other)
    assert outcome.status != 0
    assert re.search(r"LaunchError: the launcher .* started 2 ranks.* `psvar run`", outcome.stderr)
    assert "joined" not in outcome.stdout


def test_mpi_without_threads_is_refused(script):
    program = script(
        """
        import mpi4py
        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI
        psvar.init()
        """
    )
    outcome = program.run(2)
    assert outcome.status != 0
    assert "needs MPI_THREAD_MULTIPLE" in outcome.stderr
