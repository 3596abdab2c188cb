"""`amp.diagnose` on what only torch has."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.conformance.harness import assert_same_state


def overflowing():
    """The layers 2 and 3 have values of 90,000 between them."""
    model = nn.Sequential(nn.Linear(8, 8), *[nn.Linear(8, 8, bias=False) for _ in range(4)], nn.ReLU(True))
    with torch.no_grad():
        for layer, gain in zip(model[1:5], (300, 300, 1 / 300, 1 / 300), strict=True):
            layer.weight.copy_(torch.eye(8) * gain)
    return model


WAYS = {
    "plain": lambda model: model,
    "checkpointed": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "re-entrant": lambda model: lambda x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=True),
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("has_kernels", [False, True], ids=["emulated", "half kernels"])
def test_it_sees_the_layers_however_they_are_run(way, has_kernels, monkeypatch):
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: has_kernels)
    model, x = overflowing(), torch.randn(16, 8)
    amp, forward = (
        MixedPrecision(model, optim.SGD(0), Policy("float16", level="O2", loss_scale=8)),
        way(model),
    )
    found = amp.diagnose(lambda: forward(x).square().mean())
    assert (found.cause, found.layer, found.policy.deny_layers) == ("overflow", "2", ("2", "3"))
    assert not any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in model.modules())


@pytest.mark.parametrize("way", ["half model", "no masters", "frozen half base"])
def test_weights_that_are_stored_in_half_stay_so(way):
    model, x = overflowing(), torch.randn(16, 8)
    if way == "half model":
        model.half()
    if way == "frozen half base":
        model[1:].half().requires_grad_(False)
    policy = Policy("float16", level="O2", loss_scale=8, master_weights=way != "no masters")
    amp = MixedPrecision(model, optim.SGD(0), policy)
    before, types = amp.state_dict(), [p.dtype for p in model.parameters()]
    found = amp.diagnose(lambda: model(x).square().mean())
    assert (found.cause, found.layer, [p.dtype for p in model.parameters()]) == ("overflow", "2", types)
    assert_same_state(amp.state_dict(), before)
    amp.export()
    assert MixedPrecision(model, optim.SGD(0), found.policy).step(lambda: model(x).square().mean()).applied


class Restless(nn.Module):
    """Its forward pass changes all that it can."""

    def __init__(self):
        super().__init__()
        self.table, self.generator = nn.Embedding(4, 8, max_norm=0.5), torch.Generator().manual_seed(0)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("cache", None)

    def forward(self, x):
        self.calls += 1
        self.seen, self.cache = torch.cat([self.seen, x.detach()[0]]), x.detach()
        return (
            self.table(torch.arange(4)).sum(0)
            * x
            * float(torch.rand((), generator=self.generator, device="cpu"))
        )


def test_it_undoes_whatever_the_forward_pass_does():
    model, x, outsider = Restless(), torch.randn(2, 8, requires_grad=True), nn.Parameter(torch.ones(()))
    outsider.grad, before, position = (
        torch.ones(()),
        copy.deepcopy(model.state_dict()),
        model.generator.get_state(),
    )
    amp = MixedPrecision(model, optim.SGD(0), Policy("bfloat16"))
    assert amp.diagnose(lambda: model(x).sum() * outsider).cause is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.calls, model.cache, x.grad, outsider.grad, model.table.weight.grad) == (
        0,
        None,
        None,
        1,
        None,
    )
    assert torch.equal(model.generator.get_state(), position)


def test_a_tied_output_layer_counts_as_a_projection():
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4, bias=False))
    model[1].weight = nn.init.constant_(model[0].weight, 100)
    amp = MixedPrecision(model, optim.SGD(0), Policy("float16", loss_scale=1))
    found = amp.diagnose(lambda: model(torch.arange(4)).mean())
    assert (found.cause, found.layer, found.policy.deny_layers) == ("overflow", "1", ("1",))
    assert "reaches 8e+04" in str(found)


def test_of_several_models_each_layer_has_its_models_number():
    models, x = [nn.Linear(8, 8), overflowing()], torch.randn(16, 8)
    amp = MixedPrecision(models, optim.SGD(0), Policy("float16", loss_scale=8))
    assert amp.diagnose(lambda: models[1](models[0](x)).mean()).policy.deny_layers == ("1.2", "1.3")


def test_a_model_that_is_one_layer_is_cured_by_bfloat16():
    model = nn.Linear(8, 8)
    found = MixedPrecision(model, optim.SGD(0), Policy("float16")).diagnose(
        lambda x: model(x).mean(), torch.full((2, 8), 1e6)
    )
    assert (found.cause, found.layer, found.policy) == ("overflow", "", Policy("bfloat16"))
