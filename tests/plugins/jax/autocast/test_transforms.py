"""Casting inside JAX's transformations. The reference is the same computation without them, cast by hand."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ampbridge import AmpWarning, MixedPrecision, Policy, optim
from ampbridge_jax import Tree

RNG = np.random.default_rng(0)
X = jnp.asarray(RNG.normal(size=(4, 8)), jnp.float32)
PARAMS = {"w": RNG.normal(0, 0.5, (2, 8, 8)).astype("f"), "b": RNG.normal(0, 0.5, (2, 8)).astype("f")}


def layer(x, w, b):
    return jax.nn.relu(x @ w + b)


@jax.custom_jvp
def with_jvp(x, w, b):
    return x @ w + b


@with_jvp.defjvp
def _(primals, tangents):
    (x, w, b), (dx, dw, db) = primals, tangents
    return with_jvp(x, w, b), dx @ w + x @ dw + db


@jax.custom_vjp
def with_vjp(x, w, b):
    return x @ w + b


with_vjp.defvjp(
    lambda x, w, b: (x @ w + b, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g, g.sum(0))
)


def in_turn(function):
    return lambda p, x: functools.reduce(lambda h, i: function(h, p["w"][i], p["b"][i]), range(2), x)


def in_while(p, x):
    def turn(state):
        return state[0] + 1, layer(state[1], p["w"][state[0]], p["b"][state[0]])

    return lax.while_loop(lambda state: state[0] < 2, turn, (0, x))[1]


def mapped(x, w, b):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    return jax.shard_map(
        layer, mesh=mesh, in_specs=(jax.P("data"), jax.P(), jax.P()), out_specs=jax.P("data")
    )(x, w, b)


FORMS = {
    "jit": in_turn(jax.jit(layer)),
    "closure": lambda p, x: jax.jit(lambda: in_turn(layer)(p, x))(),
    "remat": in_turn(jax.checkpoint(layer)),
    "vmap": in_turn(jax.vmap(layer, (0, None, None))),
    "scan": lambda p, x: lax.scan(lambda h, q: (layer(h, q["w"], q["b"]), None), x, p)[0],
    "fori": lambda p, x: lax.fori_loop(0, 2, lambda i, h: layer(h, p["w"][i], p["b"][i]), x),
    "cond": in_turn(lambda x, w, b: lax.cond(x.sum() < 1e9, layer, lambda x, *_: x, x, w, b)),
    "custom_jvp": in_turn(lambda *given: jax.nn.relu(with_jvp(*given))),
    "custom_vjp": in_turn(lambda *given: jax.nn.relu(with_vjp(*given))),
    "shard_map": in_turn(mapped),
    "nested": lambda p, x: jax.jit(jax.checkpoint(FORMS["scan"]))(p, x),
    "nested_vjp": lambda p, x: lax.scan(lambda h, q: (jax.nn.relu(with_vjp(h, q["w"], q["b"])), None), x, p)[
        0
    ],
}


def gradients(form, policy, mode, params=PARAMS):
    tree, seen = Tree(params), []
    amp = MixedPrecision(tree, optim.SGD(1), policy)
    step = amp.compile(lambda x: ((y := form(tree.params, x)).sum(), y), mode)
    seen.append(np.asarray(step(X).extras))
    return seen[0], {name: params[name] - value for name, value in amp.master_weights().items()}


def by_hand(dtype, exact):
    """NumPy, with the specification's roundings."""

    def rounded(x):
        return np.asarray(x, "f").astype(jnp.dtype(dtype)).astype("d")

    x = np.asarray(X)
    for w, b in zip(PARAMS["w"], PARAMS["b"], strict=True):
        product = rounded(x) @ rounded(w)
        x = np.maximum(rounded((product if exact else rounded(product)) + rounded(b)), 0)
    return x


@functools.cache
def plain(policy):
    return gradients(in_turn(layer), policy, "jit")


@pytest.mark.parametrize("mode", ["jit", pytest.param("eager", marks=pytest.mark.long)])
@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("name", FORMS)
def test_a_step_casts_inside(name, arithmetic, mode):
    policy = Policy("float16", loss_scale=1, arithmetic=arithmetic)
    output, found = gradients(FORMS[name], policy, mode)
    np.testing.assert_array_equal(output, by_hand("float16", arithmetic == "exact"))
    for key, expected in plain(policy)[1].items():
        if name.endswith(("jvp", "vjp")):  # That rule is the user's own code, with roundings of its own.
            np.testing.assert_allclose(found[key], expected, rtol=4e-3, atol=4e-3)
        else:
            np.testing.assert_array_equal(found[key], expected)


@pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp"])
def test_an_eager_step_follows_a_custom_rule(name):
    policy = Policy("float16", loss_scale=1)
    eager, compiled = (gradients(FORMS[name], policy, mode)[1] for mode in ("eager", "jit"))
    np.testing.assert_array_equal(eager["w"], compiled["w"])


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("name", ["jit", "closure", "scan", "vmap", "custom_vjp", "while"])
def test_a_block_casts_inside_and_leaves_nothing_in_a_cache(name, arithmetic):
    form, tree = FORMS.get(name, in_while), Tree(PARAMS)
    amp = MixedPrecision(tree, optim.SGD(), Policy("float16", arithmetic=arithmetic))
    before = form(tree.params, X)
    with amp.autocast():
        output = form(tree.params, X)
    np.testing.assert_array_equal(output, by_hand("float16", arithmetic == "exact"))
    np.testing.assert_array_equal(form(tree.params, X), before)
    assert not np.array_equal(output, before)
    assert not jax.config.jax_enable_x64


def products_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield {variable.aval.dtype.name for variable in equation.invars}
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products_in(inner)


@pytest.mark.parametrize("name", FORMS)
def test_every_product_of_both_passes_has_half_operands(name):
    from ampbridge_jax import Functional

    amp = Functional(optim.SGD(), Policy("bfloat16"))
    jaxpr = jax.make_jaxpr(lambda state: amp.step(state, lambda p: FORMS[name](p, X).sum()))(amp.init(PARAMS))
    found = list(products_in(jaxpr.jaxpr))
    assert len(found) >= 3
    assert all(types == {"bfloat16"} for types in found)


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_custom_rules_are_kept(mode):
    @jax.custom_vjp
    def reversed_gradient(x, count):
        return x, count + 1

    reversed_gradient.defvjp(lambda x, count: ((x, count + 1), None), lambda _, g: (-3 * g[0], None))
    params, policy = {"w": np.zeros((8, 2), "f")}, Policy("float16", loss_scale=1)
    _, at_the_kink = gradients(lambda p, x: jax.nn.relu(x @ p["w"]), policy, mode, params)
    _, turned = gradients(lambda p, x: reversed_gradient(x @ p["w"], 1)[0], policy, mode, params)
    assert not at_the_kink["w"].any()
    np.testing.assert_allclose(turned["w"][:, 0], -3 * X.sum(0), atol=0.01)


def test_a_gradient_penalty_is_differentiated_through_the_casts():
    def penalty(p, x):
        return jax.grad(lambda x: jnp.tanh(x @ p["w"][0] + p["b"][0]).sum())(x) ** 2

    expected = jax.jit(jax.grad(lambda p: penalty(p, X).sum()))(PARAMS)["w"]
    for arithmetic in ("native", "exact"):
        _, found = gradients(penalty, Policy("float16", loss_scale=8, arithmetic=arithmetic), "jit")
        assert 1e-5 < np.abs(found["w"] - expected).max() / np.abs(expected).max() < 1e-2


def test_a_half_carry_is_widened_if_a_turn_makes_it_float32():
    def summed(p, x):
        return lax.scan(lambda total, row: (total + row, None), x @ p["w"][0], jnp.full((100, 8), 1e-4))[0]

    with_sum, _ = gradients(summed, Policy("float16", loss_scale=1), "jit")
    without, _ = gradients(lambda p, x: x @ p["w"][0], Policy("float16", loss_scale=1), "jit")
    np.testing.assert_allclose(with_sum - without, 0.01, rtol=2e-3)


def test_an_eager_step_allows_python_to_branch_on_a_value():
    def branching(p, x):
        y = layer(x, p["w"][0], p["b"][0])
        return layer(y, p["w"][1], p["b"][1]) if y.sum() > 0 else y

    output, _ = gradients(branching, Policy("float16", loss_scale=1), "eager")
    np.testing.assert_array_equal(output, by_hand("float16", False))


def test_a_float32_carry_under_exact_is_traced_in_float32_with_a_warning():
    def strict(p, x):
        def turn(h, q):
            return layer(h, q["w"], q["b"]).astype(jnp.float32), None

        return lax.scan(turn, x, p)[0]

    with pytest.warns(AmpWarning, match="traced in float32"):
        output, _ = gradients(strict, Policy("float16", loss_scale=1, arithmetic="exact"), "jit")
    np.testing.assert_array_equal(output, by_hand("float16", True))


@pytest.mark.parametrize("has_product", [True, False])
def test_a_product_that_cannot_be_cast_is_named(has_product):
    from jax.experimental import pallas

    def kernel(x, w, out):
        out[...] = x[...] @ w[...] if has_product else x[...] + w[:4]

    tree = Tree(PARAMS)
    amp = MixedPrecision(tree, optim.SGD(), Policy("float16"))
    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    with (
        pytest.warns(AmpWarning, match="pallas_call") if has_product else contextlib.nullcontext(),
        amp.autocast(),
    ):
        output = call(X, tree.params["w"][0])
    np.testing.assert_allclose(
        output, X @ PARAMS["w"][0] if has_product else X + PARAMS["w"][0, :4], atol=1e-5
    )
