"""The draws, the half state and the kernel of updates without master weights."""

import gc
import math
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
import pytest

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.backend import DrawKey
from ampbridge.equivalence import low_precision as reference
from ampbridge_paddle import draws
from ampbridge_paddle.kernels import low_precision
from ampbridge_paddle.ops import PaddleOps
from ampbridge_paddle.private import places
from ampbridge_paddle.testing import programs
from plugins.paddle.support import allocated, long_unless, normal, parameter_list


def drawn(mode, function, step=3):
    def build(step):
        return dict(enumerate(function(DrawKey(2**40 + 7, 2**31, step), places.default())))

    with programs.entered(mode):
        return list(programs.function(build)(np.array(step, np.int32)).values())


@pytest.mark.parametrize("mode", ["dygraph", *programs.PROGRAM_MODES])
def test_draws_follow_philox(mode):
    sites, shape = [(2**32 - 1, 3), (5, 1), (2**31 + 1, 2)], (257, 259)
    found = drawn(
        mode, lambda key, at: [*draws.philox_draws(key, sites, at), *draws.quick_draws(key, 9, shape, at)]
    )
    words = np.concatenate([reference.words((4 * count,), 2**40 + 7, 3, site) for site, count in sites])
    table, index = reference.words((1100,), 2**40 + 7, 3, 9), np.arange(math.prod(shape)).reshape(shape)
    tabulated = table[index % 1024] ^ table[1024 + index // 1024]
    for ours, theirs in zip(
        found, [words % 2**16, words >> 16, tabulated % 2**16, tabulated >> 16], strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


def test_quick_draws_are_uniform_and_unrelated():
    found = [
        half.ravel() / 2**16
        for step, site in ((1, 0), (2, 0), (1, 1))
        for half in drawn(
            "dygraph", lambda key, at, site=site: draws.quick_draws(key, site, (2**18,), at), step
        )
    ]
    found += [np.roll(found[0], 1), np.roll(found[0], 1024)]
    assert np.abs(np.mean(found, 1) - 0.5).max() < 5 * (12 * 2**18) ** -0.5
    assert np.abs(np.corrcoef(found[:6]) - np.eye(6)).max() < 5 * 2**-9
    # Neighbours share a word, so a correlation has as many independent terms as there are rows or columns.
    assert np.abs(np.corrcoef(found[0], found[6:])[0, 1:]).max() < 5 * 2**-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stochastic_rounding_of_a_chunk_has_the_references_bits(dtype):
    rng, half = np.random.default_rng(0), getattr(ml_dtypes, dtype, np.float16)
    patterns = rng.integers(0, 2**32, 2**15, np.uint32).view(np.float32)
    ordinary = np.concatenate(
        [patterns[(abs(patterns) > 1e-30) & (abs(patterns) < 1e38)], [0, -0.0]], dtype="f"
    )
    for x in (patterns, ordinary):
        dropped = x.view(np.uint32) & np.uint32(0xFFFF)
        for draw in (rng.integers(0, 2**16, len(x), np.uint32), dropped, (dropped - 1) % 2**16):
            with np.errstate(all="ignore"):
                found, expected = (
                    low_precision.round_stochastically(x, draw, dtype),
                    reference.stochastic(x, draw, half),
                )
            np.testing.assert_array_equal(found, expected)
            assert (np.signbit(found) == np.signbit(expected))[~np.isnan(x)].all()


RUNS = {
    "kahan": ("bfloat16", "kahan", lambda: optim.AdamW(1e-3, moments="bfloat16")),
    "kahan float16": ("float16", "kahan", lambda: optim.SGD(1e-4, momentum=0.9, weight_decay=0.1)),
    "stochastic": ("bfloat16", "stochastic", lambda: optim.AdamW(1e-3, moments="bfloat16")),
    "stochastic float16": ("float16", "stochastic", lambda: optim.Adam(1e-3)),
    "nearest": ("bfloat16", "nearest", lambda: optim.AdamW(1e-3, moments="bfloat16")),
    "masters": ("bfloat16", None, lambda: optim.AdamW(1e-3, moments="bfloat16")),
}


def run_of(name, start, **settings):
    dtype, rounding, optimizer = RUNS[name]
    settings |= {"master_weights": False, "rounding": rounding} if rounding else {}
    model = parameter_list(*start)
    return model, MixedPrecision(model, optimizer(), Policy(dtype, level="O2", loss_scale=4, **settings))


@pytest.mark.parametrize(
    ("name", "arithmetic"),
    [long_unless(a == "native" or n == "kahan", n, a) for n in RUNS for a in ("native", "exact")],
)
def test_the_kernel_has_the_bits_of_the_cores_rules(name, arithmetic, monkeypatch):
    # Paddle's float32 root can be an ulp from the true one, which the kernel takes.
    monkeypatch.setattr(PaddleOps, "sqrt", staticmethod(lambda x: paddle.to_tensor(np.sqrt(x.numpy()))))
    shapes = (257, 259), (70, 70), (5,)

    def trained():
        model, amp = run_of(name, [normal(*shape) for shape in shapes], arithmetic=arithmetic, clip_norm=1)
        for seed in (1, 2):
            slopes = [paddle.to_tensor(normal(*shape, seed=seed)) for shape in shapes]
            amp.step(lambda slopes: sum((w * g).sum() for w, g in zip(model, slopes, strict=True)), slopes)
        return amp.state_dict()

    with mock.patch.object(low_precision, "_draws", wraps=low_precision._draws) as spy:
        found = trained()
    with mock.patch.object(low_precision, "offers", return_value=[]):
        expected = trained()
    assert spy.call_count == 4
    for key in expected.keys() - {"header"}:
        np.testing.assert_array_equal(found[key], expected[key], err_msg=key)


@pytest.mark.parametrize(("name", "size"), [("stochastic", 12), ("kahan", 14), ("masters", 12)])
def test_moments_and_compensations_take_two_bytes(name, size):
    gc.collect()
    before = allocated()
    model, amp = run_of(name, [normal(2**18)])
    with amp.autocast():
        loss = model[0].sum()
    amp.backward(loss)
    del loss
    assert (allocated() - before) / 2**18 == pytest.approx(size, abs=0.5)
