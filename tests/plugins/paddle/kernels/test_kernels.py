"""Large tensors take faster ways on a CPU. They must end where small ones and programs do."""

import gc
import tracemalloc

import numpy as np
import paddle
import pytest
from paddle import nn

from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge.backend import round_array
from ampbridge_paddle.autocast.rounding import round_quickly, round_value
from ampbridge_paddle.backend import PaddleBackend
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.private.operators import TRUNCATES_FLOAT16
from ampbridge_paddle.state import TensorCell
from plugins.paddle.support import long_unless, normal, parameter_list

SIZE = 2**18 + 5
OPTIMIZERS = {
    "adamw": lambda: optim.AdamW(1e-2, weight_decay=0.1),
    "coupled": lambda: optim.Adam(1e-2, weight_decay=0.1),
    "keras": lambda: optim.AdamW(1e-2, eps=1e-3, variant="keras"),
    "bert": lambda: optim.AdamW(1e-3, (0.0, 0.99), 1e-3, variant="bert"),
    "nesterov": lambda: optim.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1),
}


def loss_with_gradients(model, *gradients):
    return sum((w * paddle.to_tensor(g)).sum() for w, g in zip(model, gradients, strict=True))


def bits(array):
    return np.where(np.isnan(array), np.float32("nan"), array).view(np.uint32)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_rounding_has_the_bits_of_paddles_casts(monkeypatch, source, dtype):
    rng = np.random.default_rng(0)
    ties = (np.arange(2**20, dtype=np.uint32) << 12).view(np.float32)
    with np.errstate(all="ignore"):
        near = np.concatenate([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)])
        values = near.astype(source) * (1 + rng.integers(-1, 2, near.size) * 2.0**-30).astype(source)
    x = paddle.to_tensor(values)
    fast = round_value(x, dtype).numpy()
    monkeypatch.setattr(numpy_kernels, "is_worth_rounding", lambda *_: False)
    slow = round_value(x, dtype).numpy()
    if TRUNCATES_FLOAT16 and dtype == "float16":  # What makes up for that rounds -1e-9 to 0, and not to -0.
        fast, slow = fast + 0, slow + 0
    np.testing.assert_array_equal(bits(fast), bits(slow))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_quick_rounding_has_numpys_values(dtype):
    ties = (np.arange(2**20, dtype=np.uint32) << 12).view(np.float32)
    with np.errstate(all="ignore"):
        for values in (ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)):
            for part in (values, values[::1021]):
                found = round_quickly(paddle.to_tensor(part), dtype).numpy()
                np.testing.assert_array_equal(found, round_array(part, dtype))


def trained(optimizer, **settings):
    """Gradients from subnormal to 1, and zeros."""
    model = parameter_list(normal(SIZE), normal(70, 70), normal(3))
    amp = MixedPrecision(model, optimizer(model), Policy("bfloat16", loss_scale=8, clip_norm=9, **settings))
    sizes = np.resize(np.float32([1, 1, 1e-3, 1e-19, 1e-37, 0, 1]), SIZE)
    for seed in range(3 * amp.policy.accumulate):
        amp.step(
            loss_with_gradients, model, normal(SIZE, seed=seed) * sizes, normal(70, 70, seed=seed), normal(3)
        )
    return {name: value for name, value in amp.state_dict().items() if name != "header"}


def both_ways(monkeypatch, name, **settings):
    fast = trained(lambda _: OPTIMIZERS[name](), **settings)
    monkeypatch.setattr(PaddleBackend, "kernel_offers", lambda *_: [])
    plain = trained(lambda _: OPTIMIZERS[name](), **settings)
    return [(fast[key], plain[key]) for key in plain]


@pytest.mark.parametrize("name", ["adamw", "coupled", "nesterov"])
@pytest.mark.parametrize("masters", [True, False])
def test_an_exact_update_has_the_formulas_bits(monkeypatch, name, masters):
    for fast, plain in both_ways(monkeypatch, name, arithmetic="exact", level="O2", master_weights=masters):
        assert fast.tobytes() == plain.tobytes()


@pytest.mark.parametrize(
    ("name", "accumulate"),
    [long_unless(count == 1 or name == "adamw", name, count) for name in OPTIMIZERS for count in (1, 2)],
)
def test_a_native_update_follows_the_formula(monkeypatch, name, accumulate):
    for fast, plain in both_ways(monkeypatch, name, accumulate=accumulate):
        # A coupled decay can cancel the gradient, and Adam then magnifies the last bit.
        assert np.mean(~np.isclose(fast, plain, rtol=2e-5, atol=1e-7)) < (1e-4 if name == "coupled" else 1e-9)


@pytest.mark.parametrize("size", [1e20, 1, 1e-30])
def test_the_norm_of_huge_and_tiny_gradients(size):
    model = parameter_list(np.zeros(2**16, "float32"))
    amp = MixedPrecision(model, optim.SGD(1), Policy("bfloat16", clip_norm=1))
    report = amp.step(loss_with_gradients, model, np.full(2**16, size, "float32"))
    assert float(report.grad_norm) == pytest.approx(256 * size, rel=1e-5, abs=0)
    np.testing.assert_allclose(amp.master_weights()["0"], -min(size, 1 / 256), rtol=1e-5)


@pytest.mark.parametrize("fault", [np.inf, np.nan])
def test_one_bad_element_skips_the_update(fault):
    model, gradient = parameter_list(normal(SIZE), normal(SIZE)), normal(SIZE)
    amp = MixedPrecision(model, optim.AdamW(), Policy("bfloat16"))
    gradient[-1] = fault
    assert amp.step(loss_with_gradients, model, normal(SIZE), gradient).overflowed == ("1",)
    np.testing.assert_array_equal(amp.master_weights()["0"], normal(SIZE))


@pytest.mark.parametrize("own", [False, True])
def test_weights_that_are_handed_the_same_gradient(own):
    class Same(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, a, b):
            return paddle.zeros([])

        @staticmethod
        def backward(ctx, scale):
            gradient = paddle.ones([SIZE]) * scale
            return gradient, gradient

    model = parameter_list(*np.ones((2, SIZE), "float32"))
    optimizer = paddle.optimizer.SGD(0.25, parameters=model.parameters()) if own else optim.SGD(0.25)
    amp = MixedPrecision(model, optimizer, Policy("float16", loss_scale=8))
    amp.step(lambda: Same.apply(*model))
    np.testing.assert_array_equal(list(amp.master_weights().values()), 0.75)


@pytest.mark.parametrize("change", ["scale", "negate", "clear", "add"])
def test_a_change_to_the_scaled_gradients_is_refused(change):
    model = parameter_list(normal(SIZE))
    amp = MixedPrecision(model, optim.SGD(), Policy("float16", loss_scale=8))
    amp.backward(loss_with_gradients(model, normal(SIZE)))
    {
        "scale": lambda: model[0].grad.detach().scale_(0.5),
        "negate": lambda: model[0].grad.detach().scale_(-1),
        "clear": model.clear_gradients,
        "add": lambda: model[0][-1].backward(),
    }[change]()
    with pytest.raises(AmpError, match="was changed after amp.backward"):
        amp.update()
    assert amp.step(loss_with_gradients, model, normal(SIZE)).applied


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_an_update_makes_no_array_as_large_as_a_weight(arithmetic):
    model = parameter_list(normal(8 * SIZE))
    amp = MixedPrecision(model, optim.AdamW(), Policy("float16", loss_scale=8, arithmetic=arithmetic))
    amp.backward(loss_with_gradients(model, normal(8 * SIZE)))
    tracemalloc.start()
    try:
        assert amp.update().applied
        assert tracemalloc.get_traced_memory()[1] < 8 * SIZE
    finally:
        tracemalloc.stop()


def test_steps_leave_no_objects_behind():
    model = nn.Linear(64, 64)
    amp, x = MixedPrecision(model, optim.AdamW(), Policy("bfloat16")), paddle.ones([64, 64])

    def objects_after(steps):
        for _ in range(steps):
            amp.step(lambda: model(x).mean())
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(5)
    assert objects_after(50) - before < 25


@pytest.mark.parametrize("name", ["adamw", "nesterov"])
def test_a_kernel_leaves_alone_state_that_does_not_fit(name):
    model = parameter_list(normal(SIZE))

    def resizing(_):  # No check of the models can come between this and the kernel.
        model[0].data = paddle.zeros([2 * SIZE])
        return {"0": paddle.ones([2 * SIZE])}

    amp = MixedPrecision(model, OPTIMIZERS[name](), Policy("bfloat16"), edit_gradients=resizing)
    with pytest.raises(ValueError, match="Broadcast dimension mismatch"):
        amp.step(lambda: model[0].sum())
    assert not model[0].numpy().any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loading_a_weight_makes_at_most_a_half_precision_copy(dtype):
    value = normal(8 * SIZE)
    cell = TensorCell(paddle.zeros([8 * SIZE]).astype(dtype))
    tracemalloc.start()
    try:
        cell.load(value)
        assert tracemalloc.get_traced_memory()[1] < value.nbytes * (0.01 if dtype == "float32" else 0.51)
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(cell.numpy(), round_array(value, dtype))
