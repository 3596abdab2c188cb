"""At O2, code that looks at a float32 parameter must find what it would find in a model stored in half."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import torch as safetensors
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampbridge import MixedPrecision, Policy, optim


def run(model, **settings):
    return MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16", level="O2", **settings))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, forward, backward):
        ctx.save_for_backward(weight)
        ctx.rule = backward
        return forward(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.rule(gradient, *ctx.saved_tensors), None, None, None


USES = {
    "its bits": lambda x, w: x.float() * w.view(w.dtype)[0, 0],
    "an operation that wants one type": lambda x, w: (
        x * torch.heaviside(x.detach().to(w.dtype), w[0].detach()).float()
    ),
    "a function that multiplies": lambda x, w: Product.apply(x, w, *[lambda a, w: a * w[0, 0]] * 2),
    "a function that convolves": lambda x, w: Product.apply(
        x, w, F.conv1d, lambda g, w: nn.grad.conv1d_input(g.shape, w, g)
    ),
    "a function that transposes": lambda x, w: Product.apply(x, w, F.conv1d, F.conv_transpose1d),
    "a function that accumulates": lambda x, w: Product.apply(
        x[0], w, lambda a, w: w[..., 0] @ a, lambda g, w: torch.zeros_like(g).addmm_(w[..., 0].T, g)
    ),
    "a re-entrant checkpoint": lambda x, w: checkpoint(
        lambda a, w: (a * w[0, 0]).tanh(), x, w, use_reentrant=True
    ),
}
NO_PRODUCTS = ("its bits", "a function that multiplies", "a re-entrant checkpoint")
"""With half kernels these see the master."""
CASES = [(name, False) for name in USES] + [(name, True) for name in USES if name not in NO_PRODUCTS]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("name", "half_kernels"), CASES)
def test_a_weight_acts_as_that_of_a_half_model(name, half_kernels, monkeypatch):
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: half_kernels)
    use = USES[name]
    single = nn.Conv1d(4, 4, 1)
    x, found = torch.randn(2, 4, 8), []
    for model in (copy.deepcopy(single).bfloat16(), single):
        amp = run(model)
        with torch.no_grad(), amp.autocast():
            evaluated = use(model(x), model.weight)
        with amp.autocast():
            loss = use(model(x), model.weight).float().square().sum()
        amp.backward(loss)
        found.append([evaluated, loss, amp.gradients()["bias"]])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_parameters_saved_under_autocast_are_the_masters():
    model = nn.Linear(4, 4)
    with run(model).autocast():
        files = [safetensors.save(model.state_dict()), safetensors.save(dict(model.named_parameters()))]
    for file in files:
        torch.testing.assert_close(
            safetensors.load(file), dict(model.state_dict()), rtol=0, atol=0, check_device=False
        )


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_model_that_casts_to_its_weights_type_computes_alike_when_compiled(arithmetic):
    single, x, losses = nn.Linear(4, 4), torch.randn(8, 4), []
    for compiles in (False, True):
        model = copy.deepcopy(single)
        amp = run(model, arithmetic=arithmetic)

        def loss_fn(x, model=model):
            return (model(x).float() * 1.01).to(model.weight.dtype).float().square().sum()

        report = amp.compile(loss_fn, backend="eager")(x) if compiles else amp.step(loss_fn, x)
        losses.append(float(report.loss))
    assert losses[0] == losses[1]


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_calls_that_act_on_the_parameter_itself_reach_the_master(arithmetic):
    model = nn.Linear(4, 4)
    amp = run(model, arithmetic=arithmetic)
    expected = np.maximum(amp.master_weights()["weight"], 0)
    with amp.autocast():
        model.weight.register_post_accumulate_grad_hook(lambda parameter: None)
        model.float()
        model.to(torch.float32)
        with torch.no_grad():
            F.relu(model.weight, inplace=True)
    np.testing.assert_array_equal(model.weight.detach().cpu(), expected, strict=True)


def test_evaluation_may_reshape_a_result_in_place_and_its_activations_carry_nothing():
    model = nn.Linear(4, 3)
    with torch.no_grad(), run(model).autocast():
        torch.testing.assert_close((model.weight * 2).t_() * 0.5, model.weight.T * 1, rtol=0, atol=0)
        assert vars(model(torch.ones(1, 4)) + model.bias) == {}
