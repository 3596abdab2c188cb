"""What the roundings and FP8 do in JAX beyond the conformance tests."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from ampbridge import Policy, optim
from ampbridge.equivalence.low_precision import quantized
from ampbridge_jax import Functional
from ampbridge_jax.autocast import fp8

RNG = np.random.default_rng(0)


def nearest(x):
    return np.asarray(x, "f").astype(ml_dtypes.bfloat16).astype("f")


X, W = nearest(RNG.normal(size=(2, 3, 40))), nearest(RNG.normal(size=(40, 8)))


def alone(rounding):
    policy = Policy("bfloat16", level="O2", master_weights=False, rounding=rounding)
    return Functional(optim.AdamW(moments="bfloat16"), policy)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_every_code_and_tie_rounds_as_in_ml_dtypes(name):
    codes = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype("f")
    codes = np.unique(codes[np.isfinite(codes)])
    ties = (codes[1:] + codes[:-1]) / 2
    x = np.concatenate(
        [codes, ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))]
    )
    found = jax.jit(lambda x: fp8._Ops().round_fp8(x, name))(x)
    np.testing.assert_array_equal(found, x.astype(getattr(ml_dtypes, name)).astype("f"))


@pytest.mark.parametrize(("rounding", "size"), [("stochastic", 6), ("kahan", 8)])
def test_the_state_takes_two_bytes_a_tensor_and_no_array_of_the_step_is_larger_than_a_weight(rounding, size):
    """With the gradients that makes 8 and 10 bytes a parameter."""
    amp, count = alone(rounding), 3 * 256 * 256

    def loss_fn(params, x):
        for w in params:
            x = x @ w
        return x.mean()

    state = jax.eval_shape(amp.init, [jnp.zeros((256, 256))] * 3)
    step = jax.make_jaxpr(lambda state, x: amp.step(state, loss_fn, x))(state, jnp.zeros((2, 256)))
    held = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(state))
    assert held / count == pytest.approx(size, abs=0.01)
    assert max(result.aval.size for equation in step.eqns for result in equation.outvars) == 256 * 256


def test_the_quick_draws_are_uniform_and_new_in_each_update():
    amp = Functional(
        optim.SGD(2**-10), Policy("bfloat16", level="O2", master_weights=False, rounding="stochastic")
    )
    step = jax.jit(lambda state: amp.step(state, lambda w: w.sum())[0])
    first = step(amp.init(jnp.ones((256, 256))))
    once, twice = (np.asarray(amp.params(state)) for state in (first, step(first)))
    assert (once < 1).mean() == pytest.approx(1 / 4, abs=0.01)
    assert (twice < 1 - 2**-8).mean() == pytest.approx(1 / 16, abs=0.005)
    for a, b in ((once[1:], once[:-1]), (once[:, 1:], once[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


FORMS = {
    "einsum": lambda p: jnp.einsum("bti,ihk->bthk", X, p["w"].reshape(40, 2, 4)).reshape(2, 3, 8),
    "vmap": lambda p: jax.vmap(jax.vmap(lambda row: p["w"].T @ row))(X),
    "remat": lambda p: jax.checkpoint(jax.jit(jnp.matmul))(X, p["w"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_linear_layer_is_quantized_however_it_is_written(form):
    amp, slope = Functional(optim.SGD(1), Policy("bfloat16", fp8="mx")), nearest(RNG.normal(size=(2, 3, 8)))
    step = jax.jit(lambda state: amp.step(state, lambda p: (((y := FORMS[form](p)) * slope).sum(), y)))
    (state, report), rows = step(amp.init({"w": W})), X.reshape(6, 40)
    np.testing.assert_array_equal(
        report.extras.reshape(6, 8), nearest(quantized(rows, 1, "mx") @ quantized(W, 0, "mx"))
    )
    gradient = nearest(quantized(rows.T, 1, "mx") @ quantized(slope.reshape(6, 8), 0, "mx"))
    np.testing.assert_array_equal(amp.params(state)["w"], W - gradient)


def test_a_vector_and_a_product_of_two_parameters_stay_in_half():
    found = []
    for policy in (Policy("bfloat16"), Policy("bfloat16", fp8="mx")):
        amp = Functional(optim.SGD(), policy)
        evaluate = jax.jit(amp.apply, static_argnums=1)
        found.append(evaluate(amp.init({"w": W}), lambda p: (X @ p["w"][:, 0], p["w"].T @ p["w"])))
    jax.tree.map(np.testing.assert_array_equal, *found)


def test_a_plain_pytrees_layers_are_listed_and_judged_by_the_loss():
    amp = Functional(optim.SGD(), Policy("bfloat16", fp8="tensorwise"))
    state = amp.init({"first": {"w": jnp.asarray(W)}})
    assert [row[:2] for row in amp.fp8_layers(state)] == [("first", True)]
    healthy, coarse = (
        amp.diagnose(state, lambda params, x: jnp.mean((x @ params["first"]["w"])[1] ** 2), x)
        for x in (X, X * np.float32([1e6, 1])[:, None, None])
    )
    assert (healthy.cause, "Only the weights could be measured" in str(healthy)) == (None, True)
    assert (coarse.cause, coarse.policy.half_layers) == ("rounding", ("first",))
