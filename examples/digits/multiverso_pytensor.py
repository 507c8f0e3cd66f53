"""Softmax regression on handwritten digits, written for Multiverso.

    python -m psvar.multiverso examples/digits/multiverso_pytensor.py
    mpirun -n 4 python -m psvar.multiverso examples/digits/multiverso_pytensor.py

It needs the extra [examples] and pytensor, and takes its data from digits.py.
"""

import multiverso as mv
import numpy as np
import pytensor
import pytensor.tensor as pt
from digits import load
from multiverso.theano_ext import sharedvar

EPOCHS = 20
BATCH_SIZE = 64
LEARNING_RATE = 0.02  # For each example, as the servers add up the workers' changes.

mv.init()
images, labels, test_images, test_labels = load("digits")
W = sharedvar.mv_shared(np.zeros((images.shape[1], 10), np.float32), name="W")
b = sharedvar.mv_shared(np.zeros(10, np.float32), name="b")

x, truth = pt.fmatrix("x"), pt.fmatrix("truth")
loss = -(truth * pt.special.log_softmax(x @ W + b, axis=1)).sum()
updates = [(each, each - np.float32(LEARNING_RATE) * pytensor.grad(loss, each)) for each in (W, b)]
train = pytensor.function([x, truth], updates=updates)

for epoch in range(EPOCHS):
    order = np.random.default_rng(epoch).permutation(len(labels))
    for batch in np.array_split(order, len(order) // BATCH_SIZE):
        mine = batch[mv.worker_id() :: mv.workers_num()]
        train(images[mine], np.eye(10, dtype=np.float32)[labels[mine]])
        sharedvar.sync_all_mv_shared_vars()
mv.barrier()
sharedvar.sync_all_mv_shared_vars()  # Fetches the last changes of the slower workers.

if mv.is_master_worker():
    guesses = np.argmax(test_images @ W.get_value() + b.get_value(), axis=1)
    accuracy = np.mean(guesses == test_labels)
    print(f"held-out accuracy {accuracy:.1%} with {mv.workers_num()} workers")
mv.shutdown()
