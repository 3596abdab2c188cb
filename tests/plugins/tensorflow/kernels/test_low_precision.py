"""The fused update without masters, and with bfloat16 moments, beside the core's own code."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from ampbridge import DynamicScale, optim
from ampbridge.backend import DrawKey
from ampbridge.equivalence import low_precision
from ampbridge_tensorflow import devices, draws
from ampbridge_tensorflow.kernels.low_precision import FusingOps
from plugins.tensorflow.helpers import assert_same, data, is_half, long, run

SHAPE = (256, 257)


def train(mode, dtype, stored, moments, **settings):
    """The second window overflows, and `rare` has no gradient in the third."""
    model = tf.Module()
    model.w, model.rare = (tf.Variable(tf.cast(data(*SHAPE, seed=seed), stored)) for seed in (8, 9))
    settings |= {"clip_norm": 1, "loss_scale": DynamicScale(64), "accumulate": 2, "ema_decay": 0.5}
    amp = run(model, optim.AdamW(1e-3, moments=moments), dtype, level="O2", **settings)
    both = amp.compile(lambda g: tf.reduce_sum((model.w + model.rare) * g), mode)
    one = amp.compile(lambda g: tf.reduce_sum(model.w * g), mode)
    for index in range(6):
        (both if index < 4 else one)(data(*SHAPE, seed=index) * (1e37 if index == 2 else 1))
    state = amp.state_dict()
    assert state["counter/updates"] == 2
    return state


@pytest.mark.filterwarnings("ignore:A step was skipped")
@pytest.mark.parametrize(
    ("mode", "dtype", "stored", "moments", "rounding"),
    [
        long("eager", "float16", "float32", "bfloat16", "kahan"),
        long("graph", "bfloat16", "float32", "bfloat16", "stochastic"),
        long("xla", "float16", "float16", "float32", "stochastic"),
        long("graph", "bfloat16", "bfloat16", "float32", "kahan"),
        long("graph", "bfloat16", "bfloat16", "bfloat16", "nearest"),
        long("eager", "bfloat16", "float32", "bfloat16", "nearest"),
    ],
)
def test_the_fused_update_has_the_cores_bits(mode, dtype, stored, moments, rounding, monkeypatch):
    settings = {"arithmetic": "exact", "rounding": rounding, "master_weights": rounding == "nearest"}
    fused = train(mode, dtype, stored, moments, **settings)
    monkeypatch.setattr(devices, "LARGE", 2**30)
    assert_same(fused, train("eager", dtype, stored, moments, **settings))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_kernel_rounds_every_half_value_and_tie_as_numpy_does(dtype):
    with np.errstate(all="ignore"):
        low = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
        step = np.diff(low, prepend=0)
        x = np.concatenate([low, low - step / 2, low + step / 2]).astype(np.float32)
        x = np.concatenate([x, np.nextafter(x, np.float32("inf")), np.nextafter(x, np.float32("-inf"))])
        wanted = x.astype(dtype).astype(np.float32)
    rounding = tf.function(
        lambda x: FusingOps(exact=False).round_half(x, np.dtype(dtype).name), jit_compile=True
    )
    np.testing.assert_array_equal(rounding(x), wanted)


@pytest.mark.parametrize("rounding", [long("kahan"), "stochastic"])
def test_small_updates_of_a_large_weight_add_up_and_resume(rounding):
    def started():
        model = tf.Module()
        model.w = tf.Variable(tf.ones(SHAPE))
        amp = run(model, optim.SGD(2**-12), "bfloat16", level="O2", master_weights=False, rounding=rounding)
        return amp, lambda: amp.step(lambda: tf.reduce_sum(model.w))

    (amp, step), (resumed, later) = started(), started()
    for index in range(16):
        if index == 15:
            resumed.load_state_dict(amp.state_dict())
            later()
        step()
    assert_same(amp.state_dict(), resumed.state_dict())
    values = amp.master_weights()["w"]
    assert is_half(values, "bfloat16")
    assert values.mean() == pytest.approx(1 - 2**-8, abs=8e-5)  # Five standard deviations.
    # Sixteen independent draws give a binomial spread. The same draw at each step would give four times that.
    assert values.std() == pytest.approx(2**-8 * (15 / 16) ** 0.5 * (rounding == "stochastic"), rel=0.02)


def test_hashed_draws_are_uniform_and_unrelated():
    keys = [(0, 0, 1, 0), (1, 0, 1, 0), (0, 1, 1, 0), (0, 0, 2, 0), (0, 0, 1, 1)]
    words = [
        draws.hash_key(DrawKey(seed, stream, tf.constant(step)), site) for seed, stream, step, site in keys
    ]
    found = [np.ravel(half) for each in words for half in draws.hashed(each, SHAPE)]
    found += [np.roll(found[0], shift) for shift in (1, SHAPE[1])]
    assert np.abs(np.corrcoef(found) - np.eye(len(found))).max() < 5 / 256
    for byte in (found[0] // 256, found[0] % 256, found[1] // 256, found[1] % 256):
        assert 0.6 < np.bincount(byte.astype(int), minlength=256).var() / 257 < 1.4


def test_philoxs_counter_takes_the_largest_seed_and_site():
    seed, site = 2**64 - 1, 2**32 - 1
    low, high = draws.philox_draws(DrawKey(seed, 2**31, tf.constant(7)), [(site, 2), (3, 1)])
    wanted = [low_precision.words((count,), seed, 7, own) for own, count in ((site, 8), (3, 4))]
    np.testing.assert_array_equal(np.int64(low) + 65536 * np.int64(high), np.concatenate(wanted))


@pytest.mark.long
def test_moments_and_compensations_are_stored_in_half_in_a_v1_graph():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        model = tf.Module()
        model.w = tf.Variable(tf.ones(SHAPE))
        settings = {"level": "O2", "master_weights": False, "rounding": "kahan"}
        amp = run(model, optim.Adam(2**-12, moments="bfloat16"), **settings)
        report = amp.step(lambda: tf.reduce_sum(model.w))
        session.run(tf.compat.v1.global_variables_initializer())
        for _ in range(4):
            session.run(report.loss)
        np.testing.assert_array_equal(session.run(model.w), 1 - 2**-10)
        types = [v.dtype.name for v in tf.compat.v1.global_variables() if v.shape == SHAPE]
    assert sorted(types) == ["bfloat16", "bfloat16", "float16", "float32"]
