"""At O2 the float32 parameter is the master, so whatever reads or writes parameters just works."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch.private.compiler import can_trace_autograd

O2 = Policy("bfloat16", level="O2")
START = 1.001
"""bfloat16 rounds it to 1."""


def layer():
    model = nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, START)
    return model


def total(model):
    """Every weight's gradient is 1."""
    return model(torch.ones(2)).sum()


def weights(model):
    return model.weight.detach().flatten().tolist()


def test_the_state_dict_holds_the_masters_and_a_dropped_run_leaves_them():
    model = layer()
    amp = MixedPrecision(model, optim.SGD(1e-4), O2)
    assert [float(amp.step(total, model).loss) for _ in range(3)] == [2, 2, 2]
    masters = amp.master_weights()["weight"]
    np.testing.assert_array_equal(model.state_dict()["weight"].cpu(), masters, strict=True)
    with amp.autocast():
        np.testing.assert_array_equal(model.state_dict()["weight"].cpu(), masters, strict=True)
    del amp
    gc.collect()
    assert weights(model) == pytest.approx([START - 3e-4] * 2, abs=1e-6)
    assert "forward" not in vars(model)


def test_a_plain_backward_pass_and_optimizer_step_train_the_model():
    model = layer()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    amp = MixedPrecision(model, optimizer, O2)
    total(model).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert weights(model) == pytest.approx([START - 1e-4] * 2, abs=1e-6)
    amp.step(total, model)
    assert weights(model) == pytest.approx([START - 2e-4] * 2, abs=1e-6)


def test_a_small_decay_applied_between_steps_adds_up():
    model = layer()
    amp = MixedPrecision(model, optim.SGD(0), O2)
    for _ in range(20):
        amp.step(total, model)
        with torch.no_grad():
            model.weight.mul_(0.999)
    assert amp.master_weights()["weight"] == pytest.approx(START * 0.999**20)


def test_torchs_averaged_model_made_before_or_after_set_up():
    model = layer()
    averages = [AveragedModel(model)]
    amp = MixedPrecision(model, optim.SGD(1e-4), O2)
    averages.append(AveragedModel(model))
    for _ in range(3):
        amp.step(total, model)
        for average in averages:
            average.update_parameters(model)
    for average in averages:
        assert weights(average.module) == pytest.approx([START - 2e-4] * 2, abs=1e-6)


def test_an_optimizer_that_writes_its_parameters_in_eval():
    class ScheduleFree(torch.optim.SGD):
        def eval(self):
            self.param_groups[0]["params"][0].data.add_(1e-3)

    model = layer()
    optimizer = ScheduleFree(model.parameters(), 1e-4)
    amp = MixedPrecision(model, optimizer, O2)
    amp.step(total, model)
    optimizer.eval()
    seen = weights(model)
    amp.export()
    assert weights(model) == seen == pytest.approx([START + 9e-4] * 2, abs=1e-6)


def test_spectral_norm_runs_outside_autocast():
    model = nn.utils.spectral_norm(layer())
    amp = MixedPrecision(model, optim.SGD(1e-4), O2)
    assert amp.step(total, model).applied
    assert total(model).item() == pytest.approx(2**0.5, rel=1e-4)


READS = {
    "itself": lambda w: w,
    "a view": lambda w: w.T[0],
    "detached": lambda w: w.detach()[0],
    "gathered": lambda w: w[torch.tensor([0])],
}


@pytest.fixture(params=["half kernels", "emulated", "exact"])
def way(request, monkeypatch):
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: request.param != "emulated")
    return request.param


def policy_for(way):
    return Policy("bfloat16", level="O2", arithmetic="exact" if way == "exact" else "native")


@pytest.mark.parametrize("training", [True, False])
def test_every_use_sees_the_weight_rounded_or_with_half_kernels_products_and_embeddings(training, way):
    model = layer()
    amp = MixedPrecision(model, optim.SGD(), policy_for(way))
    with amp.autocast(), torch.set_grad_enabled(training):
        seen = {name: (read(model.weight) * torch.ones(1)).max().item() for name, read in READS.items()}
        products = {
            name: (read(model.weight)[..., None] @ torch.ones(1)).max().item() for name, read in READS.items()
        }
        rows = torch.nn.functional.embedding(torch.tensor([0]), model.weight)
    assert seen == dict.fromkeys(READS, 1 if way != "half kernels" else model.weight.max().item())
    assert (products, rows.max().item()) == (dict.fromkeys(READS, 1), 1)


def test_evaluation_and_training_agree_on_arithmetic_among_weights(way):
    model, seen = layer(), []
    with MixedPrecision(model, optim.SGD(), policy_for(way)).autocast():
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode():
                seen.append((model.weight - 1).mul_(1000).max().item())
    assert seen == [0 if way != "half kernels" else (model.weight - 1).mul_(1000).max().item()] * 3


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_float32_island_sees_the_master(arithmetic, device):
    model = layer()
    with MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2", arithmetic=arithmetic)).autocast():
        assert total(model).item() == 2
        with torch.autocast(device.type, enabled=False):
            assert total(model).item() == pytest.approx(2 * START)
            assert [read(model.weight).max().item() for read in READS.values()] == pytest.approx([START] * 4)
        assert total(model).item() == 2


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_denied_layer_sees_a_weight_that_it_shares_rounded(arithmetic):
    model = nn.ModuleList([layer(), layer()])
    model[1].weight = model[0].weight
    policy = Policy("bfloat16", level="O2", arithmetic=arithmetic, deny_layers="1")
    with MixedPrecision(model, optim.SGD(), policy).autocast():
        assert total(model[1]).item() == 2


AVERAGES = {
    "copy_": lambda k, q: k.copy_(0.999 * k + 0.001 * q),
    "in place": lambda k, q: k.mul_(0.999).add_(q, alpha=0.001),
    "a temporary": lambda k, q: k.copy_(k.mul(0.999).add_(q, alpha=0.001)),
    "detached": torch.enable_grad()(lambda k, q: k[:].copy_(0.999 * k + 0.001 * q.detach())),
    "lists": lambda k, q: torch._foreach_lerp_([k], [q], 0.001),
    "out": lambda k, q: torch.lerp(k, q, 0.001, out=k),
    "data": lambda k, q: setattr(k, "data", 0.999 * k.data + 0.001 * q.data),
}


@pytest.mark.parametrize(
    ("average", "arithmetic", "compiled"),
    [(name, arithmetic, False) for name in AVERAGES for arithmetic in ("native", "exact")]
    + [("copy_", "native", True)],
)
def test_a_teachers_average_inside_the_loss_is_as_in_float32(average, arithmetic, compiled):
    student, teacher = layer(), layer().requires_grad_(False)
    nn.init.constant_(teacher.weight, 0.3)
    amp = MixedPrecision([student, teacher], optim.SGD(0), Policy("bf16", level="O2", arithmetic=arithmetic))

    def loss_fn():
        with torch.no_grad():
            AVERAGES[average](teacher.weight, student.weight)
        return total(student) - total(teacher)

    step = amp.compile(
        loss_fn,
        **{"backend": "aot_eager", "fullgraph": can_trace_autograd()} if compiled else {"mode": "eager"},
    )
    for _ in range(10):
        step()
    assert weights(teacher) == pytest.approx([START + (0.3 - START) * 0.999**10] * 2, abs=1e-6)


def test_a_new_value_that_was_edited_through_a_view_is_written_as_edited():
    model = layer()
    with MixedPrecision(model, optim.SGD(), O2).autocast(), torch.no_grad():
        new = model.weight * 2
        new[0, 1].zero_()
        model.weight.copy_(new)
    assert weights(model) == pytest.approx([2 * START, 0], abs=1e-6)


WRITES = {
    "in place": lambda w: w.clamp_(max=2),
    "through a view": lambda w: w[0].clamp_(max=2),
    "through detach": torch.enable_grad()(lambda w: w.detach()[0].clamp_(max=2)),
    "through data": lambda w: w.data.clamp_(max=2),
    "copy_": lambda w: w.copy_(w.clamp(max=2)),
    "another function": lambda w: w.copy_(w.clamp_max(2)),
    "out": lambda w: torch.clamp(w, max=2, out=w),
    "assigning data": lambda w: setattr(w, "data", w.clamp(max=2)),
    "nn.init": lambda w: nn.init.constant_(w[0, 1:], 2),
}


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_inside_autocast_reaches_the_master_and_keeps_its_other_digits(write, arithmetic):
    model = layer()
    model.weight.data[0, 1] = 5
    with MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2", arithmetic=arithmetic)).autocast():
        assert total(model).item() == 6
        with torch.no_grad():
            WRITES[write](model.weight)
        assert total(model).item() == 3
    assert model.weight.dtype == torch.float32
    assert weights(model) == pytest.approx([START, 2], abs=1e-6)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embeddings_max_norm_reaches_the_master(kind):
    model = kind.from_pretrained(torch.tensor([[3.0, 4.0], [6.0, 8.0]]), freeze=False, max_norm=1)
    MixedPrecision(model, optim.SGD(0), O2).step(lambda: model(torch.tensor([[0]])).sum())
    assert weights(model) == pytest.approx([0.6, 0.8, 6, 8])


def test_a_custom_function_multiplies_its_half_gradient_by_the_weight():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight, gradient.T @ x

    model, x = layer(), torch.tensor([[3.0, 4.0]], dtype=torch.bfloat16, requires_grad=True)
    report = MixedPrecision(model, optim.SGD(), O2).step(lambda: Product.apply(x, model.weight).sum())
    assert (float(report.grad_norm), x.grad.tolist()) == (5, [[1, 1]])


class WorkingCopies(TorchDispatchMode):
    """Counts the casts of these parameters that are alive at once."""

    def __init__(self, parameters):
        super().__init__()
        self.parameters, self.alive, self.counts = set(parameters), [], []

    def count(self):
        return sum(reference() is not None for reference in self.alive)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and args[0] in self.parameters:
            self.alive.append(weakref.ref(result.untyped_storage()))
            self.counts.append(self.count())
        return result


@pytest.mark.parametrize("reentrant", [False, True])
def test_working_copies_do_not_pile_up_in_a_recomputed_pass_or_outlive_the_step(reentrant):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(8)))
    amp, x = MixedPrecision(model, optim.SGD(), O2), torch.ones(1, 2, requires_grad=True)
    with WorkingCopies(model.parameters()) as copies:
        with amp.autocast():
            for block in model:
                x = checkpoint(block, x, use_reentrant=reentrant)
        assert copies.count() == 0
        amp.backward(x.sum())
        amp.update()
    assert len(copies.counts) == 16
    assert max(copies.counts[8:]) <= 2
    assert copies.count() == 0


def test_a_model_that_a_run_without_masters_halved_trains_with_float32_masters():
    """A model that version 0.1.0 pickled at O2 is in the same state."""
    model = layer()
    first = MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2", master_weights=False))
    twin = copy.deepcopy(model)
    first.export()
    assert (twin.weight.dtype, total(twin).item()) == (torch.bfloat16, 2)
    MixedPrecision(twin, optim.SGD(1e-4), O2).step(total, twin)
    assert weights(twin) == pytest.approx([1 - 1e-4] * 2, abs=1e-6)
