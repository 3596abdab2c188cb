"""A compiled step is compiled once, never waits for the device, and reuses only the memory that nobody else holds.

The tests of `Functional` need JAX alone, so that they also run where Flax is not installed.
"""

import contextlib
import dataclasses
import importlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ampbridge import DynamicScale, MixedPrecision, Policy, SettingError, optim
from ampbridge_jax import Functional, kernels

POLICY = Policy("float16", level="O2", loss_scale=DynamicScale(64.0, growth_interval=1), clip_norm=1e3)
X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


@contextlib.contextmanager
def compilations():
    """It yields the names of the programs that XLA compiles in it."""
    names = []

    def listener(event, _, **facts):
        if event.endswith("backend_compile_duration"):
            names.append(facts["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@contextlib.contextmanager
def no_host_read():
    """JAX's guard lets a CPU's arrays through, so the ways to an array's value are closed as well."""

    def refuse(*_):
        raise AssertionError("The host read an array.")

    def guarded(convert):
        return lambda x, *rest, **named: refuse() if isinstance(x, jax.Array) else convert(x, *rest, **named)

    with (
        mock.patch.multiple(type(jax.device_put(X)), _value=property(refuse), block_until_ready=refuse),
        mock.patch.multiple(np, asarray=guarded(np.asarray), array=guarded(np.array)),
        jax.transfer_guard_device_to_host("disallow"),
    ):
        yield


@pytest.mark.parametrize("read", [bool, float, lambda x: np.asarray(x), jax.device_get])
def test_the_guard_of_these_tests_sees_a_read(read):
    array = jax.device_put(np.float32(1))
    with no_host_read(), pytest.raises(AssertionError, match="The host read"):
        read(array)


def addresses(tree):
    return {array.unsafe_buffer_pointer() for array in jax.tree.leaves(tree)}


class TestFunctional:
    @staticmethod
    def loss_fn(params, x):
        return jnp.mean(jnp.square(x @ params["w"] + params["b"]))

    @staticmethod
    def params():
        return {
            "w": jax.device_put(np.full((3, 2), 0.5, "float32")),
            "b": jax.device_put(np.ones(2, "float32")),
        }

    @pytest.mark.parametrize("kind", ["neutral", "optax"])
    def test_nothing_is_compiled_or_read_after_the_first_step(self, kind):
        if kind == "optax":
            optax = importlib.import_module("optax")
        amp = Functional(
            optim.SGD(0.125) if kind == "neutral" else optax.inject_hyperparams(optax.sgd)(0.125), POLICY
        )
        state, reports = amp.with_lr(amp.init(self.params()), 0.25), []
        step = jax.jit(
            lambda state, x, weight: amp.step(state, self.loss_fn, x, weight=weight), donate_argnums=0
        )
        with compilations() as first:
            state, _ = step(state, X, 1.0)
        with compilations() as later, no_host_read():
            for lr, size in ((0.5, 1), (0.0625, 1e3), (0.03125, 1)):
                state, report = step(amp.with_lr(state, lr), X * size, 1 / lr)
                reports.append(report)
        assert (first, later) == (["jit(<lambda>)"], [])
        assert [(float(r.lr), float(r.scale)) for r in reports] == [(0.5, 256), (0.0625, 128), (0.03125, 256)]

    def test_a_scale_from_outside_compiles_nothing(self):
        amp = Functional(optim.SGD(0.125), POLICY)
        step = jax.jit(lambda state, scale: amp.step(state, self.loss_fn, X, scale=scale))
        state, _ = step(amp.init(self.params()), 2.0)
        with compilations() as later, no_host_read():
            _, report = step(state, 8.0)
        assert (later, float(report.scale)) == ([], 8)

    def test_the_whole_state_can_be_donated(self):
        amp, params = Functional(optim.AdamW(0.125), POLICY), self.params()
        step = jax.jit(lambda state: amp.step(state, self.loss_fn, X), donate_argnums=0)
        state, kept = step(amp.init(params))
        old, places = amp.params(state), addresses(state)
        state, _ = step(state)
        assert old["w"].is_deleted()
        assert addresses(amp.params(state)) <= places
        assert float(kept.scale) == 128

    def test_the_step_has_no_branch_and_no_callback(self):
        """A GPU's host would wait for the predicate."""
        amp = Functional(optim.AdamW(0.125), dataclasses.replace(POLICY, accumulate=2, ema_decay=0.5))
        traced = jax.jit(lambda state: amp.step(state, self.loss_fn, X)).trace(amp.init(self.params()))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "stablehlo.dot_general" in text
        assert [name for name in ("case", "if", "while", "custom_call") if f"stablehlo.{name}" in text] == []


@pytest.mark.parametrize(
    ("rows", "factor", "norm"), [(0, 1, 0), (1, 0, 0), (1, 2.0**-80, 2.0**-79), (1, 2.0**80, 2.0**81)]
)
def test_gradients_that_the_compiler_knows_have_their_norm(rows, factor, norm):
    def loss_fn(params, x):
        return sum(jnp.sum(x + own) for own in params.values()) * factor

    amp = Functional(optim.SGD(), Policy("float32", clip_norm=1))
    state = amp.init({"a": jnp.ones(2), "b": jnp.ones(2)})
    _, report = jax.jit(lambda state, x: amp.step(state, loss_fn, x))(state, jnp.ones((rows, 2)))
    assert (bool(report.applied), float(report.grad_norm)) == (True, pytest.approx(norm, rel=1e-5, abs=0))


@pytest.mark.parametrize("exponents", [(0, 3), (100, 101), (-100, -101), (100, -100), (-29, -33), (58, 61)])
def test_the_norm_has_all_of_float32s_range(exponents):
    tensors = [X * np.float32(2.0 ** exponents[0]), np.float32(2.0 ** exponents[1]), np.float32(0)]
    expected = np.linalg.norm(np.hstack([np.ravel(x) for x in tensors]).astype("float64")) / 4
    norm, overflowed = kernels.global_norm(tensors, np.float32(4))
    assert (float(norm), overflowed.tolist()) == (pytest.approx(expected, rel=1e-6, abs=0), [False] * 3)


@pytest.mark.parametrize("shape", [(), (0, 3), (2**20,), (3, 8192), (9000, 2)])
def test_the_norm_keeps_its_digits_in_any_shape(shape):
    tensor = np.random.default_rng(0).normal(size=shape).astype("float32")
    norm, _ = kernels.global_norm([tensor], np.float32(1))
    assert float(norm) == pytest.approx(np.linalg.norm(tensor.astype("float64")), rel=3e-6)


class TestFlax:
    @pytest.fixture
    def nnx(self):
        return importlib.import_module("flax.nnx")

    @pytest.fixture
    def model(self, nnx):
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(3, 3, kernel_init=lambda *_: jnp.asarray(X[:3]), rngs=rngs)
        return nnx.Sequential(linear, nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    @staticmethod
    def compiled(model, optimizer=None, policy=POLICY, **options):
        amp = MixedPrecision(model, optimizer or optim.SGD(0.125, momentum=0.5), policy)
        return amp.compile(lambda x, size=1.0: jnp.mean(jnp.square(model(x) - x)) * size, "jit", **options)

    def test_nothing_is_compiled_or_read_after_the_first_step(self, model):
        optimizer, reports = optim.SGD(0.125), []
        step = self.compiled(model, optimizer)
        with compilations() as first:
            step(X, 1.0)
        with compilations() as later, no_host_read():
            for optimizer.lr, size in ((0.5, 1.0), (0.0625, 1e9), (0.03125, 2.0)):
                reports.append(step(X, size))
        assert (first.count("jit(_pure)"), later) == (1, [])
        assert [(float(r.lr), float(r.scale)) for r in reports] == [(0.5, 256), (0.0625, 128), (0.03125, 256)]

    @pytest.mark.parametrize("accumulate", [1, pytest.param(2, marks=pytest.mark.long)])
    def test_a_changing_scale_or_weight_compiles_nothing(self, model, accumulate):
        step, four = (
            self.compiled(model, policy=dataclasses.replace(POLICY, accumulate=accumulate)),
            jnp.float32(4),
        )
        step(X, scale=2, weight=3)
        with compilations() as later, no_host_read():
            pairs = (8, 0.5), (16.0, 1), (four, four), (np.float32(2), 0)
            reports = [step(X, scale=scale, weight=weight) for scale, weight in pairs]
        assert later == []
        assert [float(report.scale) for report in reports] == [8, 16, 4, 2]

    def test_training_and_evaluating_are_compiled_once_each(self, model):
        step, moved = self.compiled(model), []
        with compilations() as names:
            for switch in (model.train, model.eval) * 3:
                switch()
                before = np.array(model.layers[1].mean[...])
                step(X)
                moved.append(not np.array_equal(before, model.layers[1].mean[...]))
        assert (names.count("jit(_pure)"), moved) == (2, [True, False] * 3)

    def test_it_reuses_the_memory_of_all_that_nobody_else_holds(self, nnx, model):
        kernel, source = model.layers[0].kernel, jax.device_put(X[:3].copy())
        kernel.set_raw_value(jax.device_put(source, source.device))
        step = self.compiled(model)
        kept = step(X)
        np.testing.assert_array_equal(source, X[:3])
        for hold in (nnx.clone, nnx.state):
            held = hold(model)
            step(X)
            assert not any(array.is_deleted() for array in jax.tree.leaves(held))
        before, held = np.array(kernel[...]), jax.tree.leaves(nnx.state(model, nnx.Param))
        step(X)
        np.testing.assert_array_equal(held[1], before)
        assert not np.array_equal(kernel[...], before)
        del held
        places = addresses(nnx.state(model, nnx.Param))
        step(X)
        assert addresses(nnx.state(model, nnx.Param)) == places
        assert (float(kept.scale), float(kept.lr), bool(kept.applied)) == (128, 0.125, True)

    @pytest.mark.long
    def test_donation_can_be_turned_off(self, model):
        step, kernel = self.compiled(model, donate=False), model.layers[0].kernel
        step(X)
        place = kernel[...].unsafe_buffer_pointer()
        step(X)
        assert kernel[...].unsafe_buffer_pointer() != place

    def test_an_option_that_jit_would_need_the_state_for_is_refused(self, model):
        with pytest.raises(SettingError, match="has the options donate.*got 'in_shardings'"):
            self.compiled(model, in_shardings=None)
