"""The emulation's roundings, beside ml_dtypes, NumPy and the core's own rule."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ampbridge.backend import Arithmetic, HostOps, Quantizer
from ampbridge_torch.fp8.quantizing import Operand, TorchFp8Ops, quantizer_on


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, np.float32(np.inf))])


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_every_code_and_tie_is_rounded_as_by_ml_dtypes(name):
    fp8 = getattr(ml_dtypes, name)
    codes = np.arange(128, dtype=np.uint8).view(fp8).astype(np.float32)
    codes = codes[np.isfinite(codes)]
    sizes = with_neighbours(np.concatenate([codes, (codes[1:] + codes[:-1]) / 2]))
    values = np.concatenate([sizes, -sizes])
    ours = TorchFp8Ops().round_fp8(torch.tensor(values), name).cpu().numpy()
    assert ours.tobytes() == values.astype(fp8).astype(np.float32).tobytes()


def test_the_power_below_is_numpys():
    values = with_neighbours(np.float32(2) ** np.arange(-125, 128, dtype=np.float32))
    expected = np.ldexp(np.float32(0.5), np.frexp(values)[1])
    np.testing.assert_array_equal(TorchFp8Ops().power_below(torch.tensor(values)).cpu().numpy(), expected)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mx"])
@pytest.mark.parametrize("is_gradient", [False, True])
def test_an_operand_has_the_values_of_the_cores_rule(recipe, is_gradient, device):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(40, 70)) * 8 ** rng.normal(size=(40, 1)) * 8 ** rng.normal(size=70)
    plain, extreme = plain.astype(np.float32), plain.astype(np.float32)
    extreme[:3, 3], extreme[5], extreme[6], extreme[7, 7] = (np.inf, -np.inf, np.nan), 0, 1e-37, 3e38
    host, ours = Quantizer(recipe, Arithmetic(HostOps()), HostOps()), quantizer_on(device, recipe)
    for x in (plain, extreme, plain * np.float32(1e-30)):
        with np.errstate(all="ignore"):
            expected = host.emulated(x, 1, is_gradient=is_gradient)
        for tensor in (torch.tensor(x), torch.tensor(x.T.copy()).t()):
            found = Operand(tensor, ours, is_gradient=is_gradient).dequantized(exact=False)
            np.testing.assert_array_equal(found.cpu(), expected)
            np.testing.assert_array_equal(ours.emulated(tensor, 1, is_gradient=is_gradient).cpu(), expected)
