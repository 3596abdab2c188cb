"""The three recipes beside torchao's."""

import copy

import pytest
import torch
from torch import nn

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch import devices
from ampbridge_torch.fp8.quantizing import quantizer_on

float8, scaling = map(pytest.importorskip, ("torchao.float8", "torchao.float8.float8_utils"))
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def float32_products(monkeypatch):
    """Then both sides add in the same order, and so have the same bits."""
    monkeypatch.setattr(devices, "cpu_capabilities", dict)


def spread(*shape):
    return (torch.randn(shape) * 4 ** torch.randn(shape[0], 1) * 4 ** torch.randn(shape[1])).bfloat16()


def ours(recipe, x, w, slope):
    layer, x = nn.Linear(*w.t().shape, bias=False), x.clone().requires_grad_()
    layer.weight.data.copy_(w)
    amp = MixedPrecision(layer, optim.SGD(), Policy("bfloat16", fp8=recipe))
    with amp.autocast():
        y = layer(x)
    of_x, of_w = torch.autograd.grad(y, [x, layer.weight], slope)
    return y, of_x, of_w.bfloat16()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_current_scaling_has_torchaos_bits(recipe):
    x, w, slope = spread(32, 64), spread(48, 64), spread(32, 48)
    config = copy.copy(float8.Float8LinearConfig.from_recipe_name(recipe))
    object.__setattr__(config, "emulate", True)
    model = float8.convert_to_float8_training(
        nn.Sequential(nn.Linear(64, 48, False).bfloat16()), config=config
    )
    model[0].weight.data.copy_(w)
    y = model(given := x.clone().requires_grad_())
    expected = y, *torch.autograd.grad(y, [given, model[0].weight], slope)
    torch.testing.assert_close(ours(recipe, x, w, slope), expected, rtol=0, atol=0)


def test_mx_has_torchaos_bits():
    def quantized(matrix):
        scales, codes = mx.to_mx(matrix.contiguous(), torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)
        return codes.float() * scales.float().repeat_interleave(32, 1)

    x, w, slope = spread(32, 64), spread(96, 64), spread(32, 96)
    pairs = (x, w), (slope, w.t()), (slope.t(), x.t())
    expected = [(quantized(a).double() @ quantized(b).double().t()).float().bfloat16() for a, b in pairs]
    torch.testing.assert_close(list(ours("mx", x, w, slope)), expected, rtol=0, atol=0)


def test_a_scale_just_below_a_power_of_two_goes_down_where_torchaos_goes_up():
    x = torch.nextafter(torch.tensor([[448 / 1024]]), torch.tensor(1.0))
    by_rows = {"scaling_granularity": scaling.ScalingGranularity.AXISWISE, "axiswise_dim": 1}
    assert scaling.tensor_to_scale(x, torch.float8_e4m3fn, round_scales_to_power_of_2=True, **by_rows) == 1024
    assert quantizer_on(x.device, "rowwise").scales(x, 1) == 512
