"""The real scaled product and the half kernels, beside the float32 emulation. A CPU is told that it has them."""

import sys
from unittest import mock

import pytest
import torch
from torch import nn

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch import devices
from ampbridge_torch.private import scaled_mm


@pytest.fixture
def real(device, monkeypatch):
    """The calls of the scaled product."""
    if device.type == "cpu" or "simulated_cuda" in sys.modules:
        monkeypatch.setattr(devices, "has_fp8_units", lambda device: True)
    home = torch.empty(0).device
    if not devices.has_fp8_kernels(home, "rowwise", torch.bfloat16) and (
        device.type != "cpu" or torch.__version__ < "2.13"
    ):
        pytest.skip("this device or release has no FP8 product with a scale for each row")
    assert devices.has_fp8_kernels(home, "tensorwise", torch.bfloat16)
    monkeypatch.setattr(scaled_mm, "linear", mock.Mock(wraps=scaled_mm.linear))
    return scaled_mm.linear


def passes(recipe, rows=32, arithmetic="native", spoil=None):
    torch.manual_seed(0)
    layer, slope = nn.Linear(64, 48), torch.randn(rows, 48) * 4 ** torch.randn(rows, 1)
    x = (torch.randn(rows, 64) * 4 ** torch.randn(rows, 1)).requires_grad_()
    if spoil is not None:
        slope[3, 5] = spoil
    amp = MixedPrecision(layer, optim.SGD(), Policy("bfloat16", fp8=recipe, arithmetic=arithmetic))
    with amp.autocast():
        y = layer(x)
    return [t.float() for t in (y, *torch.autograd.grad(y, [x, layer.weight], slope.to(y.dtype)))]


def emulated(*settings):
    with (
        mock.patch.object(devices, "has_fp8_units", return_value=False),
        mock.patch.object(devices, "has_half_kernels", return_value=False),
    ):
        return passes(*settings)


def assert_emulates(found, *settings):
    """They may differ by two roundings to bfloat16, which is far less than FP8 changes."""
    for ours, theirs, plain in zip(found, emulated(*settings), emulated(None, *settings[1:]), strict=True):
        assert (ours - theirs).norm() < 2**-8 * theirs.norm() < (ours - plain).norm() / 3


@pytest.mark.parametrize(
    ("recipe", "rows", "calls"), [("tensorwise", 32, 3), ("rowwise", 32, 3), ("rowwise", 7, 2), ("mx", 32, 0)]
)
def test_the_real_product_serves_what_it_can_and_agrees(real, recipe, rows, calls):
    found = passes(recipe, rows)
    assert real.call_count == calls
    for call in real.call_args_list:  # CUDA's kernel refuses any other layout.
        assert all(tensor.is_contiguous() for tensor in call.args[:4])
    assert_emulates(found, recipe, rows)


def test_exact_never_calls_it(real):
    passes("tensorwise", arithmetic="exact")
    assert not real.called


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_it_hides_no_overflow(real, recipe, value):
    assert [bool(t.isfinite().all()) for t in passes(recipe, spoil=value)] == [True, False, False]
    assert real.call_count == 3


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mx"])
def test_the_emulation_on_half_kernels_agrees(recipe, monkeypatch):
    monkeypatch.setattr(devices, "cpu_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(devices, "has_fp8_units", lambda device: False)
    assert_emulates(passes(recipe), recipe)
