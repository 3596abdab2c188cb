"""The grouped product of a mixture of experts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch.private.compiler import can_trace_autograd

pytestmark = pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this release has no grouped product")

ENDS = [3, 3, 8]


def offsets():
    return torch.tensor(ENDS, dtype=torch.int32)


def by_hand(x, weights):
    return torch.cat([x[:3] @ weights[0], x[3:] @ weights[2]])


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize(
    ("dtype", "level", "trains"),
    [("float16", "O1", True), ("bfloat16", "O2", True), ("bfloat16", "O2", False)],
)
@pytest.mark.parametrize("width", [16, 12, 5], ids=["aligned", "aligned in float32 only", "odd"])
@pytest.mark.parametrize("half_kernels", [False, True])
def test_experts_take_half_operands(half_kernels, width, dtype, level, trains, arithmetic, monkeypatch):
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: half_kernels)
    half, model = getattr(torch, dtype), nn.ParameterList([torch.randn(3, width, width), torch.ones(1)])
    model[0].requires_grad_(trains)
    x, cotangent = torch.randn(8, width, requires_grad=True), torch.randn(8, width).to(half).float()
    amp = MixedPrecision(model, optim.SGD(), Policy(dtype, level=level, arithmetic=arithmetic, loss_scale=1))
    with amp.autocast():
        found = F.grouped_mm(x.to(model[0].dtype), model[0].mT, offs=offsets())
        loss = (found * cotangent).sum() * model[1]
    amp.backward(loss)
    rounded = [tensor.detach().to(half).double().requires_grad_() for tensor in (x, model[0])]
    expected = by_hand(rounded[0], rounded[1].mT)
    expected.backward(cotangent.double())
    close = {"rtol": torch.finfo(half).eps, "atol": 1e-5}
    assert torch.equal(found, found.to(half).to(found.dtype))
    torch.testing.assert_close(found.double(), expected, **close)
    torch.testing.assert_close(x.grad.double(), rounded[0].grad, **close)
    if trains:
        torch.testing.assert_close(amp.gradients()["0"].double(), rounded[1].grad, **close)


@pytest.mark.parametrize(
    ("left", "right"),
    [((8, 4), (3, 4, 4)), ((3, 4, 4), (4, 8)), ((4, 8), (8, 4)), ((3, 4, 4), (3, 4, 4))],
    ids=str,
)
def test_every_layout_gives_what_the_float32_kernel_gives(left, right):
    a, b = torch.randn(left), torch.randn(right)
    ends = None if a.ndim == b.ndim == 3 else torch.tensor([4, 4, 8], dtype=torch.int32)
    with MixedPrecision(nn.Linear(1, 1), optim.SGD(), Policy("float32", arithmetic="exact")).autocast():
        found = torch._grouped_mm(a, b, ends)
    torch.testing.assert_close(found, torch._grouped_mm(a, b, ends).double(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_compiled_step_gives_the_eager_one(arithmetic):
    """Dynamo shows a mode the operators of `torch.ops`, but not `F.grouped_mm`."""
    weights, x, found = torch.randn(3, 8, 8), torch.randn(8, 8), []
    for compiles in (False, True):
        model = nn.ParameterList([weights.clone()])
        amp = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16", level="O2", arithmetic=arithmetic))

        def loss_fn(x, ends, model=model):
            return torch.ops.aten._grouped_mm(x, model[0], offs=ends).square().mean()

        step = amp.compile(loss_fn, backend="eager", fullgraph=can_trace_autograd()) if compiles else None
        step(x, offsets()) if compiles else amp.step(loss_fn, x, offsets())
        found.append(model[0].detach())
    torch.testing.assert_close(*found, rtol=0, atol=1e-3)
    assert (found[0] - weights).abs().max() > 0.01
