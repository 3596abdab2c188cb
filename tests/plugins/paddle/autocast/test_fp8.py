"""Emulated FP8, against ml_dtypes and the NumPy reference."""

import ml_dtypes
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn, static
from paddle.distributed.fleet.utils import recompute

from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge.backend import round_array
from ampbridge.equivalence.low_precision import quantized
from ampbridge_paddle.autocast.fp8 import quantizing
from ampbridge_paddle.state import to_numpy
from ampbridge_paddle.terms import Term
from ampbridge_paddle.testing import legacy_ops, programs
from plugins.paddle.support import MODES, Run, allocated, long_unless, needs, normal

RECIPES = ("tensorwise", "rowwise", "mx")
arithmetics = pytest.mark.parametrize("arithmetic", ["native", "exact"])


def bfloat16(x):
    return round_array(np.asarray(x, np.float32), "bfloat16")


def spread(*shape, seed=0):
    """Half values whose rows and columns differ in size, so that it matters which share a scale."""
    sizes = 4 ** normal(*shape[:-1], 1, seed=seed + 10) * 4 ** normal(shape[-1], seed=seed + 20)
    return bfloat16(normal(*shape, seed=seed) * sizes)


def evaluated(mode, function, x):
    with programs.entered(mode):
        function = (
            paddle.jit.to_static(function, full_graph=True, backend=None) if mode == "to_static" else function
        )
        return programs.function(lambda x: {"y": function(x)})(x)["y"]


@pytest.mark.parametrize("mode", [*MODES, "host"])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_rounding_agrees_with_ml_dtypes_on_every_code_and_tie(name, mode):
    dtype = getattr(ml_dtypes, name)
    codes = np.arange(128, dtype=np.uint8).view(dtype).astype(np.float32)
    codes = codes[np.isfinite(codes)]
    points = np.concatenate([codes, (codes[1:] + codes[:-1]) / 2])
    x = np.concatenate(
        [points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(np.inf))]
    )
    if mode == "host":
        x = np.concatenate([x, -x])
        quantizing.round_fp8_on_host(found := x.copy(), name)
    else:
        found = evaluated(mode, paddle.jit.not_to_static(lambda x: quantizing.round_fp8(x, name)), x)
    np.testing.assert_array_equal(found, x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("mode", MODES)
def test_the_power_below_is_right_at_every_power_and_beside_it(mode):
    powers = np.ldexp(np.float32(1), np.arange(-126, 128))
    above, below = (np.nextafter(powers, np.float32(to)) for to in (np.inf, 0))
    x = np.concatenate([powers, above, below[1:], powers * 1.5, [np.finfo(np.float32).max]])
    found = evaluated(mode, paddle.jit.not_to_static(lambda x: quantizing.power_below(Term(x)).tensor), x)
    np.testing.assert_array_equal(found, np.ldexp(0.5, np.frexp(x)[1]))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("how", [quantizing.quantized, quantizing.by_operators])
def test_a_matrix_is_quantized_as_the_reference_does(how, recipe):
    wild = spread(70, 45)
    wild[3], wild[:, 4], wild[5], wild[40:, 33:] = 0, 0, wild[5] * 2.0**90, wild[40:, 33:] * 2.0**-105
    broken = spread(64, 64)
    broken[1, 2], broken[40, 50], broken[41, 3] = np.inf, np.nan, -np.inf
    for x in (spread(300, 260), spread(40, 1100), spread(3, 5), wild, broken, np.zeros((2, 2), np.float32)):
        x = np.where(np.abs(x) < 2.0**-126, 0, x)
        for axis, is_gradient in ((0, False), (1, False), (1, True)):
            with np.errstate(all="ignore"):
                expected = quantized(x, axis, recipe, is_gradient=is_gradient)
            np.testing.assert_array_equal(
                how(paddle.to_tensor(x), axis, recipe, is_gradient).numpy(), expected
            )


X, W, SLOPE = spread(2, 20, 36), spread(36, 34, seed=1), spread(2, 20, 34, seed=2)


def products(recipe, x=X, slope=SLOPE):
    """A linear layer's output, and the gradients of its input and its weight."""
    rows, g = x.reshape(-1, 36), slope.reshape(-1, 34)
    return [
        (quantized(rows, 1, recipe) @ quantized(W, 0, recipe)).reshape(slope.shape),
        (quantized(g, 1, recipe, is_gradient=True) @ quantized(W, 1, recipe).T).reshape(x.shape),
        quantized(rows, 0, recipe).T @ quantized(g, 0, recipe, is_gradient=True),
    ]


def assert_rounded(found, expected):
    """Each is the true value rounded to bfloat16. float32 may sum to the other side of a tie."""
    for ours, theirs in zip(found, expected, strict=True):
        assert np.mean(bfloat16(ours) != bfloat16(theirs)) < 0.01
        np.testing.assert_allclose(ours, theirs, rtol=2**-7, atol=1e-6 * np.abs(theirs).max())


class Layer(nn.Layer):
    """`shift` is added to the input, so that its gradient is the input's."""

    def __init__(self, form, shift=X.shape):
        super().__init__()
        self.form = form
        self.w = self.create_parameter(W.shape, default_initializer=nn.initializer.Assign(W))
        self.shift = self.create_parameter(shift, is_bias=True)

    def forward(self, x):
        return self.form(x + self.shift, self.w)


def run_of(model, recipe="mx", **settings):
    """A step that moves the weights by 2^20 times their gradients, so that float32 holds those whole."""
    amp = MixedPrecision(model, optim.SGD(2.0**20), Policy("bfloat16", fp8=recipe, **settings))
    if not paddle.in_dynamic_mode():
        static.Executor().run(static.default_startup_program())
    return amp


def loss_of(mode, model):
    total = legacy_ops.reduce_sum if mode == "static" else paddle.sum
    return lambda x, slope: (total((y := model(x)) * slope), y)


def gradients(amp):
    after = amp.master_weights()
    return [-after["shift"] / 2**20, (W - after["w"]) / 2**20]


def stepped(mode, form, recipe="mx", **settings):
    with programs.entered(mode):
        amp = run_of(model := Layer(form), recipe, **settings)
        step = amp.compile(loss_of(mode, model), mode)
        return [programs.function(lambda *batch: {"y": step(*batch).extras})(X, SLOPE)["y"], *gradients(amp)]


def swapped(x):
    return paddle.transpose(x, [0, 2, 1])


def added(add):
    def form(x, w):
        return add(paddle.zeros([40, 34]), x.reshape([40, 36]), w, alpha=2.0).reshape([2, 20, 34]) / 2

    return form


FORMS = {
    "linear": F.linear,
    "operator": lambda x, w: x @ w,
    "transposed weight": lambda x, w: paddle.matmul(x, w.T, transpose_y=True),
    "transposed input": lambda x, w: paddle.matmul(x=swapped(x), y=w, transpose_x=True),
    "weight first": lambda x, w: swapped(w.T @ swapped(x)),
    "broadcast weight": lambda x, w: x @ w.unsqueeze(0),
    "einsum": lambda x, w: paddle.einsum("bti,io->bto", x, w),
    "implicit einsum": lambda x, w: paddle.einsum("io, ...i", w, x),
    "heads out": lambda x, w: (
        paddle.einsum("bti,ihd->hbtd", x, w.reshape([36, 2, 17])).transpose([1, 2, 0, 3]).flatten(2)
    ),
    "heads in": lambda x, w: paddle.einsum("bthd,hdo->bto", x.reshape([2, 20, 4, 9]), w.reshape([4, 9, 34])),
    "tensordot": lambda x, w: paddle.tensordot(x, w, 1),
    "addmm": added(paddle.addmm),
    "addmm_": added(paddle.addmm_),
    "recomputed": lambda x, w: recompute(lambda x: F.linear(x, w), x),
    "recomputed without reentry": lambda x, w: recompute(lambda x: F.linear(x, w), x, use_reentrant=False),
}


@pytest.mark.parametrize("settings", [{}, {"level": "O2"}, {"arithmetic": "exact"}], ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_a_linear_product_is_quantized(name, settings):
    assert_rounded(stepped("dygraph", FORMS[name], **settings), products("mx"))


@pytest.mark.long
@pytest.mark.parametrize("mode", ["pir", "to_static"])
@pytest.mark.parametrize("name", [name for name in FORMS if name != "addmm_"])
def test_each_form_in_a_program(name, mode):
    assert_rounded(stepped(mode, FORMS[name], "rowwise"), products("rowwise"))


def test_the_legacy_operator_with_its_attributes():
    def form(x, w):
        result = static.default_main_program().current_block().create_var(dtype=x.dtype)
        inputs = {"Y": paddle.transpose(w, [1, 0]), "X": x}
        result.block.append_op(
            type="matmul_v2", inputs=inputs, outputs={"Out": result}, attrs={"trans_y": True}
        )
        return result

    assert_rounded(stepped("static", form, "tensorwise"), products("tensorwise"))


def test_a_vector_is_one_row():
    amp = run_of(model := Layer(lambda x, w: paddle.mv(w.T, x), [36]), "rowwise")
    y = amp.step(loss_of("dygraph", model), *map(paddle.to_tensor, (X[0, 0], SLOPE[0, 0]))).extras
    assert_rounded([to_numpy(y), *gradients(amp)], products("rowwise", X[0, 0], SLOPE[0, 0]))


@pytest.mark.parametrize(
    ("mode", "recipe"), [long_unless(r == "mx", m, r) for m in programs.PROGRAM_MODES for r in RECIPES]
)
def test_sizes_that_a_program_does_not_know(mode, recipe):
    with programs.entered(mode):
        amp = run_of(model := Layer(F.linear, [1]), recipe)
        x, slope = static.data("x", [None, None, 36]), static.data("slope", [None, None, 34])
        y = amp.step(loss_of(mode, model), x, slope).extras
        assert list(y.shape) == [-1, -1, 34]
        start, executor = amp.state_dict(), static.Executor()
        for length in (20, 16, 3):
            amp.load_state_dict(start)
            x, slope = X[:, :length].copy(), SLOPE[:, :length].copy()
            (found,) = executor.run(feed={"x": x, "slope": slope}, fetch_list=[y])
            assert_rounded([found, gradients(amp)[1]], products(recipe, x, slope)[::2])


def in_branch(x, w):
    return static.nn.cond(paddle.sum(w * w) > 0, lambda: F.linear(x, w), lambda: F.linear(x * 2, w))


def in_loop(x, w):
    start = [paddle.full([], 0, "int64"), F.linear(x, w) * 0]
    return static.nn.while_loop(lambda i, y: i < 2, lambda i, y: [i + 1, y + F.linear(x / 2, w)], start)[1]


@pytest.mark.parametrize(
    ("form", "recipe"),
    [long_unless((f, r) == (in_branch, "mx"), f, r) for f in (in_branch, in_loop) for r in RECIPES[::2]],
)
def test_a_product_inside_control_flow(form, recipe):
    assert_rounded(stepped("pir", form, recipe), products(recipe))


@pytest.mark.parametrize("mode", ["dygraph", long_unless(False, "pir")])
def test_a_gradient_inside_the_loss_is_quantized_and_can_be_differentiated(mode):
    with programs.entered(mode):
        amp = run_of(model := Layer(F.linear))

        def loss_fn(x, slope):
            total = paddle.sum(F.linear(moved := x + model.shift, model.w) * slope)
            is_eager = mode == "dygraph"
            (found,) = (
                paddle.grad(total, moved, create_graph=True) if is_eager else static.gradients(total, moved)
            )
            return paddle.sum(found * x), found

        found = programs.function(lambda *batch: {"g": amp.step(loss_fn, *batch).extras})(X, SLOPE)["g"]
        assert_rounded([found, gradients(amp)[1]], products("mx")[1:])


@arithmetics
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_frozen_weight_is_quantized(dtype, arithmetic):
    model = Layer(F.linear)
    model.w = model.create_parameter(W.shape, dtype=dtype, is_bias=True)
    model.w.set_value(paddle.to_tensor(W).astype(dtype))
    model.w.stop_gradient = True
    amp = run_of(model, arithmetic=arithmetic)
    y = amp.step(loss_of("dygraph", model), paddle.to_tensor(X), paddle.to_tensor(SLOPE)).extras
    assert_rounded([to_numpy(y), gradients(amp)[0]], products("mx")[:2])


@needs("compat.nn.MultiheadAttention")
@pytest.mark.parametrize("mode", ["dygraph", long_unless(False, "to_static")])
def test_a_packed_projection_is_quantized_as_three_layers_are(mode):
    def trained(inputs):
        model = paddle.compat.nn.MultiheadAttention(36, 2, batch_first=True)

        def loss_fn(x):
            return model(*inputs(x))[0].square().mean()

        run = Run(mode, model, loss_fn, Policy("bfloat16", fp8="tensorwise", arithmetic="exact"))
        return run.step(normal(2, 5, 36))["loss"], run.moved()

    # For inputs that are not one tensor, the layer itself takes its weight apart.
    np.testing.assert_equal(trained(lambda x: (x, x, x)), trained(lambda x: (x, x + 0, x + 0)))


def output(model, x, **settings):
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", **settings))
    with amp.autocast():
        return to_numpy(paddle.utils.flatten(model(paddle.to_tensor(x)))[0])


OUTSIDE = {
    "convolution": lambda: nn.Conv1D(20, 4, 1),
    "stack": lambda: nn.GRU(36, 8),
    "cell": lambda: nn.RNN(nn.LSTMCell(36, 8)),
    "a computed weight": lambda: nn.utils.weight_norm(nn.Linear(36, 8)),
    "bilinear": lambda: Layer(lambda x, w: F.bilinear(x[0], x[0, :, :17], w.reshape([2, 36, 17]))),
    "two activations": lambda: Layer(lambda x, w: x @ swapped(x)),
    "a matrix for each sample": lambda: Layer(lambda x, w: x @ w.reshape([2, 36, 17])),
    "a vector": lambda: Layer(lambda x, w: x @ w[:, 0]),
}


@arithmetics
@pytest.mark.parametrize("name", OUTSIDE)
def test_what_is_no_linear_layer_stays_out(name, arithmetic):
    model = OUTSIDE[name]()
    np.testing.assert_array_equal(*(output(model, X, fp8=fp8, arithmetic=arithmetic) for fp8 in ("mx", None)))


class OwnCell(nn.SimpleRNNCell):
    def __init__(self):
        super().__init__(36, 36)
        self.first = nn.Linear(36, 36)

    def forward(self, x):
        return super().forward(self.first(x))


def test_a_linear_layer_inside_a_cell_is_quantized():
    model = OwnCell()
    assert (output(model, X[0], fp8="mx") != output(model, X[0])).any()
    np.testing.assert_array_equal(output(model, X[0], fp8="mx", half_layers="first"), output(model, X[0]))


class Outer(nn.Layer):
    """It uses its inner layer's weight without calling that layer."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(34, 36)

    def forward(self, x):
        return x @ self.inner.weight.T


def test_a_weight_follows_its_own_layers_verdict():
    model = Outer()
    assert (output(model, X, fp8="mx") != output(model, X)).any()
    np.testing.assert_array_equal(output(model, X, fp8="mx", half_layers="inner"), output(model, X))


def test_the_models_own_float32_block_is_obeyed():
    def form(x, w):
        with paddle.amp.auto_cast(enable=False):
            return x @ w

    np.testing.assert_array_equal(output(Layer(form), X, fp8="mx"), output(Layer(form), X))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, w: paddle.linalg.multi_dot([x[0], w]),
        lambda x, w: paddle.einsum("bti,io,btj->bo", x, w, x),
    ],
)
def test_a_weight_that_cannot_be_reached_is_refused(form):
    model = nn.Sequential(Layer(form))
    with pytest.raises(AmpError, match="fp8 cannot reach.*half_layers"):
        output(model, X, fp8="mx")
    np.testing.assert_array_equal(output(model, X, fp8="mx", half_layers="0"), output(model, X))


def test_fc_is_quantized_in_pir_and_refused_in_the_legacy_ir():
    def through_fc():
        with run_of(Layer(F.linear)).autocast():
            return static.nn.fc(static.data("x", X[0].shape), 34, weight_attr=nn.initializer.Assign(W))

    with programs.entered("static"), pytest.raises(AmpError, match="cannot reach"):
        through_fc()
    with programs.entered("pir"):
        y, executor = through_fc(), static.Executor()
        executor.run(static.default_startup_program())
        assert_rounded(executor.run(feed={"x": X[0]}, fetch_list=[y]), products("mx", X[0], SLOPE[0])[:1])


def test_a_product_that_does_not_fit_gets_paddles_own_error():
    with pytest.raises(ValueError, match="(?i)dim|width"):
        output(Layer(lambda x, w: x @ w.T), X, fp8="mx")


def test_the_backward_pass_holds_no_more_than_without_fp8():
    model, x, held = nn.Sequential(*[nn.Linear(128, 128) for _ in range(4)]), normal(4, 64, 128), []

    def loss_fn(x):
        before = allocated()
        loss = model(x).mean()
        held.append(allocated() - before)
        return loss

    for fp8 in ("mx", None):
        Run("dygraph", model, loss_fn, Policy("bfloat16", fp8=fp8)).step(x)
    assert held[0] <= 1.05 * held[1]


@pytest.mark.long
@pytest.mark.parametrize("mode", programs.PROGRAM_MODES)
def test_a_gradient_that_is_appended_outside_autocast_passes_straight_through(mode):
    with programs.entered(mode):
        amp = run_of(model := Layer(F.linear), "rowwise")
        x, slope = static.data("x", X.shape), static.data("slope", SLOPE.shape)
        with amp.autocast():
            loss, _ = loss_of(mode, model)(x, slope)
        found = static.Executor().run(
            feed={"x": X, "slope": SLOPE}, fetch_list=static.gradients(loss, model.shift)
        )
        assert_rounded(found, [SLOPE @ quantized(W, 0, "rowwise").T])
