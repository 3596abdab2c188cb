"""What `native` runs in which type between the products."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ampbridge_jax
from ampbridge import MixedPrecision, Policy, optim
from ampbridge_jax import Functional, Tree

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 8)), jnp.float32)
EYE = {"w": jnp.eye(8)}


def applied(function, x=X, params=EYE, **settings):
    amp = Functional(optim.SGD(), Policy("float16", **settings))
    return np.asarray(jax.jit(lambda state, x: amp.apply(state, function, x))(amp.init(params), x))


def half(x):
    return np.asarray(x).astype("float16").astype("f")


def is_half(x):
    return np.array_equal(x, half(x))


HAZARDS = {
    "square": lambda y: (y * y).mean(),
    "power": lambda y: (y**2).mean(),
    "variance": lambda y: y.var(),
    "exp": lambda y: jnp.exp(y / 40).sum(),
    "mask": lambda y: jax.nn.softmax(jnp.where(jnp.arange(4)[:, None] > 0, y / 300, -1e9)),
    "added mask": lambda y: jax.nn.softmax(y / 300 + (jnp.arange(4)[:, None] == 0) * -1e30),
    "epsilon": lambda y: lax.rsqrt(y * 0 + 1e-12),
    "quotient": lambda y: y / (y * 1e-4 * 1e-2 + 1e-4),
    "running sum": lambda y: jnp.cumsum(jnp.tile(jnp.abs(y), 64), axis=1),
    "gelu": jax.nn.gelu,
}


@pytest.mark.parametrize("name", HAZARDS)
def test_what_float16_cannot_hold_is_computed_in_float32(name):
    x = jnp.asarray(half(jnp.abs(X) * 300 + 1))
    np.testing.assert_allclose(
        applied(lambda p, x: HAZARDS[name](x @ p["w"]), x), HAZARDS[name](x), rtol=2e-2
    )


def test_activations_stay_half_between_products_and_a_softmax_does_not():
    assert is_half(applied(lambda p, x: jax.nn.gelu(x @ p["w"]) * 0.3 + jnp.tanh(x @ p["w"])))
    assert not is_half(applied(lambda p, x: jax.nn.softmax(x @ p["w"])))
    assert not is_half(applied(lambda p, x: x @ p["w"] + x))


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("softmax", jax.nn.softmax),
        ("norm", jax.nn.standardize),
        ("activation", jax.nn.silu),
        ("elementwise", lambda x: x * x[::-1]),
    ],
)
def test_each_kind_of_operation_can_be_allowed_and_denied(kind, function):
    allowed = applied(lambda p, x: function(x) + 0 * x, allow_ops=kind)
    denied = applied(lambda p, x: function(x @ p["w"]) + 0 * x, deny_ops=kind)
    assert is_half(allowed)
    assert not is_half(denied)
    np.testing.assert_allclose(denied, function(half(X)), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(allowed, denied, rtol=3e-3, atol=1e-3)


def test_linear_and_matmul_are_told_apart():
    def both(p, x):
        return jnp.stack([x @ p["w"].T, x @ jnp.eye(8)])

    assert [is_half(y) for y in applied(both, deny_ops="linear")] == [False, True]
    assert [is_half(y) for y in applied(both, deny_ops="matmul")] == [True, False]


def test_a_pytree_has_layers_by_its_keys_and_norms_by_their_names():
    params = {name: {"w": jnp.eye(8) * 1.0001} for name in ("body", "head", "ln_f")}

    def each(p, x):
        return jnp.stack([x @ p["body"]["w"], x @ p["head"]["w"], x * p["ln_f"]["w"][jnp.zeros((), int), 0]])

    body, head, norm = applied(each, params=params, level="O2", deny_layers="head")
    np.testing.assert_array_equal(body, half(X))
    np.testing.assert_allclose([head, norm], [X * 1.0001] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "features", "form"),
    [
        ((6000,), (3,), "...i,ij->...j"),
        ((60, 100), (2, 3), "...i,ijk->...jk"),
        ((6000,), (3, 1), "ni,ijk->njk"),
        ((6000,), (1,), "...i,ij->...j"),
    ],
)
@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_a_biass_gradient_is_summed_in_float32(rows, features, form, wrap):
    """In float16, a sum of ones stops at 2048, and one of these in any order is off."""
    amp = Functional(optim.SGD(1.0), Policy("float16", loss_scale=1))
    slope = half(np.random.default_rng(0).uniform(1, 2, rows + features))
    slope -= np.where(np.arange(rows[0]) < rows[0] / 2, 0, 3).reshape(-1, *[1] * (slope.ndim - 1))

    def step(state, x):
        return amp.step(state, lambda p: jnp.sum((jnp.einsum(form, x, p["w"]) + p["b"]) * slope))[0]

    state = amp.init({"w": jnp.ones((2, *features)), "b": jnp.zeros(features)})
    found = amp.params(wrap(step)(state, jnp.zeros((*rows, 2))))["b"]
    np.testing.assert_allclose(-found, slope.sum(tuple(range(len(rows))), float), rtol=1e-3, atol=0.02)


def in_turns(row, image):
    return lax.map(lambda x: x + row, image.reshape(-1, 4)).reshape(image.shape)


REPEATS = {
    "a parameter": lambda p, image: jnp.concatenate([jnp.broadcast_to(p["w"], (64, 63, 4)), image[:, :1]], 1),
    "a parameter that bounds": lambda p, image: jnp.maximum(image, p["w"]),
    "an embedding's row": lambda p, image: image + p["w"][jnp.zeros(1, int)],
    "gathered": lambda p, image: (jnp.ones((1, 1)) @ p["w"])[jnp.zeros((64, 64), int)],
    "with another of its size": lambda p, image: (
        jnp.zeros((32, 32, 1, 4)) @ p["other"] + jnp.ones((1, 1, 1024, 1)) @ p["w"]
    ).reshape(-1, 64, 4),
    "as padding": lambda p, image: lax.pad(
        image[:, :1], (jnp.ones(1) @ p["w"])[0], [(0, 0, 0), (0, 63, 0), (0, 0, 0)]
    ),
    "in each turn of a scan": lambda p, image: in_turns(jnp.ones(1) @ p["w"], image),
    "a parameter in each turn": lambda p, image: in_turns(p["w"][0], image),
    "carried through a scan": lambda p, image: lax.scan(
        lambda row, x: (row, x + row), jnp.ones(1) @ p["w"], image.reshape(-1, 4)
    )[1].reshape(image.shape),
    "under vmap": lambda p, image: jax.vmap(jax.vmap(lambda x: x + jnp.ones(1) @ p["w"]))(image),
    "in the model's own bfloat16": lambda p, image: image.astype("bfloat16") + p["w"].astype("bfloat16"),
}


@pytest.mark.parametrize("settings", [{"level": "O2"}, {"level": "O2", "master_weights": False}], ids=str)
@pytest.mark.parametrize("name", REPEATS)
def test_the_gradient_of_a_repeated_value_is_summed_in_float32(name, settings):
    amp, slope = Functional(optim.SGD(1.0), Policy("bfloat16", **settings)), np.linspace(1, 2, 64)[:, None]
    params = {"w": jnp.ones((1, 4)), "other": jnp.ones((4, 4))}

    def loss_fn(p):
        return jnp.sum(REPEATS[name](p, jnp.zeros((64, 64, 4)) @ p["other"]) * slope)

    state = jax.jit(lambda state: amp.step(state, loss_fn)[0])(amp.init(params))
    # In the model's own bfloat16, plain JAX loses the sum too.
    use = REPEATS["an embedding's row" if "own" in name else name]
    expected = jax.grad(lambda p: jnp.sum(use(p, jnp.zeros((64, 64, 4)) @ p["other"]) * slope))(params)["w"]
    np.testing.assert_allclose(1 - np.float32(amp.params(state)["w"]), expected, rtol=2**-7)


def test_a_broadcast_can_be_exported_with_a_symbolic_length():
    amp = Functional(optim.SGD(), Policy("bfloat16"))

    def gated(p, x):
        gate = x[:1] @ p["w"]
        return x @ p["w"] * gate + jnp.broadcast_to(gate, x.shape)

    function = jax.jit(lambda x: amp.apply(state, gated, x))
    state, shape = amp.init(EYE), jax.export.symbolic_shape("n, 8")
    exported = jax.export.export(function)(jax.ShapeDtypeStruct(shape, "float32"))
    np.testing.assert_array_equal(exported.call(X), function(X))


def test_float32_islands():
    def island(p, x):
        with ampbridge_jax.float32():
            return x @ p["w"]

    positions = jnp.arange(2040.0, 2056)
    np.testing.assert_array_equal(applied(island), X)
    np.testing.assert_array_equal(applied(lambda p, x: jax.jit(island)(p, x), arithmetic="exact"), X)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: island(EYE, x).sum()))(X), np.ones((4, 8)))
    np.testing.assert_array_equal(applied(lambda p, x: jnp.matmul(x, jnp.eye(8), precision="highest")), X)
    np.testing.assert_array_equal(
        applied(lambda p, x: jnp.einsum("i,j->ij", x, jnp.ones(1)), positions)[:, 0], positions
    )


def test_the_models_own_casts_are_kept():
    output = applied(lambda p, x: (x @ p["w"]).astype(jnp.bfloat16))
    np.testing.assert_array_equal(output, half(X).astype(jnp.bfloat16), strict=True)


def test_a_block_is_for_one_thread_and_blocks_nest():
    tree, other, seen = Tree(EYE), Tree(EYE), []
    amp, full = (
        MixedPrecision(t, optim.SGD(), Policy(dtype)) for t, dtype in ((tree, "float16"), (other, "float32"))
    )
    with amp.autocast():
        thread = threading.Thread(target=lambda: seen.append(X @ tree.params["w"]))
        thread.start()
        thread.join()
        with full.autocast():
            seen.append(X @ tree.params["w"])
        seen.append(X @ tree.params["w"])
    assert [is_half(y) for y in seen] == [False, False, True]


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_a_step_inside_a_block_is_seen_by_the_rest_of_it(arithmetic):
    tree = Tree(EYE)
    amp = MixedPrecision(
        tree, optim.SGD(1), Policy("float16", loss_scale=1, deny_ops="matmul", arithmetic=arithmetic)
    )
    with amp.autocast():
        amp.step(lambda: jnp.trace(tree.params["w"]) / 2)
        output = X @ tree.params["w"]
    np.testing.assert_array_equal(output, half(X) / 2)
