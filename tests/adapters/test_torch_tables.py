"""Bags, collections and gradients that wait for the step, against torch's own modules."""

import copy
import importlib
import io
import re

import pytest

import psvar
from psvar._cli.main import _parser
from psvar._data.tables import shard_state
from psvar._data.tables.loans import Loan

torch = pytest.importorskip("torch")
importlib.import_module("psvar.torch")
nn, assert_close = torch.nn, torch.testing.assert_close
Embedding, EmbeddingBag = psvar.torch.Embedding, psvar.torch.EmbeddingBag
EmbeddingCollection = psvar.torch.EmbeddingCollection

pytestmark = pytest.mark.usefixtures("job")


def refused(text):
    return pytest.raises(psvar.UsageError, match=re.escape(text))


def over_a_table(kind=Embedding, name="E", rows=None, **options):
    return kind(rows, 2, name, **{"optimizer": psvar.optim.SGD(1), "init": 1, **options})


def rows_of(module):
    return torch.from_numpy(module.table.pull())


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_only_training_makes_rows_and_never_for_padding(kind):
    module = over_a_table(kind, padding_idx=0, init=psvar.normal(1))
    ids = torch.tensor([[0, 1], [2, 0]])
    outputs = [module.eval()(ids)]
    with torch.no_grad():
        outputs.append(module.train()(ids))
    outputs.append(module.requires_grad_(False)(ids))
    assert len(module.table) == 0
    outputs.append(module.requires_grad_(True)(ids))
    outputs[-1].sum().backward()
    psvar.step()
    assert module.table.keys().tolist() == [1, 2]
    assert all(torch.equal(output, outputs[0]) for output in outputs)


IDS = torch.tensor([4, 1, 4, 0, 0, 2, 5, 0], dtype=torch.int32)
BAGS = {
    "offsets": ((IDS, torch.tensor([0, 0, 3, 5, 5, 8])), {}),
    "padding": ((IDS, torch.tensor([0, 3, 5], dtype=torch.int32)), {"padding_idx": 0}),
    "last offset": ((IDS, torch.tensor([0, 2, 2, 8])), {"include_last_offset": True}),
    "two axes": ((IDS.reshape(2, 4), None), {"padding_idx": 4}),
    "no ids": ((IDS[:0], torch.tensor([0, 0])), {}),
}


@pytest.mark.parametrize(
    ("update", "dtype"), [("backward", torch.float64), ("step", torch.float32)]
)
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
@pytest.mark.parametrize("case", BAGS)
def test_bags_are_those_of_torch(case, mode, update, dtype):
    (ids, offsets), options = BAGS[case]
    options = {"mode": mode.replace("weighted", "sum"), "dtype": dtype, **options}
    plain, results = nn.EmbeddingBag(6, 2, **options), []
    ours = over_a_table(EmbeddingBag, rows=6, init=plain.weight, update=update, **options)
    weights = torch.randn(ids.shape, dtype=dtype) if mode == "weighted" else None
    for module in (ours, plain):
        own = None if weights is None else weights.clone().requires_grad_()
        output = module(ids, offsets, per_sample_weights=own)
        output.sin().sum().backward()
        results.append([output, None if own is None else own.grad])
    psvar.step()
    assert_close(*results)
    assert_close(rows_of(ours), plain.weight.detach() - plain.weight.grad)


def collection_step(dtype, width, threads=1, bags=40):
    """Returns outputs and rows, and checks them against torch's. Features differ in every way."""
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    plain = {
        "one": nn.Embedding(50, width, padding_idx=3),
        "sum": nn.EmbeddingBag(60, width, mode="sum", include_last_offset=True),
        "mean": nn.EmbeddingBag(70, width, padding_idx=0),
        "empty": nn.EmbeddingBag(5, width),
        "ignored": nn.EmbeddingBag(50, width),
    }
    ours = EmbeddingCollection()
    for name, each in plain.items():
        names = "padding_idx", "mode", "include_last_offset"
        options = {key: vars(each)[key] for key in names if key in vars(each)}
        ours[name] = getattr(psvar.torch, type(each).__name__)(
            len(each.to(dtype).weight), width, f"{name} {len(psvar.stats()['tables'])}",
            optimizer=psvar.optim.SGD(1), init=each.weight, dtype=dtype, **options,
        )  # fmt: skip
    ours["again"], plain["again"] = ours["sum"], plain["sum"]
    ids = torch.randint(50, (bags, 5))
    offsets = torch.randint(ids.numel(), (bags + 1,)).sort().values
    offsets[0], offsets[-1] = 0, ids.numel()
    given = {
        "sum": (ids.ravel(), offsets), "one": (ids[:, 0].int(),), "ignored": (ids,),
        "empty": (ids[:, :0].ravel(), offsets[:-1] * 0), "mean": (ids.ravel(), offsets[:-1].int()),
        "again": (ids.flip(1),),
    }  # fmt: skip
    outputs, gradient = [], torch.randn(bags, 5 * width, dtype=dtype) / bags
    for found in (ours(given), {name: plain[name](*each) for name, each in given.items()}):
        outputs.append(torch.cat([found[name] for name in given if name != "ignored"], dim=1))
        outputs[-1].backward(gradient)
    psvar.step()
    close = {"atol": 0.05, "rtol": 0.05} if dtype == torch.bfloat16 else {}
    assert_close(*outputs, **close)
    rows = {name: module.state_dict()["weight"] for name, module in ours.items()}
    for name, each in plain.items():
        change = 0 if name == "ignored" else each.weight.grad
        assert_close(rows[name], each.weight.detach() - change, **close)
    return outputs[0], rows


@pytest.mark.parametrize(("width", "bags"), [(1, 40), (23, 40), (150, 40), (64, 4000)])
def test_the_core_and_the_way_of_a_gpu_give_the_same_bits(width, bags, monkeypatch):
    compiled = collection_step(torch.float32, width, threads=3, bags=bags)
    monkeypatch.setattr("psvar.torch._memory.is_on_host", lambda _: False)
    assert_close(collection_step(torch.float32, width, bags=bags), compiled, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_collection_of_other_floats(dtype):
    collection_step(dtype, 5)


def test_a_collection_names_the_feature_that_is_wrong():
    features = EmbeddingCollection(
        {n: over_a_table(EmbeddingBag, n, 9 + len(n)) for n in ("a", "bb", "c")}
    )
    right = dict.fromkeys(features, (IDS, torch.tensor([0, 3])))
    for wrong, message in [
        ((IDS, torch.tensor([0, 9])), "table 'bb' need offsets"),
        ((IDS, torch.tensor([], dtype=torch.int64)), "table 'bb' need offsets"),
        ((torch.tensor([[10, 11]]),), "= 11 is outside table 'bb'"),
        ((torch.tensor([[-1]]),), "= -1 is outside table 'bb'"),
    ]:
        with refused(message):
            features(right | {"bb": wrong})
    assert features(right | {"bb": (torch.tensor([[10]]),)})["bb"].tolist() == [[1, 1]]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.Embedding(9, 2, padding_idx=0), nn.Linear(2, 1)

    def forward(self, ids):
        return self.head(self.rows(ids[0]) * self.rows(ids[1])).square().sum()


def twins(update="step", **options):
    """A model with torch's embedding and one with a table, each with its optimizer."""
    plain, rule = Twice(), psvar.optim.Adagrad(0.1, initial_accumulator_value=0.1)
    ours = copy.deepcopy(plain)
    ours.rows = over_a_table(
        rows=9, init=plain.rows.weight, optimizer=rule, padding_idx=0, update=update
    )
    settings = {"lr": 0.1, "initial_accumulator_value": 0.1, **options}
    return [(model, torch.optim.Adagrad(model.parameters(), **settings)) for model in (ours, plain)]


def assert_twins_agree(pair):
    (ours, _), (plain, _) = pair
    assert_close(rows_of(ours.rows), plain.rows.weight.detach())
    assert_close(ours.head.state_dict(), plain.head.state_dict())


LOOPS = [("optimizer", False), ("optimizer", True), ("step", True)]
CLIPS = {
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1),
    "largest": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1, "inf"),
    "value": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.05),
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("zeroes", ["first", "in place", "before the sync", "in a closure"])
@pytest.mark.parametrize(("update", "syncs"), LOOPS)
def test_accumulated_and_clipped_gradients_make_one_update(clip, zeroes, update, syncs, caplog):
    pair, batches = twins(update), torch.randint(9, (3, 40, 2, 3))
    for model, optimizer in pair:
        for parts in batches:

            def closure(model=model, optimizer=optimizer, parts=parts):
                model(parts[0]).backward()  # which is thrown away
                optimizer.zero_grad(set_to_none=zeroes != "in place")
                for ids in parts:
                    model(ids).backward()
                CLIPS[clip]([each for each in model.parameters() if each.requires_grad])

            if zeroes == "in a closure":
                optimizer.step(closure)
            else:
                closure()
                optimizer.step()
            if zeroes == "before the sync":
                optimizer.zero_grad()
            if syncs and model is pair[0][0]:
                psvar.step()
    assert_twins_agree(pair)
    assert psvar.stats()["steps"] == 3
    assert not caplog.messages


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("kind", ["plain", "fused", "LocalSGD"])
@pytest.mark.parametrize(("update", "syncs"), LOOPS)
def test_a_scaler_unscales_the_rows_and_skips_them_with_the_rest(
    kind, unscales, update, syncs, caplog
):
    pair, batches = twins(update, fused=kind == "fused"), torch.randint(1, 9, (5, 2, 3))
    if kind == "LocalSGD":
        pair[0] = pair[0][0], psvar.torch.LocalSGD(pair[0][1], pair[0][0], every=1)
    for model, optimizer in pair:
        scaler = torch.amp.GradScaler("cpu")
        for step, ids in enumerate(batches):
            optimizer.zero_grad()
            overflows = {1: model.head.bias, 3: model.rows(ids[0])}.get(step, torch.zeros(1))
            scaler.scale(model(ids) + 1e38 * overflows.sum()).backward()
            if unscales:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            if syncs:
                psvar.step()
        assert scaler.get_scale() == 2**14
    assert_twins_agree(pair)
    assert not caplog.messages


def test_each_step_of_an_optimizer_is_one_update():
    """The rate tells the updates apart. There is no read between the second and third step."""
    module = over_a_table(optimizer=psvar.optim.SGD(psvar.optim.LinearDecay(4, 0, 4)), init=0)
    optimizer, one = torch.optim.SGD(module.parameters()), torch.tensor(1)
    module(one).sum().backward()
    optimizer.step()
    module(one)  # a read between the step and the sync
    psvar.step()
    for loss in [module(one).sum(), 10 * module(one).sum()]:
        loss.backward()
        optimizer.step()
    assert module.table.pull(1).tolist() == [-4 - 3 - 20] * 2


@pytest.mark.parametrize("update", ["optimizer", "step"])
def test_an_optimizer_within_another_sets_the_gradients_aside_once(update):
    class Outer(torch.optim.SGD):
        def step(self, closure=None):
            return inner.step(closure)

    module = over_a_table(update=update)
    inner, outer = torch.optim.SGD(module.parameters()), Outer(module.parameters())
    psvar.torch.average_gradients(module)  # of none
    outer.step(lambda: module(torch.tensor(1)).sum().backward())
    psvar.step()
    assert module.table.pull(1).tolist() == [0, 0]


def test_gradients_that_no_scaler_has_unscaled_are_not_sent():
    module = over_a_table(update="step")
    torch.amp.GradScaler("cpu").scale(module(torch.tensor(1)).sum()).backward()
    with refused("still scaled by a GradScaler"):
        psvar.step()
    module.zero_grad()
    psvar.step()
    assert module.table.pull(1).tolist() == [1, 1]


def test_a_repeated_sync_does_not_pass_over_the_gradients():
    psvar.shutdown()
    psvar.init(mode="async")  # where a sync with no gradients pushes no table, and is replayed
    module = over_a_table(update="step")
    psvar.shared([0.0], "W").push([1.0])
    loss = module(torch.tensor(1)).sum()
    for _ in range(4):
        psvar.sync()
    loss.backward()
    psvar.sync()
    assert module.table.pull(1).tolist() == [0, 0]
    psvar.shutdown()


def test_zeroing_in_place_leaves_no_old_ids_to_count():
    module = over_a_table(update="step", max_rows=5)
    for key in (1, 2):
        module.zero_grad(set_to_none=False)
        module(torch.tensor(key)).sum().backward()
    psvar.step()
    assert module.table.keys().tolist() == [2]


@pytest.mark.parametrize("iterations", [2, 200])
@pytest.mark.parametrize("mistake", ["not in the optimizer", "zeroed before the sync"])
def test_gradients_that_never_reach_the_table_raise(mistake, iterations):
    module, optimizer = over_a_table(), torch.optim.SGD(nn.Linear(1, 1).parameters())
    done = 0
    with refused("Give the module's parameters to your torch optimizer"):
        for done in range(iterations):  # noqa: B007
            module(torch.tensor(1)).sum().backward()
            optimizer.step()
            if mistake == "zeroed before the sync":
                module.zero_grad()
                psvar.step()
        psvar.shutdown()
    assert done < 100


def test_gradients_that_wait_for_a_sync_in_vain_raise():
    module = over_a_table(update="step")
    module(torch.tensor(1)).sum().backward()
    torch.optim.SGD(module.parameters()).step()
    with refused("never reached its rows. Call psvar.step()"):
        psvar.shutdown()


def test_gradients_may_be_zeroed_and_left_over_as_in_a_gan():
    module, critic = over_a_table(), torch.optim.SGD(nn.Linear(1, 1).parameters())
    own = torch.optim.SGD(module.parameters())
    for step in range(1, 126):
        own.zero_grad()
        module(torch.tensor(1)).sum().backward()
        (critic if step % 6 else own).step()
    assert module.table.pull(1).tolist() == [-19, -19]
    psvar.shutdown()


@pytest.mark.parametrize("syncs_after", [("generator",), ("critic", "generator")])
def test_a_sync_leaves_alone_what_a_generators_pass_adds_to_the_critic(syncs_after):
    module, scale = over_a_table(), nn.Parameter(torch.ones(1))
    optimizers = {
        "critic": torch.optim.SGD(module.parameters()),
        "generator": torch.optim.SGD([scale], 0),
    }
    for _ in range(3):
        for (name, optimizer), sign in zip(optimizers.items(), (1, -5), strict=True):
            optimizer.zero_grad()
            (sign * scale * module(torch.tensor(0))).sum().backward()
            optimizer.step()
            if name in syncs_after:
                psvar.sync()
    assert module.table.pull(0).tolist() == [-2, -2]


def test_what_would_miss_the_rows_is_refused():
    module, one = over_a_table(), torch.tensor(1)
    [parameter], optimizer = module.parameters(), torch.optim.SGD(module.parameters(), 0)
    for name in ("normal_", "trunc_normal_", "xavier_uniform_", "kaiming_normal_", "orthogonal_"):
        with refused("give the module init="):
            getattr(nn.init, name)(parameter)
    for init in (nn.init.zeros_, nn.init.ones_, lambda each: each.data.uniform_()):
        with refused("give the module init="):
            init(parameter)
    with pytest.raises(AttributeError, match=r"read them with \.table\.pull"):
        _ = module.weight
    with refused("give the table's optimizer a weight_decay"):
        torch.norm(parameter).backward()
    (module(one).sum() + 0 * parameter.sum()).backward()
    optimizer.param_groups[0]["lr"] = 0.1
    with refused("was made with lr=0"):
        optimizer.step()
    psvar.set_learning_rate(0.5)
    optimizer.step()
    assert module.table.pull(1).tolist() == [0.5, 0.5]


def test_a_rate_above_the_optimizers_first_is_no_factor_for_the_rows():
    module = over_a_table()
    optimizer = torch.optim.Adam(module.parameters())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
    module(torch.tensor(1)).sum().backward()
    with refused("was made with lr=0.001, and now has 0.004"):
        optimizer.step()
    psvar.set_learning_rate(0.5)
    optimizer.step()


def test_a_read_without_a_lock_is_repeated_if_another_worker_has_loaded_rows(monkeypatch):
    ours, loaded = (over_a_table(name=name, init=psvar.normal(1)) for name in "ab")
    expected = loaded(torch.tensor([8, 7]))[1]
    loads = [shard_state.dump(loaded.table._stored, loaded.table._stored.shards[0])]

    def rows(loan, shipped=Loan.rows):
        if loads:
            shard_state.restore(loan.bundle.like, loan.bundle.like.shards[0], loads.pop())
        return shipped(loan)

    monkeypatch.setattr(Loan, "rows", rows)
    assert_close(ours(torch.tensor(7)), expected)


@pytest.mark.parametrize("update", ["optimizer", "step", "backward"])
def test_a_scheduler_scales_a_constant_rate_of_the_rows(update):
    rules = psvar.optim.SGD(8), psvar.optim.SGD(psvar.optim.LinearDecay(1, 1, 1))
    modules = [over_a_table(name=str(n), optimizer=rules[n], init=0, update=update) for n in (0, 1)]
    optimizer = torch.optim.AdamW(nn.ModuleList([*modules, nn.Linear(1, 1)]).parameters(), 0.25)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 1, 0.5, 9].__getitem__)
    for _ in range(3):
        sum(module(torch.tensor(1)).sum() for module in modules).backward()
        optimizer.step()
        schedule.step()
        psvar.step()
    assert [module.table.pull(1)[0] for module in modules] == [-12, -3]


@pytest.mark.parametrize("update", ["optimizer", "step"])
@pytest.mark.parametrize("stop", [2, 3])
def test_a_loop_resumes_with_the_gradients_that_wait(stop, update, tmp_path):
    def train(path, last=None):
        psvar.shutdown()
        with psvar.init():
            torch.manual_seed(0)
            (model, optimizer), _ = twins(update)
            batches, state = torch.randint(9, (8, 2, 3)), {"model": model, "optimizer": optimizer}
            for step in psvar.resumable(range(8), tmp_path / path, every=1, state=state):
                if step == last:
                    return None
                model(batches[step]).backward()
                if step % 2:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                    optimizer.zero_grad()
                if step % 4 == 3:
                    psvar.step()
            return rows_of(model.rows)

    train("broken", stop)
    assert torch.equal(train("broken"), train("whole"))


@pytest.mark.parametrize("update", ["backward", "optimizer"])
def test_a_collection_makes_one_pull_and_one_push(update, monkeypatch):
    items, calls = over_a_table(name="items", update=update), []
    features = EmbeddingCollection({
        "item": items, "previous": items,
        "tags": over_a_table(EmbeddingBag, "tags", mode="sum", update=update),
        "frozen": over_a_table(name="frozen", rows=3, optimizer=None),
        "ignored": over_a_table(name="ignored", update=update),
    })  # fmt: skip
    tables = items.table._context.session.tables
    for name in ("borrow", "push_routed"):
        shipped = getattr(tables, name)
        monkeypatch.setattr(tables, name, lambda *a, n=name, f=shipped: calls.append(n) or f(*a))
    ids = torch.tensor([1, 2])
    tags = ids, torch.tensor([0, 2]), torch.tensor([2.0, 3.0])
    out = features({"tags": tags, "item": ids, "previous": ids[:1], "frozen": ids, "ignored": ids})
    assert out["tags"].tolist() == [[5, 5], [0, 0]]
    assert not out["frozen"].requires_grad
    (out["tags"].sum() + out["item"].sum() + out["previous"].sum()).backward()
    psvar.step()
    assert calls == ["borrow", "push_routed"]
    assert rows_of(items)[:, 0].tolist() == [-1, 0]
    assert rows_of(features["tags"])[:, 0].tolist() == [-1, -2]
    assert len(features["ignored"].table) == 0


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_the_arguments_of_torch_that_change_nothing_are_taken(kind):
    defaults = {"max_norm": None, "scale_grad_by_freq": False, "_weight": None, "dtype": None}
    module = over_a_table(kind, sparse=True, norm_type=1.0, _freeze=False, **defaults)
    module(torch.tensor([[4]])).sum().backward()
    psvar.step()
    assert_close(rows_of(module), torch.zeros(1, 2))


def test_a_load_discards_the_gradients_that_wait(tmp_path):
    module = over_a_table(update="step")
    optimizer = torch.optim.SGD(module.parameters(), 1)
    psvar.save(tmp_path)
    module(torch.tensor([1])).sum().backward()
    optimizer.step()
    module(torch.tensor([2])).sum().backward()
    psvar.load(tmp_path)
    psvar.sync()
    assert len(module.table) == 0


@pytest.mark.parametrize("update", ["backward", "step"])
def test_a_module_that_is_frozen_after_its_forward_pass_gets_no_gradient(update):
    module = over_a_table(update=update)
    loss = module(torch.tensor([1])).sum()
    module.requires_grad_(False)
    loss.backward()
    psvar.sync()
    assert rows_of(module).tolist() == [[1, 1]]


def test_the_gradient_of_only_padding_can_be_clipped_scaled_and_replaced():
    module = over_a_table(update="step", padding_idx=0)
    optimizer, scaler = torch.optim.SGD(module.parameters(), 1), torch.amp.GradScaler("cpu")
    scaler.scale(module(torch.tensor([0])).sum()).backward()
    scaler.unscale_(optimizer)
    assert nn.utils.clip_grad_norm_(module.parameters(), 1, norm_type="inf") == 0
    for parameter in module.parameters():
        parameter.grad = parameter.grad / 2
    scaler.step(optimizer)
    psvar.sync()
    assert len(module.table) == 0


def train_rows(module, steps):
    optimizer = torch.optim.SGD(module.parameters())
    for step in steps:
        ids = torch.randint(9, (5,), generator=torch.Generator().manual_seed(step))
        module(ids).sin().sum().backward()
        optimizer.step()
    return module.state_dict()


DECAY = psvar.optim.LinearDecay(0.1, 0.01, 9)


class TestStateDict:
    @pytest.mark.parametrize(
        "options",
        [
            {"rows": 9, "optimizer": psvar.optim.Adam(DECAY), "dtype": torch.bfloat16},
            {"optimizer": psvar.optim.RowAdagrad(0.1)},
            {"optimizer": psvar.optim.SGD(0.1, 0.9), "max_rows": 4, "min_count": 2},
            {"optimizer": psvar.optim.SGD(DECAY), "max_rows": 4, "evict": "lfu"},
        ],
    )
    def test_training_goes_on_from_it_to_the_same_bits(self, options):
        module, file = over_a_table(init=psvar.normal(1), **options), io.BytesIO()
        torch.save(train_rows(module, range(4)), file)
        expected = train_rows(module, range(4, 9))
        file.seek(0)
        module.load_state_dict(torch.load(file))
        assert_close(train_rows(module, range(4, 9)), expected, rtol=0, atol=0)

    def test_it_goes_to_and_from_a_plain_module(self):
        plain, ids = nn.Embedding(9, 2, padding_idx=3), torch.arange(9)
        ours = over_a_table(rows=9, padding_idx=3)
        plain.load_state_dict(train_rows(ours, range(2)))
        assert torch.equal(plain(ids), ours(ids))
        for rows in (9, None):
            other = over_a_table(name=f"{rows}", rows=rows, optimizer=psvar.optim.Adam())
            train_rows(other, range(2))
            other.load_state_dict(plain.double().state_dict())
            assert torch.equal(other(ids), ours(ids))
            assert not other.state_dict()["Adam.state0"].any()

    def test_an_open_table_has_sorted_keys_and_loses_those_of_later(self):
        module = over_a_table(padding_idx=5)
        assert module.state_dict()["weight"].shape == (0, 2)
        module.table.push([2**40, -3, 5], [[1, 1], [2, 2], [3, 3]])
        state = module.state_dict()
        assert (state["keys"].tolist(), state["weight"][:, 0].tolist()) == (
            [-3, 5, 2**40],
            [3, 0, 2],
        )
        module.table.push([7, -3], [[1, 1], [1, 1]])
        module.load_state_dict(state)
        assert_close(module.state_dict(), state)

    @pytest.mark.parametrize(
        ("rows", "state", "message"),
        [
            (3, {}, 'Missing key(s) in state_dict: "weight"'),
            (3, {"weight": torch.zeros(4, 2)}, "has shape (4, 2), and the table needs (3, 2)"),
            (3, {"weight": torch.zeros(3, 2), "keys": torch.arange(3)}, "keys of an open table"),
            (None, {"weight": torch.zeros(2, 2), "keys": torch.tensor([1, 1])}, "not distinct"),
            (None, {"weight": torch.zeros(2, 2), "keys": torch.tensor([1])}, "keys has shape"),
            (None, {"weight": [[0, 0]]}, "is no tensor"),
        ],
    )
    def test_one_that_does_not_fit_changes_nothing(self, rows, state, message):
        module = over_a_table(rows=rows)
        before = train_rows(module, ())
        with pytest.raises(RuntimeError, match=re.escape(message)):
            module.load_state_dict(state)
        assert_close(module.state_dict(), before)

    def test_another_optimizers_state_needs_a_load_that_is_not_strict(self):
        state = train_rows(over_a_table(optimizer=psvar.optim.Adagrad()), range(2))
        module = over_a_table(name="F", optimizer=psvar.optim.SGD(1, momentum=0.9))
        assert "Adagrad.state0" in module.load_state_dict(state, strict=False).unexpected_keys
        assert torch.equal(rows_of(module), state["weight"])
        assert not module.state_dict()["SGD.state0"].any()

    def test_a_table_that_does_not_fit_raises_and_can_be_left_out(self, monkeypatch):
        module = over_a_table(rows=1000)
        left_out = over_a_table(name="F", rows=1000, persistent=False)
        monkeypatch.setattr("psvar._transport.free_memory.available", lambda: 10_000)
        with refused("give its module persistent=False, and call psvar.save"):
            module.state_dict()
        left_out.load_state_dict(left_out.state_dict())

    def test_a_checkpoint_has_the_rows_once_and_exports_them_for_a_plain_model(self, tmp_path):
        model = nn.Sequential(Embedding(4096, 32, "E", optimizer=psvar.optim.SGD(1), padding_idx=1))
        model.append(nn.Linear(32, 1))
        train_rows(model, range(2))
        psvar.save(saved := tmp_path / "saved", state={"model": model})
        assert sum(each.stat().st_size for each in saved.iterdir()) < 1.5 * 4096 * 32 * 4
        expected = model(ids := torch.arange(9))
        train_rows(model, range(2))
        psvar.load(saved, state={"model": model})
        assert torch.equal(model(ids), expected)

        words = ["export", str(saved), str(tmp_path / "model.safetensors"), "--state", "model"]
        assert (args := _parser().parse_args(words)).execute(args) == 0
        plain = nn.Sequential(nn.Embedding(4096, 32, padding_idx=1), nn.Linear(32, 1))
        plain.load_state_dict(pytest.importorskip("safetensors.torch").load_file(words[2]))
        assert torch.equal(plain(ids), expected)


def bags(*arguments, **options):
    return over_a_table(EmbeddingBag, **options)(*map(torch.tensor, arguments))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: over_a_table(update="sync"), "Use 'optimizer', 'step' or 'backward'"),
        (lambda: over_a_table(max_norm=1.0), "max_norm is not supported"),
        (lambda: bags(scale_grad_by_freq=True), "scale_grad_by_freq is not supported"),
        (lambda: over_a_table(_weight=torch.ones(3, 2)), "Pass the tensor as init"),
        (lambda: over_a_table(_freeze=True), "Pass optimizer=None"),
        (lambda: over_a_table(maxrows=5), "has no option 'maxrows'"),
        (
            lambda: over_a_table(EmbeddingBag)(
                torch.nested.nested_tensor([IDS], layout=torch.jagged)
            ),
            "nested or sparse",
        ),
        (lambda: EmbeddingCollection({"a": over_a_table()})({"a": (IDS, IDS)}), "has 2 tensors"),
        (lambda: bags(mode="min"), "Use 'sum', 'mean' or 'max'"),
        (lambda: bags([1, 2]), "one axis and offsets"),
        (lambda: bags([[1, 2]], [0]), "two axes and no offsets"),
        (lambda: bags([1, 2], [0.0]), "int64 or int32"),
        (lambda: bags([1, 2], [1]), "begin at 0"),
        (lambda: bags([1, 2], [0, 2, 1]), "never fall"),
        (lambda: bags([1, 2], [0, 3]), "do not pass the 2 ids"),
        (lambda: bags([1, 2], [0, 1], include_last_offset=True), "end at the 2 ids"),
        (lambda: bags([1], [0], [1.0]), "only with mode='sum'"),
        (lambda: over_a_table()(["a"]), "psvar.hash_keys"),
        (lambda: EmbeddingCollection({"a": nn.Linear(2, 2)}), "that is no embedding"),
        (lambda: EmbeddingCollection({"user": over_a_table()})({"usr": IDS}), "no feature 'usr'"),
        (lambda: EmbeddingCollection({"a": over_a_table()})({"a": [1, 2]}), "a tensor of int64"),
    ],
)
def test_bad_input_is_refused(call, message):
    with refused(message):
        call()
