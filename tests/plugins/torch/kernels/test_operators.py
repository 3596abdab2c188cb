"""The fused kernels inside a compiled step."""

import copy
import dataclasses
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch.private.compiler import can_trace_autograd

POLICY = Policy("float32", loss_scale=8, clip_norm=1, accumulate=2, ema_decay=0.5)


class Awkward(nn.Module):
    """Two weights share a gradient, one's is a broadcast, and one each is transposed, gapped, empty and unused."""

    def __init__(self):
        super().__init__()
        values = [torch.randn(3, 2), torch.randn(3, 2), torch.randn(4), torch.randn(2, 3).t()]
        self.weights = nn.ParameterList([*values, torch.randn(6)[::2], torch.randn(0), torch.randn(2)])

    def forward(self, x):
        a, b, broadcast, turned, gapped, empty, _ = self.weights
        hidden = x @ (a.t() + b.t()) * gapped
        return (hidden @ turned).tanh().sum() + broadcast.sum() + empty.sum()


@pytest.mark.parametrize(
    "backend",
    ["aot_eager", pytest.param("inductor", marks=[pytest.mark.long, pytest.mark.not_simulated("inductor")])],
)
@pytest.mark.parametrize(
    "optimizer",
    [optim.AdamW(0.01), pytest.param(optim.SGD(0.1), marks=pytest.mark.long)],
    ids=["AdamW", "SGD"],
)
def test_a_compiled_update_ends_where_the_formula_does(optimizer, backend):
    model, data, ends = Awkward(), torch.randn(6, 5, 2), []
    data[2] = torch.inf
    for arithmetic in ("native", "exact"):
        twin = Awkward()
        twin.load_state_dict(copy.deepcopy(model.state_dict()))
        amp = MixedPrecision(twin, optimizer, dataclasses.replace(POLICY, arithmetic=arithmetic))
        options = {"backend": backend, "fullgraph": can_trace_autograd()}
        step = amp.compile(twin, **options) if arithmetic == "native" else amp.compile(twin, "eager")
        assert [bool(step(x).skipped) for x in data] == [False] * 3 + [True] + [False] * 2
        ends.append(amp.state_dict())
    for key in ends[1].keys() - {"header"}:
        np.testing.assert_allclose(ends[0][key], ends[1][key], rtol=1e-4, atol=1e-6, err_msg=key)


@pytest.mark.long
@pytest.mark.not_simulated("inductor")
def test_inductor_updates_the_weights_in_place_and_copies_no_gradient():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    amp = MixedPrecision(model, optim.AdamW(), Policy("bfloat16", clip_norm=1))
    step = amp.compile(lambda x: model(x).float().square().mean(), fullgraph=can_trace_autograd())
    code = "".join(run_and_get_code(step, x)[1])
    calls = re.findall(r"ampbridge\.(global_norm|fused_adam)\.default\(\[(.*?)\], (?:\[(.*?)\])?", code)
    if not can_trace_autograd():  # The update is eager there.
        assert calls == []
        return
    (_, measured, _), (_, weights, gradients) = calls[-2:]
    assert re.fullmatch(r"arg\w+, arg\w+", weights)
    assert gradients == measured
