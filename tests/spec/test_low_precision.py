"""The rules of `spec/rounding.py` and `spec/fp8.py` against the NumPy reference, and their settings."""

import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest

from ampbridge import Policy, SettingError, load_policy, optim, save_policy
from ampbridge.backend import Arithmetic, ExactArithmetic, HostOps, Quantizer, kahan, stochastic
from ampbridge.equivalence import low_precision
from ampbridge.spec.philox import host_words

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
F, RNG = Arithmetic(HostOps()), np.random.default_rng(0)
HALVES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
NO_MASTERS = {"level": "O2", "master_weights": False}


def patterns(half):
    """Every half value, the float32 numbers beside each, and random bits."""
    every = np.arange(2**16, dtype=np.uint16).view(half).astype(np.float32)
    beside = [np.nextafter(every, np.float32(end)) for end in (-np.inf, np.inf)]
    return np.concatenate([every, *beside, RNG.integers(0, 2**32, 2**17, np.uint32).view(np.float32)])


@pytest.mark.parametrize("dtype", HALVES)
def test_stochastic_rounding_is_the_rule_on_the_bits(dtype):
    x = patterns(HALVES[dtype])
    for draws in (RNG.integers(0, 2**16, x.size), np.zeros(x.size), np.full(x.size, 2**16 - 1)):
        found = stochastic(F, x, draws.astype(np.float32), dtype)
        np.testing.assert_array_equal(found, low_precision.stochastic(x, draws, HALVES[dtype]))
        assert not np.isfinite(found[~np.isfinite(x)]).any()
        if dtype == "bfloat16":  # torchao's rule.
            bits, is_ordinary = x.view(np.uint32), (np.abs(x) > 2.0**-100) & (np.abs(x) < 3e38)
            theirs = (((bits >> 16) + (draws < (bits & 0xFFFF))) << 16).astype(np.uint32).view(np.float32)
            np.testing.assert_array_equal(found[is_ordinary], theirs[is_ordinary])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [1.0001, -0.99999, 3.14159e-3, 1234.567])
def test_the_mean_over_all_draws_is_the_value(dtype, value):
    x, draws = np.full(2**16, value, np.float32), np.arange(2**16, dtype=np.float32)
    assert stochastic(F, x, draws, dtype).mean(dtype=np.float64) == float(x[0])


def test_the_references_philox_is_the_cores():
    np.testing.assert_array_equal(
        low_precision.words((9,), 2**40 + 7, 3, 2**32 - 5), host_words(9, 2**40 + 7, 2**31, 3, 2**32 - 5)
    )


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mx"])
@pytest.mark.parametrize("arithmetic", [Arithmetic, ExactArithmetic])
def test_each_recipe_is_the_reference(recipe, arithmetic):
    x = (RNG.normal(size=(70, 45)) * 2.0 ** RNG.integers(-45, 30, (70, 1))).astype(np.float32)
    x[0], x[1, :3], x[2], x[3] = 0, [448 * 2**-10, 0, 0], 448, np.nextafter(np.float32(448), np.float32(500))
    quantizer = Quantizer(recipe, arithmetic(HostOps()), HostOps())
    for axis in (0, 1):
        for is_gradient in (False, True):
            expected = low_precision.quantized(x, axis, recipe, is_gradient=is_gradient)
            np.testing.assert_array_equal(quantizer.emulated(x, axis, is_gradient=is_gradient), expected)
    x[5, :3] = np.inf, -np.inf, np.nan
    np.testing.assert_array_equal(quantizer.emulated(x, 1)[5, :3], x[5, :3])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rounding": "kahn", **NO_MASTERS}, "kahan"),
        ({"rounding": "kahan", "level": "O2"}, "master_weights=False"),
        ({"dtype": "float32", "rounding": "stochastic", **NO_MASTERS}, "half dtype"),
        ({"fp8": "delayed"}, "tensorwise"),
        ({"fp8": True}, "tensorwise"),
        ({"dtype": "float32", "fp8": "mx"}, "bfloat16 or float16"),
        ({"fp8": "mx", "deny_ops": "linear"}, "deny_ops"),
        ({"half_layers": "head"}, "no fp8"),
        ({"fp8": "mx", "half_layers": "head", "deny_layers": "head"}, "keep it in one"),
    ],
)
def test_an_unknown_or_contradictory_setting_is_refused(settings, cause):
    with pytest.raises(SettingError, match=cause):
        Policy(**{"dtype": "bfloat16", **settings})


def test_moments_are_checked_and_the_default_looks_as_it_did():
    with pytest.raises(SettingError, match="bfloat16"):
        optim.Adam(moments="float16")
    with pytest.raises(SettingError, match="stop decaying"):
        optim.AdamW(betas=(0.999, 0.999), moments="bfloat16")
    assert "moments" not in repr(optim.AdamW()) + optim.AdamW().kind
    assert pickle.dumps(optim.AdamW()) == pickle.dumps(optim.AdamW(moments="float32"))


@pytest.mark.parametrize("name", ["policy.toml", "policy.json"])
def test_a_policy_file_has_the_new_settings_only_if_they_are_set(name, tmp_path):
    policy = Policy("bfloat16", rounding="Kahan ", fp8="MX", half_layers="head", **NO_MASTERS)
    save_policy(policy, tmp_path / name)
    assert load_policy(tmp_path / name) == policy
    save_policy(dataclasses.replace(policy, rounding="nearest", fp8=None, half_layers=()), tmp_path / name)
    assert not any(word in (tmp_path / name).read_text() for word in ("rounding", "fp8", "half_layers"))


@pytest.mark.parametrize(("change", "moves"), [(2.0**-15, True), (2.0**-18, False)])
def test_kahan_rounding_has_the_limit_that_the_docs_state(change, moves):
    weight, compensation = np.float32([1.5]), np.float32([0])
    for _ in range(4096):
        weight, compensation = kahan(F, weight, compensation, np.float32([change]), "bfloat16")
    assert weight.item() == 1.5 - moves * 4096 * change


def test_types_as_people_spell_them():
    assert optim.AdamW(moments="BF16").kind == optim.AdamW(moments="bfloat16").kind
    with pytest.raises(SettingError, match="fp8='tensorwise'"):
        Policy("float8_e4m3fn")
