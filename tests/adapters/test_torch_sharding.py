"""`shard` and `unshard`, against the plain model and its optimizer."""

import copy
import functools
import importlib
import io
import re
from unittest import mock

import pytest

import psvar
from psvar._adapting import batches

torch = pytest.importorskip("torch")
importlib.import_module("psvar.torch")
nn, assert_close, schedulers = torch.nn, torch.testing.assert_close, torch.optim.lr_scheduler
shard, unshard = psvar.torch.shard, psvar.torch.unshard

pytestmark = [
    pytest.mark.usefixtures("job"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
]


def refused(text):
    return pytest.raises(psvar.UsageError, match=re.escape(text))


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Model(nn.Module):
    """A padding row that is not zero, tied weights, a hook, and a bag that some steps skip."""

    def __init__(self, sparse=False):
        super().__init__()
        self.words = Doubled(9, 4, padding_idx=2, sparse=sparse)
        self.same = nn.EmbeddingBag(9, 4, sparse=sparse)
        self.tags = nn.EmbeddingBag(7, 4, mode="sum", padding_idx=1, sparse=sparse)
        self.same.weight = self.words.weight
        self.tags.register_forward_hook(lambda _module, _inputs, output: output + 1)
        for each in self.parameters():
            nn.init.normal_(each, std=0.5)

    def forward(self, ids, step=1):
        pooled = self.words(ids).sum(1) * self.same(ids)
        return (pooled + self.tags(ids % 7) if step % 3 else pooled).sin().sum()


def train(model, optimizer, steps, scheduler=None, size=3):
    for step in steps:
        ids = torch.randint(9, (size, 2), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(ids, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


RULES = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.05),
    "Adagrad": functools.partial(
        torch.optim.Adagrad, lr=0.1, lr_decay=0.3, initial_accumulator_value=0.2, eps=0.01
    ),
    "SparseAdam": functools.partial(torch.optim.SparseAdam, lr=0.1, betas=(0.8, 0.9), eps=0.01),
}


def trainer(rule, dtype=torch.float64):
    torch.manual_seed(0)
    model = Model(sparse=rule == "SparseAdam").to(dtype)
    groups = [{"params": [model.words.weight]}, {"params": [model.tags.weight], "lr": 0.03}]
    optimizer = RULES[rule](groups)
    return model, optimizer, schedulers.LambdaLR(optimizer, lambda step: step % 4 / 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("rule", RULES)
def test_it_trains_as_the_plain_model_does(rule, before, dtype):
    (ours, *its), (plain, *theirs) = trainer(rule, dtype), trainer(rule, dtype)
    train(ours, its[0], range(before), its[1])
    assert shard(ours, its[0]) is ours
    assert isinstance(ours.words, Doubled) and ours.same.table is ours.words.table
    train(ours, its[0], range(before, 9), its[1])
    train(plain, theirs[0], range(9), theirs[1])
    assert_close(unshard(ours).state_dict(), plain.state_dict())
    assert_close({name: ours.state_dict()[name] for name in plain.state_dict()}, plain.state_dict())


@pytest.mark.parametrize("rule", RULES)
def test_it_resumes_from_its_own_state_dicts_to_the_same_bits(rule):
    first, second, file = trainer(rule), trainer(rule), io.BytesIO()
    for name, (model, optimizer, _) in {"first": first, "second": second}.items():
        shard(model, optimizer, name)
    train(*first[:2], range(4), first[2])
    torch.save([each.state_dict() for each in first], file)
    file.seek(0)
    for each, state in zip(second, torch.load(file), strict=True):
        each.load_state_dict(state)
    for model, optimizer, scheduler in (first, second):
        train(model, optimizer, range(4, 8), scheduler)
    assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("rule", RULES)
def test_a_loop_resumes_with_the_rate_of_a_push_that_is_still_open(rule, tmp_path):
    def run(path, last=None):
        psvar.shutdown()
        with psvar.init():
            model, optimizer, scheduler = trainer(rule)
            state = {"model": shard(model, optimizer), "optimizer": optimizer, "lr": scheduler}
            for step in psvar.resumable(range(7), tmp_path / path, every=2, state=state):
                if step == last:
                    return None
                psvar.sync(weight=2)  # for which a save leaves the last iteration's step open
                train(model, optimizer, [step], scheduler)
            return model.state_dict()

    run("broken", 3)
    assert any("/pushes/" in name for name in psvar.read_checkpoint(tmp_path / "broken"))
    assert_close(run("broken"), run("whole"), rtol=0, atol=0)


def test_each_checkpoint_of_a_loop_with_no_sync_has_the_rows_of_its_last_step(tmp_path):
    (plain, *theirs), (model, optimizer, scheduler) = trainer("SGD"), trainer("SGD")
    state = {"model": shard(model, optimizer), "optimizer": optimizer, "lr": scheduler}
    psvar.sync()
    for step in psvar.resumable(range(3), tmp_path, every=2, state=state):
        train(model, optimizer, [step], scheduler)
    for done, steps in {2: [0, 1], 3: [2]}.items():
        train(plain, theirs[0], steps, theirs[1])
        saved = psvar.read_checkpoint(tmp_path / f"step-{done:09}")
        assert_close(torch.tensor(saved["words.weight"]), plain.words.weight.detach())


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, dampening=0.1),
        functools.partial(torch.optim.Adagrad, weight_decay=0.1),
        functools.partial(torch.optim.Adam, amsgrad=True),
        functools.partial(torch.optim.Adam, weight_decay=0.1, decoupled_weight_decay=True),
        torch.optim.AdamW,
    ],
)
def test_a_lazy_rule_moves_the_rows_of_a_batch_as_torch_does(make):
    plain = nn.Embedding(4, 2, dtype=torch.float64)
    ours, start = copy.deepcopy(plain), plain.weight.detach().clone()
    optimizers = [make(each.parameters()) for each in (ours, plain)]
    with refused("Pass lazy=True"):
        shard(ours, optimizers[0])
    for step in range(5):
        if step == 2:
            shard(ours, optimizers[0], lazy=True)
            start = plain.weight.detach().clone()
        for module, optimizer in zip((ours, plain), optimizers, strict=True):
            optimizer.zero_grad()
            module(torch.arange(3)).sin().sum().backward()
            optimizer.step()
    assert_close(unshard(ours).weight, torch.cat([plain.weight[:3], start[3:]]))


def test_small_frozen_and_meta_embeddings():
    frozen = nn.Embedding.from_pretrained(torch.ones(50, 2))
    model = nn.ModuleList([nn.Embedding(3, 2), frozen, nn.Embedding(999, 8, 5, device="meta")])
    optimizer = torch.optim.SGD([model[0].weight, model[2].weight], 1)
    shard(model, optimizer, "net", min_rows=50)
    assert type(model[0]) is nn.Embedding and model[1].table.name == "net.1.weight"
    assert not model[1](torch.tensor(1)).requires_grad
    rows = model[2](torch.arange(999))
    assert 0.95 < rows.std() < 1.05 and not rows[5].any()
    rows.sum().backward()
    optimizer.step()
    assert_close(model[2](torch.tensor([4, 5])), torch.stack([rows[4] - 1, rows[5]]))


def test_an_unsharded_copy_is_plain_and_exports():
    model = Model()
    shard(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    model.more = psvar.torch.EmbeddingCollection(
        {"a": psvar.torch.EmbeddingBag(5, 2, "a", optimizer=None, padding_idx=1, mode="max")}
    )
    train(model, optimizer, range(2))
    plain, ids = unshard(model), torch.tensor([[1, 2], [0, 4]])
    expected = model(ids), model.more({"a": ids})
    train(model, optimizer, range(2))
    psvar.shutdown()
    assert (type(plain.words), type(plain.more["a"])) == (Doubled, nn.EmbeddingBag)
    assert plain.same.weight is plain.words.weight
    assert_close((copy.deepcopy(plain)(ids), plain.more({"a": ids})), expected)
    assert_close(torch.export.export(plain, (ids,)).module()(ids), expected[0])


def tied_to_a_head():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    return model


def with_a_masked_gradient():
    module = nn.Embedding(3, 2)
    module.weight.register_hook(torch.zeros_like)
    return module


@pytest.mark.parametrize(
    ("make", "rule", "message"),
    [
        (Model, torch.optim.RMSprop, "no rule like this RMSprop"),
        (Model, functools.partial(torch.optim.SGD, maximize=True), "without maximize"),
        (
            Model,
            lambda given: torch.optim.SGD(list(given)[:1]),
            "made after any deepcopy",
        ),
        (Model, list, "its embeddings, not Model and list"),
        (Model, functools.partial(torch.optim.Adagrad, weight_decay=1), "the weight_decay of this"),
        (tied_to_a_head, torch.optim.SGD, "'0.weight' is tied to '1.weight'"),
        (with_a_masked_gradient, torch.optim.SGD, "has a hook on its gradient"),
        (lambda: nn.Embedding(3, 2, max_norm=1), torch.optim.SGD, "has max_norm, which"),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2)),
            torch.optim.SGD,
            "not a plain parameter. Undo any parametrization",
        ),
    ],
)
def test_a_model_that_is_refused_stays_as_it_was(make, rule, message):
    model = make()
    kinds = [type(each) for each in model.modules()]
    with refused(message):
        shard(model, rule(model.parameters()))
    assert [type(each) for each in model.modules()] == kinds
    assert not psvar.stats()["tables"]


def test_a_model_that_is_shared_already_is_refused_with_the_right_order():
    psvar.torch.share(model := nn.Embedding(3, 2))
    with refused("Shard a model before you share it"):
        shard(model, torch.optim.SGD(model.parameters()))


def test_what_would_miss_the_rows_is_refused():
    plain, its, _ = trainer("Adagrad")
    model, optimizer, _ = trainer("Adagrad")
    shard(model, optimizer)
    with pytest.raises(AttributeError, match=r"initialise it before psvar\.torch\.shard"):
        nn.init.normal_(model.words.weight)
    with pytest.raises(AttributeError, match="set them with load_state_dict"):
        model.words.weight = plain.words.weight
    own = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(its.state_dict())
    with refused("Load a plain model's optimizer before"):
        optimizer.step()
    optimizer.load_state_dict(own)
    psvar.set_learning_rate(0.1)
    with refused("set_learning_rate has reached 'words.weight'"):
        optimizer.step()
    shard(plain, optimizer := torch.optim.SGD(plain.parameters()), "other")
    schedulers.OneCycleLR(optimizer, 0.1, 9)
    with refused("cycle_momentum=False"):
        optimizer.step()
    with refused("psvar.torch.unshard"):
        copy.deepcopy(model)
    with refused("psvar.read_checkpoint(path).pull"):
        unshard(psvar.torch.Embedding(None, 2, "open", optimizer=None))
    negated = type("Negated", (psvar.torch.Embedding,), {"forward": lambda _, ids: -ids})
    with refused("Negated has a forward pass of its own"):
        unshard(negated(3, 2, "negated", optimizer=None))


def test_a_subclass_keeps_its_own_state():
    class Normed(nn.Embedding):
        def __init__(self):
            super().__init__(4, 2)
            self.scale, self.norm = nn.Parameter(torch.rand(1)), nn.LayerNorm(2)

    ours, plain = Normed(), Normed()
    shard(ours, torch.optim.SGD(ours.parameters()))
    ours.load_state_dict(plain.state_dict())
    assert_close({name: ours.state_dict()[name] for name in plain.state_dict()}, plain.state_dict())
    assert "_anchor" not in ours.state_dict()


def test_sparse_embeddings_train_under_ddp():
    (ours, optimizer, _), (plain, its, _) = trainer("SparseAdam"), trainer("SparseAdam")
    psvar.torch.init_process_group()
    try:
        train(nn.parallel.DistributedDataParallel(shard(ours, optimizer)), optimizer, [1, 2])
    finally:
        torch.distributed.destroy_process_group()
    train(plain, its, [1, 2])
    assert_close(unshard(ours).state_dict(), plain.state_dict())
    assert unshard(ours).tags.sparse


def test_a_collection_is_fused_but_for_what_has_code_of_its_own(monkeypatch):
    model, more = Model(), {name: nn.EmbeddingBag(9, 4) for name in "ab"}
    plain = psvar.torch.EmbeddingCollection(
        dict(model.named_children(), small=nn.Embedding(3, 4), **more)
    )
    ours, ids = copy.deepcopy(plain), dict.fromkeys(plain, torch.tensor([[0, 2], [1, 1]]))
    shard(ours, torch.optim.SGD(ours.parameters()), min_rows=4)
    monkeypatch.setattr(batches, "read", read := mock.Mock(wraps=batches.read))
    expected = {name: plain[name](each) for name, each in ids.items()}
    assert_close(list(ours(ids).values()), list(expected.values()))
    assert sorted(len(call.args[1][0].keys.tables) for call in read.call_args_list) == [1, 1, 3]
    assert_close(torch.export.export(unshard(ours), (ids,)).module()(ids), expected)
