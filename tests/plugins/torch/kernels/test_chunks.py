"""On a CPU large tensors are cut into chunks, and small ones joined. That must change no result."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.conformance.harness import assert_same_state
from ampbridge_torch import backend
from ampbridge_torch.kernels.chunks import CHUNK_SIZE


@pytest.mark.parametrize("settings", [{}, {"level": "O2"}, {"level": "O2", "master_weights": False}], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_fused_kernel_on_large_tensors_agrees_with_the_formula(layout, settings):
    model, slope = nn.Conv2d(300, 300, 3).to(memory_format=layout), torch.randint(-9, 9, (300, 300, 3, 3)) / 8
    ends = []
    for arithmetic in ("native", "exact"):
        twin = copy.deepcopy(model)
        amp = MixedPrecision(
            twin,
            optim.AdamW(0.01),
            Policy("float16", loss_scale=8, clip_norm=1, arithmetic=arithmetic, **settings),
        )
        for size in (1, np.inf, -2):
            twin.weight.data[7] = 0.5
            report = amp.step(lambda m=twin, size=size: (m.weight * slope * size).sum())
        assert float(report.grad_norm) == pytest.approx(2 * float(slope.double().norm()), rel=1e-5)
        ends.append(amp.master_weights()["weight"])
    # Without masters, a last-bit difference can tip a rounding: one float16 step of a weight below 1/16.
    np.testing.assert_allclose(*ends, rtol=1e-5, atol=2**-15 if "master_weights" in settings else 1e-7)
    assert abs(ends[0][7] - 0.5).max() < 0.011


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.float32, {"level": "O2"}),
        (torch.bfloat16, {"level": "O2"}),
        (torch.float32, {"level": "O2", "master_weights": False}),
    ],
    ids=["O1", "O2", "separate masters", "no masters"],
)
@pytest.mark.parametrize("optimizer", [optim.AdamW(0.01), optim.SGD(0.1, 0.9)], ids=["AdamW", "SGD"])
def test_exact_in_chunks_gives_the_formulas_own_bits(optimizer, dtype, settings, monkeypatch):
    """Gradients span so many sizes that their squares pass through the subnormals."""
    model, slope = nn.Linear(400, 400, bias=False), torch.randn(400, 400) * 10 ** (-30 * torch.rand(400, 400))
    ends = []
    for on_host in (backend.on_host, lambda device: False):
        monkeypatch.setattr(backend, "on_host", on_host)
        twin = copy.deepcopy(model).to(dtype)
        amp = MixedPrecision(twin, optimizer, Policy("bfloat16", arithmetic="exact", **settings))
        for size in (1, -2, 3):
            amp.step(lambda m=twin, size=size: (m.weight * slope * size).sum())
        ends.append(amp.state_dict())
    assert_same_state(*ends)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("own", [False, True], ids=["neutral", "torch's"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["own master", "separate master"])
def test_masters_of_every_size_follow_plain_adamw_and_the_users_writes(dtype, own, accumulate):
    """Chunks end inside tensors and between them. One is a scalar, one empty and one transposed."""
    shapes = [(3,), (), (2 * CHUNK_SIZE + 7,), (5, 1), (0,), (CHUNK_SIZE - 13,), (11,), (700, 800)]
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    values[-1] = values[-1].T
    model, plain = (nn.ParameterList([v.to(t, copy=True) for v in values]) for t in (dtype, torch.float32))
    reference = torch.optim.AdamW(plain, 0.01, foreach=False)
    optimizer = torch.optim.AdamW(model, 0.01, fused=True) if own else optim.AdamW(0.01)
    amp = MixedPrecision(model, optimizer, Policy("float16", level="O2", loss_scale=8, accumulate=accumulate))
    for written in (None, 2, 6, None):
        if written is not None:
            model[written].data[-1] = plain[written].data[-1] = 9
        slopes = [torch.randint(1, 9, value.shape) / 8 for value in values]
        for _ in range(accumulate):
            amp.step(lambda slopes=slopes: sum((w * s).sum() for w, s in zip(model, slopes, strict=True)))
        for weight, slope in zip(plain, slopes, strict=True):
            weight.grad = slope
        reference.step()
    for master, stored, weight in zip(amp.master_weights().values(), model, plain, strict=True):
        np.testing.assert_allclose(master, weight.detach().cpu(), rtol=1e-6, atol=1e-6)
        assert torch.equal(stored.cpu(), torch.from_numpy(master).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["own master", "separate master"])
def test_a_master_keeps_its_digits_when_the_layout_changes_after_set_up(dtype):
    model = nn.Conv2d(128, 128, 3, bias=False).to(dtype)
    start, slope = model.weight.detach().float().clone(), torch.randint(1, 9, model.weight.shape).float()
    amp = MixedPrecision(model, optim.SGD(2**-20), Policy("bfloat16", level="O2"))
    model.to(memory_format=torch.channels_last)
    amp.step(lambda: (model.weight * slope).sum())
    np.testing.assert_array_equal(amp.master_weights()["weight"], (start - slope * 2**-20).cpu())


def test_a_subclass_with_its_own_formula_does_not_get_the_fused_kernel():
    class Signed(optim.AdamW):
        def formula(self, f, lr, weight_decay, count):
            return lambda value, gradient, slots: (value - gradient.sign(), slots)

    model = nn.ParameterList([torch.zeros(3), torch.zeros(CHUNK_SIZE)])
    MixedPrecision(model, Signed(), Policy("bfloat16")).step(lambda: model[0].sum() + model[1].sum())
    assert [weight.unique().tolist() for weight in model] == [[-1], [-1]]


@pytest.mark.parametrize("own", [False, True], ids=["neutral", "torch's"])
def test_gradients_that_share_memory_are_unscaled_once(own):
    model = nn.ParameterList([torch.zeros(3, 2), torch.zeros(3, 2)])

    def loss_fn():
        return (torch.ones(1, 2) @ (model[0].t() + model[1].t())).sum()

    loss_fn().backward()
    assert model[0].grad.data_ptr() == model[1].grad.data_ptr()
    optimizer = torch.optim.Adam(model, 1.0, eps=1.0) if own else optim.Adam(1.0, eps=1.0)
    amp = MixedPrecision(model, optimizer, Policy("float32", loss_scale=1024))
    amp.step(loss_fn)
    np.testing.assert_allclose(list(amp.master_weights().values()), -0.5, rtol=1e-5)
