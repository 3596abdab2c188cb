"""A model's own `torch.autocast` of another type, inside a run."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch.private.compiler import can_trace_autograd


def layer(value):
    made = nn.Linear(1, 1, bias=False)
    nn.init.constant_(made.weight, value)
    return made


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize(("dtype", "level"), [("float16", "O1"), ("float16", "O2"), ("float32", "O1")])
@pytest.mark.parametrize("way", ["eager", "recomputed", pytest.param("compiled", marks=pytest.mark.long)])
def test_a_bfloat16_block_has_bfloat16s_range_and_digits(way, dtype, level, arithmetic, device):
    model = layer(1025)

    def block(x):
        with torch.autocast(device.type, torch.bfloat16):
            return model(x).relu().sum()

    def loss_fn(x):
        before = model(torch.ones(1)).sum().detach()
        inside = checkpoint(block, x, use_reentrant=False) if way == "recomputed" else block(x)
        return inside, (before, model(torch.ones(1)).sum())

    amp = MixedPrecision(model, optim.SGD(), Policy(dtype, level=level, arithmetic=arithmetic, loss_scale=1))
    x = torch.tensor([2.0**17])
    report = (
        amp.compile(loss_fn, backend="eager", fullgraph=can_trace_autograd())(x)
        if way == "compiled"
        else amp.step(loss_fn, x)
    )
    assert (float(report.loss), float(report.grad_norm)) == (2**27, 2**17)
    assert [float(outside) for outside in report.extras] == [1025, 1025]


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_float16_block_rounds_the_master_and_its_results_join_the_others(arithmetic, device):
    model, x = layer(1025), torch.ones(1)
    with MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2", arithmetic=arithmetic)).autocast():
        outside = model(x)
        with torch.autocast(device.type, torch.float16):
            inside = model(x)
        assert torch.cat([outside, inside]).tolist() == [1024, 1025]
        assert torch.stack([inside, inside]).tolist() == [[1025], [1025]]
