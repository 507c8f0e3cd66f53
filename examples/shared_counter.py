"""Every worker adds to one shared array, and after each round all hold the exact total.

python examples/shared_counter.py
psvar run -n 4 examples/shared_counter.py
mpirun -x PATH -hostfile hostfiles/three-hosts -npernode 2 python examples/shared_counter.py
"""

import numpy as np

import psvar

ROUNDS = 10


def main() -> None:
    counter = psvar.shared(np.zeros((10, 10), np.float32), name="counter")
    delta = np.arange(1, 101, dtype=np.float32).reshape(10, 10)
    workers = psvar.num_workers()

    for i in range(ROUNDS):
        counter += delta
        counter += delta
        psvar.sync()  # Pushes this worker's change, and pulls the others'.
        psvar.barrier()
        psvar.sync()
        np.testing.assert_array_equal(counter.value, delta * (i + 1) * 2 * workers)

    psvar.barrier()  # Passed only when every worker has checked every round.
    if psvar.worker_id() == 0:
        print(f"exact on {workers} workers after {ROUNDS} rounds: counter[0, 0] = {counter[0, 0]}")


if __name__ == "__main__":
    psvar.run(main, mode="sync")  # In the other modes a pull may see the next round too.
