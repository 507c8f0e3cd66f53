"""Checks psvar.share with JAX and optax on every worker, and runs the example.

It needs two JAX devices.
"""

import dataclasses
import functools
import runpy
import socket
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import psvar

EXAMPLES = Path(__file__).parents[2] / "examples" / "digits"
ROWS = 4  # of each worker's batch


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w", "b"], meta_fields=["label"])
@dataclasses.dataclass
class Linear:
    w: jax.Array
    b: jax.Array
    label: str


def linear(seed):
    w, b = np.split(np.random.default_rng(seed).normal(size=4).astype(np.float32), [3])
    return jax.device_put(Linear(w, b, "line"))


def check_that_sgd_matches_one_process_on_the_joined_batches():
    optimizer = optax.sgd(0.1, momentum=0.9)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(params, state, x):
        grads = jax.grad(lambda p: ((x @ p.w + p.b - x[:, 0] ** 2) ** 2).mean())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    handle = psvar.share(linear(seed=me))
    assert list(handle.variables) == ["params/w", "params/b"]
    params, alone = handle.value, linear(seed=0)
    state, state_alone = optimizer.init(params), optimizer.init(alone)
    for x in np.random.default_rng(0).normal(size=(10, workers * ROWS, 3)).astype(np.float32):
        params, state = train_step(params, state, x[me::workers])
        params = handle.sync(params)
        alone, state_alone = train_step(alone, state_alone, x)
    assert params.label == "line"
    assert_allclose(params.w, alone.w, atol=1e-5)
    assert_allclose(params.b, alone.b, atol=1e-5)
    assert_array_equal(params.w, psvar.broadcast(np.asarray(params.w)))


def check_that_adam_on_averaged_gradients_matches_one_process():
    optimizer = optax.adam(0.1)
    gradient = jax.jit(jax.grad(lambda p, x: ((x @ p.w + p.b - x[:, 0] ** 2) ** 2).mean()))

    def train(gradient_of):
        state = optimizer.init(params := linear(seed=0))
        for x in np.random.default_rng(0).normal(size=(20, workers * ROWS, 3)).astype(np.float32):
            updates, state = optimizer.update(gradient_of(params, x), state)
            params = optax.apply_updates(params, updates)
        return params

    ours, alone = train(lambda p, x: psvar.average(gradient(p, x[me::workers]))), train(gradient)
    assert_allclose(ours.w, alone.w, atol=1e-5)
    assert_allclose(ours.b, alone.b, atol=1e-5)

    on_second = jax.device_put(jnp.full(2, me, jnp.bfloat16), jax.devices()[1])
    half, weak, count = psvar.average([on_second, jnp.asarray(float(me)), jnp.asarray(me)])
    assert (half.dtype, half.devices()) == (jnp.bfloat16, on_second.devices())
    assert (weak.weak_type, count.dtype) == (True, jnp.float32)
    assert [half[0], weak, count] == [(workers - 1) / 2] * 3
    with pytest.raises(psvar.UsageError, match="outside jit"):
        jax.jit(psvar.average)(half)


def check_that_a_tree_which_the_loop_has_left_behind_is_refused():
    model, params = {"params": linear(0)}, {"w": jnp.zeros(1)}
    with pytest.raises(psvar.UsageError, match=r"replaced state\['params'\] in its variable"):
        state = {"model": model, "params": (_start := params)}
        for _ in psvar.resumable(range(2), "/dev/shm/left behind", state=state):
            model["params"], params = jax.tree.map(lambda x: x + 1, (model["params"], params))


def check_an_optimizers_state_and_weights():
    state = optax.adam(0.1).init({"w": np.zeros(2, np.float32)})
    handle = psvar.share(state, "adam")
    assert list(handle.variables) == ["adam/0/count", "adam/0/mu/w", "adam/0/nu/w"]
    merged = handle.sync(jax.tree.map(lambda x: x + 2 * me, state), weight=int(me in (0, 1)))
    assert jax.tree.structure(merged) == jax.tree.structure(state)
    assert (merged[0].count.dtype, merged[0].count) == (jnp.int32, 1)
    assert_array_equal(merged[0].mu["w"], [1, 1])


def check_that_leaves_keep_their_form_and_share_no_memory():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["x"])
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))

    def tree_of(number):
        values = np.full(4096, number, np.float32)
        tree = {
            # JAX takes over memory that happens to be aligned, so give it many chances.
            "plain": [jax.device_put(values) for _ in range(16)],
            "half": jax.device_put(values.astype(jnp.bfloat16)),
            "placed": jax.device_put(values, jax.devices()[1]),
            "split": jax.device_put(values, split),
        }
        return dict(reversed(tree.items())) if me % 2 else tree

    given = tree_of(0)
    handle = psvar.share(given, "forms", reduce="sum")
    started, merged = handle.value, handle.sync(tree_of(1))
    handle.sync(tree_of(workers + 1))
    for before, start, after in zip(*map(jax.tree.leaves, (given, started, merged)), strict=True):
        assert isinstance(after, jax.Array)
        assert (after.dtype, after.sharding) == (before.dtype, before.sharding)
        assert after.committed == before.committed
        for leaf, expected in ((before, 0), (start, 0), (after, workers)):
            assert (np.asarray(leaf) == expected).all()


def check_that_weak_types_stay_weak():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["x"])
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    given = [jnp.asarray(1.0), jnp.asarray(1), jax.device_put(jnp.full(4, 1.0), split)]
    given.append(jnp.float32(1))
    traces = []

    @jax.jit
    def add_one(tree):
        traces.append(1)
        return [leaf + 1 for leaf in tree]

    handle = psvar.share(given, "weak")
    add_one(given)
    started = handle.value
    assert [leaf.committed for leaf in started] == [False, False, True, False]
    merged = handle.sync(add_one(started))
    assert len(traces) == 1, "another type would be compiled again"
    for tree, expected in ((started, 1), (merged, 2)):
        assert [leaf.weak_type for leaf in tree] == [True, True, True, False]
        assert [leaf.dtype for leaf in tree] == [leaf.dtype for leaf in given]
        assert all((np.asarray(leaf) == expected).all() for leaf in tree)
        assert tree[2].sharding.is_equivalent_to(split, 1)
    assert (merged[0] * np.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Several(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class Tagged(tuple):
    """Its last item is static."""


class Labelled(list):
    def __init__(self, items, label=None):
        super().__init__(items)
        self.label = label


class Fixed(dict):
    def __setitem__(self, *_):
        raise TypeError("it cannot be changed")


class Scaled(dict):
    """An attribute is a leaf too."""

    def __init__(self, w, scale):
        super().__init__(w=w)
        self.scale = scale


class Plain(dict):
    pass


def check_that_registered_subclasses_come_back_as_given():
    register = jax.tree_util.register_pytree_node
    register(Pair, lambda x: (tuple(x), None), lambda _, xs: Pair(*xs))
    register(Several, lambda x: (tuple(x), None), lambda _, xs: Several(*xs))
    register(Tagged, lambda x: (x[:-1], x[-1]), lambda tag, xs: Tagged((*xs, tag)))
    register(Labelled, lambda x: (list(x), x.label), lambda label, xs: Labelled(xs, label))
    register(Fixed, lambda x: ([x["w"]], None), lambda _, xs: Fixed(w=xs[0]))
    register(Scaled, lambda x: ([x["w"], x.scale], None), lambda _, xs: Scaled(*xs))
    register(Plain, lambda x: ([x["w"]], None), lambda _, xs: Plain(w=xs[0]))

    def tree_of(x):
        sequences = [Pair(x, x + 1), Several(x), Tagged((x, "tag")), Labelled([x], "label")]
        return [*sequences, Fixed(w=x), Scaled(x, x + 2), Plain(w=x)]

    handle = psvar.share(tree_of(0.0), "registered", reduce="sum")
    merged = handle.sync(tree_of(1.0))
    assert jax.tree.flatten(merged) == jax.tree.flatten(tree_of(float(workers)))
    assert list(handle.variables)[-1] == "registered/6/w", "a dict's own key, and not JAX's 0"


def check_that_a_numpy_start_may_go_on_in_jax():
    handle = psvar.share([np.zeros(2), 0.0], "numpy")
    merged = handle.sync(jax.jit(lambda tree: [x + 1 for x in tree])(handle.value), barrier=True)
    assert all(isinstance(leaf, jax.Array) and (np.asarray(leaf) == 1).all() for leaf in merged)


def check_bad_input():
    handle = psvar.share([jnp.zeros(2)], "bad")
    with pytest.raises(psvar.UsageError, match="'bad/0' is being traced"):
        jax.jit(handle.sync)(handle.value)
    [donated] = handle.value
    donated.delete()
    with pytest.raises(psvar.UsageError, match=r"'bad/0' cannot be read: .*deleted"):
        handle.sync([donated])
    with pytest.raises(psvar.UsageError, match="'random/key' cannot be read"):
        psvar.share({"key": jax.random.key(0)}, "random")
    with pytest.raises(psvar.UsageError, match="'text/0' is a str"):
        psvar.share(["relu"], "text")


with psvar.init():
    me, workers = psvar.worker_id(), psvar.num_workers()
    check_that_sgd_matches_one_process_on_the_joined_batches()
    check_that_adam_on_averaged_gradients_matches_one_process()
    check_an_optimizers_state_and_weights()
    check_that_leaves_keep_their_form_and_share_no_memory()
    check_that_weak_types_stay_weak()
    check_that_registered_subclasses_come_back_as_given()
    check_that_a_numpy_start_may_go_on_in_jax()
    check_bad_input()
    check_that_a_tree_which_the_loop_has_left_behind_is_refused()

sys.path.insert(0, str(EXAMPLES))
runpy.run_path(str(EXAMPLES / "jax_digits.py"), run_name="__main__")
print(f"checked on {socket.gethostname()}")
