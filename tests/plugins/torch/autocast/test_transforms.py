"""Derivatives that do not come from a plain backward pass: `torch.func`, forward mode and custom functions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

from ampbridge import MixedPrecision, Policy, optim

POLICIES = [
    Policy("float16", level=level, arithmetic=arithmetic, loss_scale=16)
    for level in ("O1", "O2")
    for arithmetic in ("native", "exact")
]


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def per_sample(model, x):
    def loss(weights, row):
        return func.functional_call(model, weights, (row,)).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)["0.weight"]


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, rule):
        ctx.save_for_backward(x, weight)
        ctx.rule = rule
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return ctx.rule(gradient, weight), gradient.T @ x, None


def with_rule(rule):
    return lambda model, x: Linear.apply(Linear.apply(x, model[0].weight, rule).tanh(), model[2].weight, rule)


USES = {
    "jvp": lambda model, x: func.jvp(model, (x,), (torch.ones_like(x),))[1],
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "vjp": lambda model, x: func.vjp(model, x)[1](torch.ones_like(x))[0],
    "vmap": lambda model, x: func.vmap(model)(x),
    "vmap of jacrev": lambda model, x: func.vmap(func.jacrev(model))(x),
    "hessian": lambda model, x: func.hessian(lambda row: model(row).sum())(x[0]),
    "per-sample gradients": per_sample,
    "forward mode": dual,
    "a vectorized jacobian": lambda model, x: torch.autograd.functional.jacobian(
        model, x, True, vectorize=True
    ),
    "a function that multiplies": with_rule(torch.matmul),
    "a function that transposes": with_rule(lambda g, w: F.linear(g, w.t())),
    "a function with einsum": with_rule(lambda g, w: torch.einsum("bo,oi->bi", g, w)),
}


@pytest.mark.parametrize("policy", POLICIES, ids=lambda p: f"{p.level}-{p.arithmetic}")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_values_and_their_gradients_are_near_float32s(use, policy):
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(3, 4)
    model = copy.deepcopy(plain)
    expected = use(plain, x)
    (expected.square().sum() + plain(x).mean()).backward()
    amp = MixedPrecision(model, optim.SGD(), policy)
    with amp.autocast():
        found = use(model, x)
        loss = found.square().sum() + model(x).mean()
    amp.backward(loss)
    gradients = amp.gradients()
    for ours, theirs in [(found, expected), *[(gradients[k], p.grad) for k, p in plain.named_parameters()]]:
        assert (ours - theirs).norm() < 4 * torch.finfo(torch.float16).eps * theirs.norm()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_under_exact_a_custom_backward_reads_the_weight_that_its_forward_read(level):
    model, x = nn.ParameterList([torch.tensor([[1025.0]])]), torch.ones(1, 1, requires_grad=True)
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", level=level, arithmetic="exact"))
    assert float(amp.step(lambda: Linear.apply(x, model[0], torch.mm).sum()).loss) == x.grad.item() == 1024
