"""Kahan rounding beside optimi, and stochastic rounding beside torchao."""

import pytest
import torch
from torch import nn

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.backend import Arithmetic, stochastic
from ampbridge_torch.kernels.roundings import stochastic_
from ampbridge_torch.ops import TorchOps

optimi = pytest.importorskip("optimi")
quant_utils = pytest.importorskip("torchao.optim.quant_utils")

pytestmark = pytest.mark.cpu


def both(ours, make_theirs, gradient, steps, arithmetic="native"):
    start = torch.randn(1024).bfloat16()
    model, weight = nn.ParameterList([start.float()]), nn.Parameter(start.clone())
    policy = Policy("bfloat16", level="O2", master_weights=False, rounding="kahan", arithmetic=arithmetic)
    amp, theirs = MixedPrecision(model, ours, policy), make_theirs([weight])
    for _ in range(steps):
        weight.grad = gradient().bfloat16()
        amp.step(lambda: (model[0] * weight.grad).sum())
        theirs.step()
    compensation = torch.tensor(amp.state_dict()["compensation/0"]).bfloat16()
    return start, (model[0].detach(), compensation), (weight.detach(), theirs.state[weight]["kahan_comp"])


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_sgd_has_optimis_bits(arithmetic):
    lr = 3 / 2048  # optimi rounds the rate to bfloat16.
    start, ours, theirs = both(
        optim.SGD(lr), lambda p: optimi.SGD(p, lr, foreach=False), lambda: torch.randn(1024), 50, arithmetic
    )
    assert (ours[0] != start).float().mean() > 0.5
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_adamw_moves_as_optimis_does():
    settings = {"betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0}
    start, *ends = both(
        optim.AdamW(1e-4, moments="bfloat16", **settings),
        lambda p: optimi.AdamW(p, 1e-4, foreach=False, **settings),
        lambda: torch.randn(1024) + 1,
        50,
    )
    ours, theirs = (w.float() + c.float() - start for w, c in ends)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_weight_decay_is_compensated_where_optimis_is_lost():
    start, ours, theirs = both(
        optim.AdamW(1e-3, weight_decay=0.5),
        lambda p: optimi.AdamW(p, 1e-3, weight_decay=0.5, foreach=False),
        lambda: torch.zeros(1024),
        50,
    )
    assert torch.equal(theirs[0], start)
    torch.testing.assert_close(ours[0].float() + ours[1], start.float() * 0.9995**50, rtol=1e-3, atol=0)


def test_stochastic_rounding_follows_torchaos_bit_rule():
    x, f = torch.randn(100_000) * 2 ** (10 * torch.randn(100_000)), Arithmetic(TorchOps(torch.device("cpu")))
    torch.manual_seed(1)
    draws = torch.randint(0, 2**16, x.shape, dtype=torch.int32)
    torch.manual_seed(1)
    expected = quant_utils._fp32_to_bf16_sr(x).float()
    assert torch.equal(stochastic(f, x, draws.float(), "bfloat16"), expected)
    assert torch.equal(stochastic_(f, x, 65535 - draws, "bfloat16"), expected)
