"""psvar.torch in a job of one worker."""

import copy
import functools
import gc
import importlib
import pickle
import re
import runpy
import sys
import warnings
import weakref

import numpy as np
import pytest
from launching import ROOT, run

import psvar
from psvar._cli.main import _parser

torch = pytest.importorskip("torch")
importlib.import_module("psvar.torch")
importlib.import_module("torch.utils.checkpoint")
nn, assert_close = torch.nn, torch.testing.assert_close
checkpoint = torch.utils.checkpoint.checkpoint
selective_contexts = torch.utils.checkpoint.create_selective_checkpoint_contexts
share, LocalSGD = psvar.torch.share, psvar.torch.LocalSGD

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
pytestmark = pytest.mark.usefixtures("job")


@pytest.fixture(params=["staged on the CPU", pytest.param("cuda", marks=needs_gpu)])
def far_device(request, monkeypatch):
    """A device whose memory psvar must copy."""
    if request.param == "cuda":
        return psvar.torch.device()
    monkeypatch.setattr("psvar.torch._memory.is_on_host", lambda _: False)
    return torch.device("cpu")


@pytest.fixture
def buffers_made(monkeypatch):
    made, make = [], psvar.torch._memory.host_buffer

    def record(*arguments):
        made.append(make(*arguments))
        return made[-1]

    monkeypatch.setattr("psvar.torch._memory.host_buffer", record)
    return made


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


def test_a_tensor_of_two_models_is_refused_where_psvar_copies_it(far_device):
    trunk = nn.Linear(2, 2).to(far_device)
    share(nn.Sequential(trunk), "actor")
    with pytest.raises(psvar.UsageError, match=r"'critic.0.weight' .* variable 'actor.0.weight'"):
        share(nn.Sequential(trunk), "critic")
    share(nn.Sequential(trunk, nn.Linear(2, 1)), "critic", exclude="0")
    psvar.shutdown()
    with psvar.init():
        assert "weight" in share(trunk).variables


def with_buffer(tensor):
    model = nn.Linear(2, 2)
    model.register_buffer("extra", tensor)
    return model


def assert_changes_go_both_ways(variable, get_tensor):
    """Adds 1 here and 2 as if elsewhere."""
    start = get_tensor().detach().clone()
    get_tensor().detach().add_(1)
    variable.push(np.full(variable.shape, 2, variable.dtype))
    psvar.sync()
    assert_close(get_tensor().detach(), start + 3)


def refused(message):
    return pytest.raises(psvar.UsageError, match=re.escape(message))


def test_importing_psvar_does_not_import_torch():
    run([sys.executable, "-c", "import sys, psvar; assert 'torch' not in sys.modules"]).check()


class TestShare:
    def test_variables_have_the_names_of_the_state_dict(self):
        assert set(share(network()).variables) == set(network().state_dict())
        assert share(network(), "critic").variables["0.bias"].name == "critic.0.bias"

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
    def test_cpu_tensors_stay_where_they_are(self, dtype):
        model = nn.Conv2d(2, 3, 2, dtype=getattr(torch, dtype))
        model.to(memory_format=torch.channels_last)
        address = model.weight.detach().fill_(1).data_ptr()
        variable = share(model).variables["weight"]
        assert variable.dtype.name == dtype
        assert variable.value.ctypes.data == model.weight.data_ptr() == address
        assert model.weight.is_contiguous(memory_format=torch.channels_last)
        assert_changes_go_both_ways(variable, lambda: model.weight)

    @pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.T)])
    def test_tied_weights_are_shared_once(self, tie):
        model = network()
        model[2].weight = tie(model[0].weight)
        variables = share(model, reduce="sum").variables
        assert "2.weight" not in variables
        assert_changes_go_both_ways(variables["0.weight"], lambda: model[2].weight)

    def test_booleans_and_excluded_names_stay_local(self):
        model = nn.Sequential(*network(), *(nn.ReLU() for _ in range(7)), nn.Linear(3, 3))
        model.register_buffer("mask", torch.ones(2, dtype=torch.bool))
        shared = share(model, exclude=["1", "0.bias", "2"])
        assert set(shared.variables) == {"0.weight", "10.weight", "10.bias"}

    def test_frozen_parameters_cost_a_sync_only_a_checksum(self):
        model = nn.Sequential(nn.Linear(100, 100).requires_grad_(False), nn.Linear(3, 1))
        share(model)
        psvar.sync()
        assert psvar.stats()["bytes_sent"] == 4 * 4 + 8

    def test_only_trained_parameters_get_the_options(self, monkeypatch):
        seen, declare = {}, psvar.shared

        def record(value, name, novel=None, **options):
            seen[name] = novel, options["reduce"], options.get("optimizer")
            return declare(value, name, **options)

        monkeypatch.setattr(psvar, "shared", record)
        share(network(), reduce="sum", optimizer=(outer := psvar.optim.SGD(2)), novel=1)
        assert seen["1.weight"] == (1, "sum", outer)
        assert seen["1.running_var"] == (None, "mean", None)

    def test_a_model_syncs_and_pulls_alone(self):
        models = [nn.Linear(1, 1), nn.Linear(1, 1)]
        handles = [share(model, name) for model, name in zip(models, "ab", strict=True)]
        for model in models:
            nn.init.constant_(model.bias, 5)
        handles[0].sync()
        for handle in handles:
            handle.pull()
        assert [model.bias.item() == pytest.approx(5) for model in models] == [True, False]

    def test_a_sync_between_forward_and_backward_is_an_error(self):
        share(model := network())
        loss = model(torch.randn(4, 3)).sum()
        psvar.sync()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
    def test_a_copy_of_the_model_is_not_shared(self, duplicate):
        share(model := network(), reduce="sum")
        assert b"psvar" not in pickle.dumps(model)
        duplicate(model).load_state_dict(network().state_dict())
        psvar.sync()

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: share(network().parameters()), "torch.nn.Module, not a generator"),
            (lambda: share(network(), ""), "name='' is not valid"),
            (lambda: share(network(), exclude=["0.wait"]), "exclude holds '0.wait'"),
            (lambda: share(network(), exclude=[nn.ReLU()]), "exclude holds ReLU()"),
            (lambda: share(network(), reduce="avg"), "reduce='avg'"),
            (lambda: share(nn.LazyLinear(2)), "'weight' is lazy"),
            (lambda: share(network().to("meta")), "'0.weight' is on the meta device"),
            (lambda: share(with_buffer(torch.eye(2).to_sparse())), "'extra' has layout"),
            (lambda: share(with_buffer(torch.ones(1).expand(3))), "'extra' is expanded"),
            (lambda: share(with_buffer(torch.ones(1, dtype=torch.uint64))), "'extra' has dtype"),
        ],
    )
    def test_bad_input_is_refused_and_declares_nothing(self, call, message):
        with refused(message):
            call()
        psvar.sync()
        assert psvar.stats()["bytes_sent"] == 0

    @pytest.mark.filterwarnings("ignore:.*torch.jit")
    def test_a_model_is_scripted_after_it_is_shared(self):
        with refused("holds a TorchScript module"):
            share(torch.jit.script(nn.Linear(2, 2)))
        variable = share(model := nn.Linear(2, 2)).variables["bias"]
        scripted = torch.jit.script(model)
        assert_changes_go_both_ways(variable, lambda: scripted.bias)

    def test_a_model_that_was_refused_still_loads(self):
        with refused("reduce='avg'"):
            share(model := network(), reduce="avg")
        model.load_state_dict(network().state_dict())

    def test_bfloat16_says_what_to_install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "ml_dtypes", None)
        with refused("pip install ml_dtypes"):
            share(network().bfloat16())


class TestLaterChanges:
    @pytest.mark.parametrize(
        "change",
        [
            lambda model: model.to(memory_format=torch.channels_last),
            lambda model: model.double().float(),
            lambda model: model.share_memory(),
            pytest.param(lambda model: model.cuda(), marks=needs_gpu),
        ],
    )
    def test_a_moved_model_is_followed(self, change):
        variable = share(model := nn.Conv2d(2, 3, 2), reduce="sum").variables["weight"]
        change(model)
        assert model.weight.data_ptr() != variable.value.ctypes.data
        assert_changes_go_both_ways(variable, lambda: model.weight)

    def test_the_old_memory_outlives_share_memory(self, job):
        model = nn.Linear(2, 2)
        model.transposed = nn.Parameter(model.weight.T)
        variable = share(model).variables["weight"]
        model.share_memory()
        owner = variable.value
        while not isinstance(owner, torch.Tensor):
            owner = owner.base
        assert owner.data_ptr() == variable.value.ctypes.data
        with refused("no longer tied"), job:
            psvar.sync()

    def test_a_replaced_layer_is_followed_and_the_old_one_left_alone(self):
        variable = share(model := network()).variables["2.weight"]
        old, model[2] = model[2], nn.Linear(3, 3)
        before = old.weight.detach().clone()
        assert_changes_go_both_ways(variable, lambda: model[2].weight)
        assert_close(old.weight.detach(), before)

    def test_buffers_may_be_updated_by_replacing_them(self):
        model = with_buffer(torch.ones(1))
        model.register_buffer("previous", torch.zeros(1))
        share(model, reduce="sum")
        for step in (1, 2):
            model.previous, model.extra = model.extra, model.extra + 1
            psvar.sync()
            assert (model.previous.item(), model.extra.item()) == (step, step + 1)

    @pytest.mark.parametrize(
        "options", [{"reduce": "sum"}, {"optimizer": psvar.optim.SGD(0.5)}, {"compress": "sign"}]
    )
    @pytest.mark.parametrize(
        "overwrite",
        [
            lambda model, new: model.load_state_dict(new.state_dict()),
            lambda model, new: model.load_state_dict(new.state_dict(), assign=True),
            lambda model, new: model[2].load_state_dict(new[2].state_dict()),
            lambda model, new: model.add_module("2", new[2]),
        ],
    )
    def test_new_weights_are_never_taken_for_a_training_step(self, options, overwrite):
        shared = share(model := network(), **options)
        for _ in range(2):
            overwrite(model, new := network())
            expected = new[2].weight.detach().clone()
            with refused("was replaced, or set by load_state_dict"):
                psvar.sync()
            shared.assign()
            psvar.sync()
            assert_close(model[2].weight.detach(), expected)

    @pytest.mark.parametrize("options", [{"reduce": "sum"}, {"reduce": "mean"}])
    @pytest.mark.parametrize(
        "overwrite",
        [
            lambda model, new: model.load_state_dict(new.state_dict()),
            lambda model, new: model.requires_grad_().add_module("2", new[2]),
        ],
    )
    def test_new_weights_are_assigned_whole_during_an_overlapped_sync(self, options, overwrite):
        model, new = network(), network()
        model[0].requires_grad_(False)
        shared, expected = share(model, **options), new[2].bias.detach().clone()
        shared.variables["2.bias"].push(np.ones(3, np.float32))  # as if elsewhere
        psvar.sync(wait=False)
        overwrite(model, new)
        shared.assign()
        psvar.sync()
        assert_close(model[2].bias.detach(), expected)

    def test_a_load_of_only_local_tensors_is_no_matter(self):
        share(model := network(), reduce="sum", exclude="0.bias")
        model.load_state_dict({"0.bias": torch.ones(3)}, strict=False)
        psvar.sync()
        assert model[0].bias.tolist() == [1, 1, 1]

    @pytest.mark.parametrize(
        ("change", "name", "event"),
        [
            (lambda model: model.requires_grad_(), "0.weight", "unfrozen"),
            (lambda model: model.append(nn.Linear(3, 3)), "3.weight", "added"),
        ],
    )
    def test_a_newly_trained_parameter_needs_assign(self, change, name, event):
        model = network()
        model[0].requires_grad_(False)
        shared = share(model)
        change(model)
        with refused(f"{name!r} was {event} after the model was shared"):
            psvar.sync()
        shared.assign()
        assert_changes_go_both_ways(shared.variables[name], lambda: model.get_parameter(name))

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda model: model.half(), "is now torch.float16"),
            (lambda model: model.add_module("1", nn.BatchNorm1d(5)), "of shape (5,)"),
            (lambda model: model.add_module("1", nn.ReLU()), "'1.weight' was shared, but has been"),
            (lambda model: nn.utils.parametrizations.weight_norm(model[1]), "after the model was"),
            (lambda model: model.add_module("2", nn.Linear(3, 3)), "'2.weight' was shared as one"),
        ],
    )
    def test_a_change_that_cannot_be_followed_is_refused(self, job, change, message):
        model = network()
        model[2].weight = model[0].weight
        share(model)
        change(model)
        with refused(message), job:
            psvar.sync()

    def test_a_model_may_be_loaded_and_converted_after_the_last_sync(self, job):
        share(model := network(), reduce="sum")
        model.load_state_dict(network().state_dict())
        model.half()
        with job:
            psvar.shutdown()
        with refused("has been shut down"):
            psvar.worker_id()


def partly_frozen(seed=0):
    torch.manual_seed(seed)
    model = network()
    model[0].requires_grad_(False)
    return model, share(model)


class TestFrozenInCheckpoints:
    @pytest.mark.parametrize(
        ("change", "name"),
        [
            (lambda model: model[0].bias.add_(1), "0.bias"),
            (lambda model: model[0].bias.data.add_(1), "0.bias"),
            (lambda model: model.register_buffer("seen", torch.ones(1)), "seen"),
        ],
    )
    def test_a_save_that_would_lack_a_change_is_refused(self, change, name, tmp_path):
        model, shared = partly_frozen()
        psvar.sync()
        change(model)
        psvar.sync()
        with refused(f"{name!r} is frozen or new, and has changed"):
            psvar.save(tmp_path)
        psvar.save(tmp_path, state={"model": model})
        expected = copy.deepcopy(model.state_dict())
        model[0].bias.zero_()
        psvar.load(tmp_path, state={"model": model})
        assert_close(model.state_dict(), expected)
        shared.assign()
        psvar.save(tmp_path)

    def test_a_cache_and_a_move_are_no_change(self, tmp_path):
        model, _ = partly_frozen()
        psvar.sync()
        model.register_buffer("cache", torch.ones(1), persistent=False)
        model.double().float()
        psvar.sync()
        psvar.save(tmp_path)
        psvar.load(tmp_path)

    def test_a_load_beside_other_ones_is_refused_unless_it_restores_them(self, tmp_path):
        saved, _ = partly_frozen(seed=0)
        psvar.save(tmp_path / "without")
        psvar.save(tmp_path / "with", state={"model": saved})
        with psvar.init():
            model, _ = partly_frozen(seed=1)
            with refused("saved with other frozen parameters"):
                psvar.load(tmp_path / "without")
            psvar.load(tmp_path / "with", state={"model": model})
            assert_close(model.state_dict(), saved.state_dict())

    def test_those_that_are_set_before_the_first_sync_count(self, tmp_path):
        def start(bias):
            model, _ = partly_frozen()
            model[0].bias.fill_(bias)
            return model

        saved = start(7)
        psvar.sync()
        psvar.save(tmp_path)
        with psvar.init():
            model = start(8)
            with refused("saved with other frozen parameters"):
                psvar.load(tmp_path)
            model[0].bias.fill_(7)
            psvar.load(tmp_path)
            psvar.save(tmp_path)
            assert_close(model.state_dict(), saved.state_dict())


class TestStaging:
    def test_a_model_reuses_its_buffers(self, far_device, buffers_made):
        model = nn.Conv2d(2, 3, 2).to(far_device, memory_format=torch.channels_last)
        variable = share(model).variables["weight"]
        for _ in range(3):
            assert_changes_go_both_ways(variable, lambda: model.weight)
        weight, _ = buffers_made
        assert weight.data_ptr() == variable.value.ctypes.data != model.weight.data_ptr()
        assert weight.stride() == model.weight.stride()
        assert weight.is_pinned() == (far_device.type == "cuda")

    def test_pull_and_assign_reach_the_device(self, far_device):
        shared = share(model := nn.Linear(1, 1, dtype=torch.bfloat16, device=far_device))
        nn.init.constant_(model.bias, 5)
        shared.assign()
        nn.init.constant_(model.bias, 6)
        shared.pull()
        assert model.bias.item() == 5

    def test_an_overlapped_sync_and_a_load_reach_the_device(self, far_device, tmp_path):
        shared = share(model := nn.Linear(1, 1, device=far_device))
        nn.init.constant_(model.bias, 0)
        shared.variables["bias"].push([1.0])
        exchange = shared.sync(wait=False)
        model.bias.detach().add_(10)
        exchange.wait()
        psvar.sync()
        psvar.save(tmp_path)
        model.bias.detach().add_(100)
        psvar.load(tmp_path)
        assert model.bias.item() == pytest.approx(11)

    def test_an_embedding_moves_only_its_distinct_rows(self, far_device, buffers_made):
        rows = embedding(init=0, device=far_device)
        with torch.inference_mode():
            rows(torch.arange(8, device=far_device))
        outputs = []
        for size in (8, 3, 10, 0):
            outputs.append(rows(torch.arange(size, device=far_device) // 2))
            outputs[-1].sum().backward()
        assert [len(buffer) for buffer in buffers_made] == [4, 2, 5, 0]
        assert all(each.is_pinned() == (far_device.type == "cuda") for each in buffers_made[:3])
        assert outputs[1].device == far_device
        assert outputs[2][::2, 0].tolist() == [-4, -3, -2, -2, 0]


class TestLocalSGD:
    def wrapped(self, every=3, **options):
        model = nn.ParameterDict({"x": nn.Parameter(torch.zeros(1))})
        model["x"].grad = -torch.ones(1)
        inner = torch.optim.SGD(model.parameters(), lr=1, momentum=1e-30)
        return model["x"], LocalSGD(inner, model, every, **options)

    def test_the_outer_optimizer_runs_every_few_steps_and_at_a_flush(self):
        x, optimizer = self.wrapped(outer=psvar.optim.SGD(10))
        seen = []
        for _ in range(7):
            optimizer.step()
            seen.append(x.item())
        optimizer.flush()
        assert [*seen, x.item()] == [1, 2, 30, 31, 32, 60, 61, 70]
        assert psvar.stats()["bytes_sent"] == 3 * 4

    def test_a_load_begins_a_new_round(self, tmp_path):
        x, optimizer = self.wrapped(every=2, outer=psvar.optim.SGD(10, momentum=0.5))
        seen = []
        step, save, load = (
            optimizer.step,
            lambda: psvar.save(tmp_path),
            lambda: psvar.load(tmp_path),
        )
        for call in (step, step, save, step, load, optimizer.flush, step, load, step, step):
            call()
            seen.append(x.item())
        assert seen == [1, 20, 20, 21, 20, 20, 21, 20, 21, 50]

    def test_a_step_during_an_overlapped_sync_is_flushed(self):
        x, optimizer = self.wrapped()
        exchange = psvar.sync(wait=False)
        optimizer.step()
        exchange.wait()
        optimizer.flush()
        assert x.item() == 1

    def test_steps_of_the_wrapped_optimizer_are_flushed_but_replace_no_round(self):
        x, optimizer = self.wrapped(every=2)
        optimizer._inner.step()
        optimizer.flush()
        assert x.item() == 1
        optimizer._inner.step()
        optimizer._inner.step()
        with refused("Step the LocalSGD"):
            optimizer._inner.step()
        optimizer.flush()
        psvar.shutdown()
        for _ in range(3):
            optimizer._inner.step()

    def test_it_acts_as_the_optimizer_that_it_wraps(self):
        x, optimizer = self.wrapped()
        stepped = []
        optimizer.register_step_post_hook(lambda *_: stepped.append(x.item()))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            saved = copy.deepcopy(optimizer.state_dict())
            assert optimizer.step(lambda: 7) == 7
            schedule.step()
        optimizer.step()
        assert x in optimizer.state
        optimizer.load_state_dict(saved)
        optimizer.step()
        optimizer.zero_grad()
        assert (stepped, x.grad) == ([1, 1.5, 2.5], None)

    def test_a_grad_scaler_unscales_for_a_fused_optimizer(self):
        model = nn.ParameterDict({"x": nn.Parameter(torch.zeros(1))})
        optimizer = LocalSGD(torch.optim.SGD(model.parameters(), 1, fused=True), model, 1)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model["x"].sum()).backward()
        scaler.step(optimizer)
        assert optimizer.shared.variables["x"].pull().tolist() == [-1]

    @pytest.mark.parametrize("clips", [False, True])
    @pytest.mark.parametrize(
        "make",
        [
            lambda parameters: torch.optim.SGD(parameters, 0.1),
            lambda parameters: torch.optim.AdamW(parameters, 0.1, eps=1, fused=True),
            lambda parameters: torch.optim.SparseAdam(parameters, 0.1, eps=1),
        ],
        ids=["plain", "fused", "sparse"],
    )
    def test_steps_that_a_scaler_skips_change_nothing_but_count(self, make, clips):
        is_sparse = isinstance(make([torch.ones(1)]), torch.optim.SparseAdam)
        models = [
            nn.Embedding.from_pretrained(torch.ones(3, 2), False, sparse=is_sparse) for _ in "ab"
        ]
        optimizers = [
            LocalSGD(make(models[0].parameters()), models[0], 2),
            make(models[1].parameters()),
        ]
        scalers = [torch.amp.GradScaler("cpu", growth_interval=2) for _ in models]
        for step in range(9):
            for model, optimizer, scaler in zip(models, optimizers, scalers, strict=True):
                optimizer.zero_grad()
                loss = model(torch.tensor([1, 2, 1])).square().sum()
                scaler.scale(loss * (1e36 if step in (0, 3, 4, 5) else 1)).backward()
                if clips:
                    scaler.unscale_(optimizer)
                    model.weight.grad.mul_(0.5)
                scaler.step(optimizer)
                scaler.update()
            assert psvar.stats()["steps"] == (step + 1) // 2
            assert scalers[0].get_scale() == scalers[1].get_scale()
            assert_close(models[0].weight, models[1].weight)
        assert models[0].weight[1, 0] < 0.96
        optimizers[0].flush()

    def test_a_step_that_is_refused_under_a_scaler_leaves_the_next_one_right(self):
        x, optimizer = self.wrapped(every=1)
        scaler = torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        scaler.scale(x.sum()).backward()
        with refused("weight=-1 is not valid"):
            scaler.step(optimizer, weight=-1)
        scaler.step(optimizer)
        assert x.item() == -1

    def test_float16_gradients_are_not_unscaled(self):
        model, scaler = nn.Linear(1, 1).half(), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer = LocalSGD(torch.optim.SGD(model.parameters()), model, 1)
        scaler.scale(model.bias.sum()).backward()
        with refused("float16 gradients would underflow"):
            scaler.step(optimizer)

    def test_a_scaled_loop_resumes_within_a_round(self, tmp_path):
        def train(last):
            with psvar.init():
                x, optimizer = self.wrapped(every=3, outer=psvar.optim.SGD(2))
                scaler = torch.amp.GradScaler("cpu")
                local = {"optimizer": optimizer, "scaler": scaler}
                for step in psvar.resumable(range(12), tmp_path, every=1, local=local):
                    if step == last:
                        return None
                    optimizer.zero_grad()
                    scaler.scale(x.sum() * (torch.inf if step in (0, 1) else -step)).backward()
                    scaler.step(optimizer)
                    scaler.update()
                assert psvar.stats()["steps"] == 2
                return x.item()

        train(8)
        assert train(None) == 2 * sum(range(2, 12))

    def test_bad_input_is_refused(self):
        model = network()
        inner = torch.optim.SGD(model.parameters())
        with refused("not a Sequential and a SGD"):
            LocalSGD(model, inner, 2)
        with refused("a parameter that is not in the model"):
            LocalSGD(inner, model[0], 2)
        for every in (0, 2.5, True):
            with refused(f"every={every} is not valid"):
                LocalSGD(inner, model, every)
        x, optimizer = self.wrapped()
        with refused("weight=-1 is not valid"):
            optimizer.step(weight=-1)
        assert x.item() == 0
        with refused("Save its state_dict()"):
            copy.deepcopy(optimizer)


def embedding(rows=10, **options):
    defaults = {"optimizer": psvar.optim.SGD(1), "update": "backward"}
    return psvar.torch.Embedding(rows, 2, "E", **defaults | options)


class TestEmbedding:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_backward_pushes_the_gradient_of_each_use(self, dtype):
        rows = embedding(None, init=1, dtype=dtype)
        ids = torch.tensor([[2**40, -3], [2**40, 7]])
        first, second = rows(ids), rows(torch.tensor(7, dtype=torch.int32))
        assert (first.shape, first.dtype, second.shape) == ((2, 2, 2), dtype, (2,))
        ids.zero_()
        first *= 2
        (first.sum() + second.sum()).backward()
        assert rows.table.pull([-3, 7, 2**40, 0])[:, 0].tolist() == [-1, -2, -3, 1]

    def test_padding_gives_zeros_and_gets_no_gradient(self):
        rows = embedding(init=1, padding_idx=-1)
        output = rows(torch.tensor([9, 0]))
        output.sum().backward()
        assert output.tolist() == [[0, 0], [1, 1]]
        assert rows.table.pull([9, 0]).tolist() == [[1, 1], [0, 0]]

    def test_it_follows_its_model(self):
        model = nn.Sequential(embedding(init=1)).double()
        model(torch.tensor([0])).sum().backward()
        output = model.requires_grad_(False)(torch.tensor([0, 1]))
        assert_close(output, torch.tensor([[0, 0], [1, 1]], dtype=torch.float64))
        assert not output.requires_grad

    @pytest.mark.filterwarnings("ignore:The .grad attribute")
    def test_it_works_in_a_compiled_model(self):
        model = nn.Sequential(embedding(init=1), nn.ReLU())
        torch.compile(model, backend="eager")(torch.tensor([1, 1])).sum().backward()
        assert model[0].table.pull([0, 1]).tolist() == [[1, 1], [-1, -1]]

    def test_without_an_optimizer_it_is_frozen(self):
        pretrained = torch.randn(10, 2)
        output = embedding(optimizer=None, init=pretrained)(torch.arange(10))
        assert_close(output, pretrained)
        assert not output.requires_grad

    def test_a_gradient_with_respect_to_its_output_is_not_pushed(self):
        output = embedding()(torch.tensor([1]))
        torch.autograd.grad(output.sum(), output)
        assert psvar.stats()["bytes_sent"] == 0

    @pytest.mark.parametrize("styles", [(), (False,), (True,)], ids=str)
    def test_only_a_scaled_loss_is_refused(self, styles):
        rows, x = embedding(init=1), torch.ones(2, requires_grad=True)
        loss = checkpointed(lambda x: (rows(torch.tensor(1)) * x).sum(), *styles)
        scaler, plain = torch.amp.GradScaler("cpu"), loss(x)
        scaler.scale(outputs=x.sum()).backward()  # as for another model
        plain.backward()
        scaled = scaler.scale(loss(x))
        rows(torch.tensor(2))
        with refused('update="backward", so its gradient would leave before the GradScaler'):
            scaled.backward()
        torch.amp.GradScaler("cpu", enabled=False).scale(loss(x)).backward()
        assert rows.table.pull(1).tolist() == [-1, -1]

    def test_a_model_of_tables_alone_syncs_no_other_variable(self):
        other = psvar.shared(np.zeros(1), "other")
        other += 1
        share(embedding()).sync()
        assert other.pull() == 0

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: embedding()(torch.tensor([10])), "its rows are 0 to 9"),
            (lambda: embedding()(torch.ones(1)), "int64 or int32, not torch.float32"),
            (lambda: embedding()([1]), "int64 or int32, not list"),
            (lambda: embedding(padding_idx=10), "from -10 to 9"),
            (lambda: embedding(dtype=torch.int64), "dtype=torch.int64 is not valid"),
            (lambda: embedding(optimizer=torch.optim.SGD), "is not a psvar optimizer"),
        ],
    )
    def test_bad_input_is_refused(self, call, message):
        with refused(message):
            call()


def checkpointed(function, *styles):
    """In one checkpoint for each style, the first outermost. True is reentrant."""
    for is_reentrant in reversed(styles):
        function = functools.partial(checkpoint, function, use_reentrant=is_reentrant)
    return function


STYLES = [(False,), (True,), (False, False), (False, True), (True, False), (True, True)]


# The inner checkpoint first runs without gradients.
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
class TestRecomputedEmbedding:
    @pytest.fixture(params=[{}, {"mode": "stale", "staleness": 1}, {"mode": "async"}], ids=str)
    def job(self, request, _no_settings_from_the_shell):
        torch.manual_seed(0)
        with psvar.init(**request.param) as started:
            yield started

    @pytest.fixture
    def pair(self, job, request):
        plain = nn.Embedding(10, 2, padding_idx=3, dtype=torch.float64)
        options = {"dtype": torch.float64, "update": getattr(request, "param", "backward")}
        return embedding(init=plain.weight, padding_idx=3, **options), plain

    @staticmethod
    def block(rows, styles, ids=(1, 3, 1)):
        def inner(x):
            return (rows(torch.tensor(ids)).mul_(0.5) * x).sin()

        def outer(x):
            x = checkpointed(inner, *styles[1:])(x * rows(torch.tensor(2)))
            return (x + rows(torch.tensor(ids))).tanh()

        return checkpointed(outer, *styles[:1])

    @staticmethod
    def ones():
        return torch.ones(3, 2, dtype=torch.float64, requires_grad=True)

    @pytest.mark.parametrize("pair", ["backward", "optimizer"], indirect=True)
    @pytest.mark.parametrize("styles", STYLES, ids=str)
    def test_the_gradients_are_those_of_torch_and_the_step_goes_on(self, pair, styles, caplog):
        (ours, plain), kept = pair, []
        for step in range(2):
            inputs = self.ones(), self.ones()
            for block, x in zip(
                (self.block(ours, styles), self.block(plain, ())), inputs, strict=True
            ):
                kept.append(block(block(x)).sum())  # an older graph has the same ids
                kept[-1].backward(retain_graph=True)
                kept[-1].backward()
            assert psvar.stats()["steps"] == step
            psvar.step()
            plain.weight.detach().sub_(plain.weight.grad)
            plain.zero_grad()
            assert_close(inputs[0].grad, inputs[1].grad)
            assert_close(torch.from_numpy(ours.table.pull()), plain.weight.detach())
        assert not caplog.messages

    @pytest.mark.parametrize("styles", STYLES[:2], ids=str)
    def test_each_pass_is_repeated_with_the_rows_that_it_saw(self, job, styles):
        rows = embedding(init=2)
        square = checkpointed(lambda x: (rows(torch.tensor(0)) * x).square().sum(), *styles)
        inputs = [torch.ones(2, requires_grad=True) for _ in range(2)]
        first = square(inputs[0])
        rows.table.assign([0], [[3, 3]])
        second = square(inputs[1])
        rows.table.assign([0], [[9, 9]])
        first.backward()
        second.backward()
        assert [x.grad.tolist() for x in inputs] == [[8, 8], [18, 18]]

    @pytest.mark.parametrize("styles", STYLES[:2], ids=str)
    def test_rows_are_kept_only_as_long_as_their_graph(self, pair, styles, monkeypatch):
        pulled, (rows, _) = [], pair

        def remember(keys, rows, regions, shipped=psvar.torch._recomputation.remember):
            pulled.append(weakref.ref(rows))
            shipped(keys, rows, regions)

        monkeypatch.setattr(psvar.torch._recomputation, "remember", remember)
        gc.disable()
        try:
            with torch.no_grad():
                self.block(rows, styles)(self.ones())
            self.block(rows, styles)(self.ones()).sum().backward()
            assert pulled
            assert not any(each() is not None for each in pulled)
        finally:
            gc.enable()

    @pytest.mark.filterwarnings("ignore:The .grad attribute")
    @pytest.mark.parametrize("job", [{}], indirect=True)
    def test_a_compiled_model_and_a_selective_checkpoint(self, pair, caplog):
        def gradient(rows):
            def block(x):
                return (rows(torch.tensor([1, 3, 1])) * x).sin()

            def model(x):
                x = checkpoint(block, x, use_reentrant=False)
                return checkpoint(block, x, use_reentrant=False).sum()

            contexts = functools.partial(selective_contexts, [torch.ops.aten.mul.Tensor])
            x = checkpoint(block, start := self.ones(), use_reentrant=False, context_fn=contexts)
            torch.compile(model, backend="eager")(x).backward()
            return start.grad

        assert_close(*map(gradient, pair))
        assert psvar.stats()["steps"] == 0
        assert "psvar:" not in caplog.text

    @pytest.mark.parametrize("job", [{}], indirect=True)
    @pytest.mark.parametrize("styles", STYLES[:2], ids=str)
    def test_other_ids_the_second_time_are_refused(self, pair, styles):
        ids = iter(range(4))
        block = checkpointed(lambda x: pair[0](torch.tensor(next(ids))) * x, *styles)
        with refused("'E' is asked during a backward pass for ids that no checkpointed"):
            block(block(self.ones())).sum().backward()


class TestExport:
    @pytest.fixture
    def command(self, tmp_path, capsys):
        def save_and_run(name, *words):
            psvar.save(tmp_path)
            args = _parser().parse_args([name, *map(str, [tmp_path, *words])])
            assert args.execute(args) == 0
            return capsys.readouterr()

        return save_and_run

    def test_it_says_that_frozen_parameters_are_missing_and_the_rest_loads(self, command, tmp_path):
        model, fresh = network().bfloat16(), network().bfloat16()
        model[0].requires_grad_(False)
        share(model)
        printed = command("export", out := tmp_path / "model.safetensors")
        assert "the frozen parameters of the model are missing" in printed.err
        state = pytest.importorskip("safetensors.torch").load_file(out)
        fresh[0].load_state_dict(model[0].state_dict())
        assert fresh.load_state_dict(state, strict=False) == (["0.weight", "0.bias"], [])
        assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)

    def test_it_names_the_models_that_lack_something(self, command, tmp_path):
        share(network().requires_grad_(False), "teacher.v1")
        share(network(), "student")
        share(embedding(), "tables")  # which has a checksum, of nothing
        [warning] = command("export", tmp_path / "all.npz").err.splitlines()
        assert "of the model 'teacher.v1' are missing" in warning
        assert "of the model 'teacher.v1' are missing" in command("inspect").out
        assert command("export", tmp_path / "one.npz", "student.0.bias").err == ""


class TestExamples:
    @pytest.fixture
    def run_example(self, monkeypatch):
        monkeypatch.setattr(sys, "path", list(sys.path))  # The examples add to it.

        def run_as_script(name, *arguments):
            monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

        return run_as_script

    def test_digits(self, run_example, capsys):
        run_example("digits/torch_digits.py", "--epochs", 4)
        assert float(re.search(r"accuracy ([\d.]+)%", capsys.readouterr().out)[1]) >= 95

    def test_diloco_refuses_a_short_text(self, run_example, tmp_path):
        (tmp_path / "short.txt").write_bytes("Too  few\r\nwo\u0308rds.\n".encode())
        with pytest.raises(SystemExit, match="too short: it gave 14 characters of 130"):
            run_example("diloco/torch_diloco.py", tmp_path / "short.txt")


class TestPublishing:
    def test_a_state_dict_is_read_straight_into_a_model(self):
        def make():
            layers = nn.Conv2d(2, 3, 2, dtype=torch.bfloat16), nn.BatchNorm2d(3)
            return nn.Sequential(*layers).to(memory_format=torch.channels_last)

        learner, actor = make(), make()
        learner[1].num_batches_tracked += 7
        psvar.publish(learner.state_dict())
        assert psvar.latest(out=actor.state_dict())[0] == 1
        assert_close(actor.state_dict(), learner.state_dict(), rtol=0, atol=0)
        arrays = psvar.latest()[1]
        assert list(arrays) == list(learner.state_dict())
        assert arrays["0.weight"].astype("f4").tolist() == learner[0].weight.tolist()
        with refused("Pass its state_dict"):
            psvar.latest(out=actor)
