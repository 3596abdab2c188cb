"""JAX's functions and stock layers, fed by a half product, forward and backward, against plain JAX in float32."""

import functools

import equinox as eqx  # noqa: F401
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax, nn
from jax.scipy import linalg, ndimage, signal, special, stats  # noqa: F401

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_jax import Tree

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")
POLICIES = {
    "native": Policy("float16", level="O2", loss_scale=1),
    "bfloat16": Policy("bfloat16"),
    "exact": Policy("float16", arithmetic="exact", loss_scale=1),
}
TOLERANCE = 4
"""In units of the half type's epsilon, relative to the largest element of the tensor."""
RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, Y = (RNG.permutation(np.arange(17, 113, 3)).reshape(2, 4, 4) / 128).astype(np.float32)
"""Distinct numbers between 0 and 1 that both half types hold, so the product with the identity keeps them."""
EYE, ROWS, MASK = np.eye(4, dtype=np.float32), np.int32([2, 0, 2, 3]), RNG.random((4, 4)) < 0.6


def named(module, names, call):
    prefix = module.__name__.removeprefix("jax.")
    return {f"{prefix}.{name}": functools.partial(call, getattr(module, name)) for name in names.split()}


def written(text):
    """Each line is an expression in `x` and `y`, and is its own name."""
    return {line.strip(): eval(f"lambda x, y: {line.strip()}") for line in text.strip().splitlines()}


def positive(x):
    """A well-conditioned symmetric matrix, with distinct eigenvalues."""
    return (x + x.T) / 2 + np.diag(np.float32([2, 4, 6, 8]))


def image(x):
    return x.reshape(1, 2, 2, 4)


def unary(function, x, y):
    return function(x)


def binary(function, x, y):
    return function(x, y)


FUNCTIONS = {
    **named(
        jnp,
        """abs negative sign sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos
        arctan sinh cosh tanh arcsinh arctanh sinc i0 floor ceil rint trunc deg2rad nan_to_num real angle frexp modf
        signbit isnan isfinite sum prod mean var std max min ptp median average nansum nanmean nanmax nanvar cumsum
        cumprod nancumsum argmax argmin sort argsort diff gradient trapezoid trace diag tril triu flip rot90 ravel
        transpose cov corrcoef unwrap count_nonzero""",
        unary,
    ),
    **named(
        jnp,
        """add subtract multiply divide power float_power maximum minimum fmax fmod remainder floor_divide hypot arctan2
        logaddexp logaddexp2 copysign heaviside dot matmul vdot inner outer kron tensordot vecdot
        greater isclose append""",
        binary,
    ),
    **named(
        nn,
        """relu relu6 sigmoid softplus sparse_plus sparse_sigmoid soft_sign silu log_sigmoid leaky_relu hard_sigmoid
        hard_silu hard_tanh elu celu selu gelu glu squareplus mish softmax log_softmax logsumexp standardize""",
        lambda function, x, y: function(x * 4 - 2),
    ),
    **named(
        lax,
        "rsqrt logistic erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e cummax cummin cumlogsumexp",
        unary,
    ),
    **named(special, "gammaln gamma logit expit ndtr log_ndtr ndtri entr i1 spence exp1", unary),
    **named(special, "xlogy xlog1py rel_entr kl_div betaln gammainc gammaincc", binary),
    **named(jnp.fft, "fft ifft rfft irfft fft2 fftshift", unary),
    **named(
        jnp.linalg,
        "inv pinv det slogdet cholesky qr eigvalsh svdvals norm matrix_norm vector_norm cond matrix_rank",
        lambda function, x, y: function(positive(x)),
    ),
    **named(linalg, "lu lu_factor", lambda function, x, y: function(positive(x))),
    **written("""
        jnp.linalg.solve(positive(x), y)
        jnp.linalg.lstsq(positive(x), y)[0]
        jnp.linalg.matrix_power(x, 3)
        jnp.linalg.multi_dot([x, y, x])
        jnp.abs(jnp.linalg.eigh(positive(x))[1])
        jnp.abs(jnp.linalg.svd(positive(x))[0])
        linalg.expm(x)
        linalg.solve_triangular(positive(x), y)
        linalg.cho_solve(linalg.cho_factor(positive(x)), y)
        linalg.block_diag(x, y)
        jax.scipy.sparse.linalg.cg(positive(x), y[0])[0]
        jax.scipy.fft.dct(x)
        signal.convolve2d(x, y)
        signal.fftconvolve(x, y)
        ndimage.map_coordinates(x, [y[0] * 3, y[1] * 3], 1)
        stats.norm.logpdf(x, y, 2)
        stats.beta.logpdf(x, 2, y + 1)
        stats.multivariate_normal.logpdf(y, y[0], positive(x))
        special.zeta(3.0, x + 1)
        special.polygamma(1, x)
        jax.image.resize(x, (6, 7), "bilinear")
        jax.image.resize(x, (3, 3), "cubic")
        jax.image.resize(x, (8, 8), "nearest")
        jnp.einsum("ij,jk,kl->il", x, y, x)
        jnp.einsum("ii->i", x)
        jnp.convolve(x[0], y[0])
        jnp.cross(x[:, :3], y[:, :3])
        jnp.polyval(x[0], y)
        jnp.interp(x, jnp.sort(y[0]), y[1])
        jnp.quantile(x, 0.3, axis=0)
        jnp.searchsorted(jnp.sort(x[0]), y[0])
        jnp.histogram(x, 4, (0, 1), weights=y)
        jnp.unique(lax.stop_gradient(x), size=16)
        jnp.clip(x, 0.3, y)
        jnp.where(MASK, x, -1e9) * MASK
        jnp.select([x > 0.5, x > 0.25], [x, y], 2.0)
        jnp.concatenate([x, EYE, y])
        jnp.stack([x, EYE])
        jnp.pad(x, 1, constant_values=0.3)
        jnp.pad(x, 1, "reflect")
        jnp.tile(x, 2)
        jnp.repeat(x, 2, axis=0)
        jnp.roll(x, 1, 0)
        jnp.split(x, 2)
        jnp.take_along_axis(x, ROWS[:, None], 1)
        jnp.take(x, ROWS + 1, axis=0, fill_value=0.3)
        jnp.linspace(x[0], y[0], 5)
        jnp.ldexp(x, 3)
        jnp.nextafter(lax.stop_gradient(x), 1.0)
        jnp.exp(1j * x) * y
        lax.complex(x, y) @ lax.complex(y, x)
        jnp.zeros_like(x).at[ROWS].add(y)
        jnp.asarray(EYE).at[1].set(x[0])
        x.at[ROWS].max(y)
        x.at[1].multiply(y[0], unique_indices=True)
        x.at[1:3].set(0.3)
        x[ROWS, ::-1]
        x ** 3 + 2 ** y
        x.astype(jnp.bfloat16) * y.astype(jnp.float32)
        (x * 8).astype(jnp.int32)
        jax.ops.segment_sum(x, ROWS, 4)
        jax.ops.segment_max(x, ROWS % 3 // 2, 2)
        nn.one_hot(x.argmax(1), 4) * y
        nn.softmax(x, where=MASK | (EYE > 0))
        nn.dot_product_attention(image(x), image(y), image(y), is_causal=True)
        lax.top_k(x, 2)
        lax.approx_max_k(x, 2)
        lax.sort((x, y), num_keys=1)
        lax.clamp(0.3, x, 0.7)
        lax.dynamic_slice(x, (1, 1), (2, 2))
        lax.dynamic_update_slice(x, y[:2], (1, 0))
        lax.reduce(x, 0.0, lambda a, b: a + 2 * a * b + b, (0,))
        lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "SAME")
        lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (1, 1), "VALID")
        lax.reduce_precision(x, 5, 10)
        lax.associative_scan(jnp.add, x)
        lax.conv_general_dilated_patches(x[None, None], (2, 2), (1, 1), "VALID")
        lax.ragged_dot(x, jnp.stack([y, x]), jnp.array([1, 3], jnp.int32))
        lax.map(lambda row: row @ y, x)
        lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ y), x)
        lax.cond(x[0, 0] > 0, jnp.matmul, jnp.add, x, y)
        lax.optimization_barrier((x, y))
        lax.custom_root(lambda r: r * r - x, x, lambda f, r: jnp.sqrt(x), lambda g, b: b / g(jnp.ones_like(b)))
        jax.grad(lambda x: jnp.sum(jnp.tanh(x @ y)))(x)
        jax.jacfwd(lambda v: nn.softmax(v @ y))(x[0])
        jax.vmap(lambda row: lax.pmean(row, "rows") * row, axis_name="rows")(x)
        jax.random.permutation(KEY, x)
        jax.random.normal(KEY, x.shape, jnp.float32) * x
        jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, jnp.float32), lax.stop_gradient(x))
        nnx.max_pool(image(x), (2, 2), padding="SAME")
        nnx.avg_pool(image(x), (2, 2), padding="SAME", count_include_pad=False)
    """),
}

LAYERS = """
    nnx.Linear(4, 4, rngs=rngs) | layer(x)
    nnx.LinearGeneral((2, 4), 3, axis=(-2, -1), rngs=rngs) | layer(image(x))
    nnx.Einsum("ab,bcd->acd", (4, 2, 3), (2, 3), rngs=rngs) | layer(x)
    nnx.Conv(4, 3, (2, 2), rngs=rngs) | layer(image(x))
    nnx.ConvTranspose(4, 3, (2, 2), 2, rngs=rngs) | layer(image(x))
    nnx.Embed(4, 4, rngs=rngs) | layer.attend(layer(ROWS) + x)
    nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs) | layer(x[None], y[None])
    nnx.LayerNorm(4, rngs=rngs) | layer(x)
    nnx.RMSNorm(4, rngs=rngs) | layer(x)
    nnx.GroupNorm(4, 2, rngs=rngs) | layer(image(x))
    nnx.InstanceNorm(4, rngs=rngs) | layer(image(x))
    nnx.BatchNorm(4, rngs=rngs) | layer(x)
    nnx.PReLU() | layer(x - 0.5)
    nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs) | layer(x)
    nnx.WeightNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs) | layer(x)
    nnx.SpectralNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs) | layer(x)
    nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs)) | layer(x[None], seq_lengths=jnp.array([3]), return_carry=True)
    nnx.RNN(nnx.SimpleCell(4, 3, rngs=rngs)) | layer(x[None])
    nnx.Bidirectional(*(nnx.RNN(nnx.GRUCell(4, 3, rngs=rngs)) for _ in "ab")) | layer(x[None])
    eqx.nn.MLP(4, 4, 4, 1, jnp.tanh, key=KEY) | jax.vmap(layer)(x)
    eqx.nn.Conv1d(4, 3, 2, key=KEY) | layer(x)
    eqx.nn.ConvTranspose1d(4, 3, 2, key=KEY) | layer(x)
    eqx.nn.MultiheadAttention(2, 4, key=KEY) | layer(x, y, y)
    eqx.nn.RotaryPositionalEmbedding(4) | layer(x)
    eqx.nn.LayerNorm(4) | jax.vmap(layer)(x)
    eqx.nn.RMSNorm(4) | jax.vmap(layer)(x)
    eqx.nn.GroupNorm(2, 4) | layer(x)
    eqx.nn.WeightNorm(eqx.nn.Linear(4, 4, key=KEY)) | jax.vmap(layer)(x)
    eqx.nn.GRUCell(4, 4, key=KEY) | jax.vmap(layer)(x, y)
    eqx.nn.LSTMCell(4, 4, key=KEY) | jax.vmap(layer)(x, (y, y))
    eqx.nn.AdaptiveAvgPool1d(3) | layer(x)
    linen.Dense(4) | layer(x)
    linen.ConvLocal(3, (2,)) | layer(x[None])
    linen.MultiHeadDotProductAttention(2) | layer(x[None])
    linen.LayerNorm() | layer(x)
    linen.RNN(linen.GRUCell(3)) | layer(x[None])
    linen.RNN(linen.MGUCell(3)) | layer(x[None])
    linen.RNN(linen.ConvLSTMCell(2, (2,))) | layer(image(x))
"""
QUICK = (
    "numpy.var",
    "numpy.frexp",
    "nn.gelu",
    "nn.softmax",
    "numpy.linalg.inv",
    "x.at[ROWS].max(y)",
    "scipy.special.exp1",
)


class Batch:
    """Cases that share one step, since compiling it takes longer than they do. Each has operands of its own.

    A case is `call(layer, x, y)` and its layer, by name.
    """

    def __init__(self, cases):
        self.calls = {name: call for name, (call, _) in cases.items()}
        layers = [layer for _, layer in cases.values()]
        self.modules = nnx.List([layer if isinstance(layer, nnx.Module) else None for layer in layers])
        trees = [None if isinstance(layer, nnx.Module) else layer for layer in layers]
        self.operands = np.stack([[X, Y]] * len(cases))
        self.tree = Tree({"operands": self.operands, "identity": EYE, "layers": trees}, frozen="identity")

    def results(self, params, modules):
        fed, loss, results = params["operands"] @ params["identity"], 0, []
        for place, (name, call) in enumerate(self.calls.items()):
            try:
                layer = params["layers"][place] if modules[place] is None else modules[place]
                leaves = jax.tree.leaves(call(layer, fed[place, 0], fed[place, 1]))
            except Exception as error:
                error.add_note(name)
                raise
            results.append(
                [part for z in leaves for part in ((z.real, z.imag) if jnp.iscomplexobj(z) else (z,))]
            )
            for z in results[-1]:
                loss += jnp.sum(
                    z * (np.random.default_rng(1).integers(1, 8, np.shape(z)) / 8).astype(np.float32)
                )
        return loss, results

    def in_float32(self):
        def loss(operands):
            return self.results(self.tree.params | {"operands": operands}, nnx.clone(self.modules))

        return jax.jit(jax.grad(loss, has_aux=True))(self.operands)

    def under(self, policy):
        amp = MixedPrecision([self.tree, self.modules], optim.SGD(1.0), policy)
        report = amp.compile(lambda: self.results(self.tree.params, self.modules), "jit")()
        assert report.applied
        return self.operands - amp.master_weights()["0.operands"], report.extras

    def assert_close(self, policy):
        expected, limit, wrong = self.in_float32(), TOLERANCE * float(jnp.finfo(policy.dtype).eps), []
        for name, *found in zip(self.calls, *expected, *self.under(policy), strict=True):
            for place, (true, ours) in enumerate(
                zip([found[0], *found[1]], [found[2], *found[3]], strict=True)
            ):
                assert (ours.shape, ours.dtype.kind == "i") == (true.shape, true.dtype.kind == "i"), name
                ours, true = np.asarray(ours, float), np.asarray(true, float)
                if not (gap := np.abs(ours - true).max() / max(np.abs(true).max(), 0.1)) <= limit:
                    wrong.append(f"{name}: {f'result {place}' if place else 'the gradient'} is {gap:.2g} off")
        assert not wrong, "\n".join(wrong)


def in_batches(names, size):
    return [
        pytest.param(names[start : start + size], id=f"from {names[start]}", marks=pytest.mark.long)
        for start in range(0, len(names), size)
    ]


@pytest.mark.parametrize("policy", ["native", pytest.param("bfloat16", marks=pytest.mark.long), "exact"])
@pytest.mark.parametrize("names", [pytest.param(QUICK, id="a few"), *in_batches(list(FUNCTIONS), 20)])
def test_functions(names, policy):
    cases = {name: (lambda _, x, y, name=name: FUNCTIONS[name](x, y), None) for name in names}
    Batch(cases).assert_close(POLICIES[policy])


def layer_case(line):
    made, used = line.split(" | ")
    layer, call = eval(made, globals() | {"rngs": nnx.Rngs(0)}), eval(f"lambda layer, x, y: {used}")
    if not isinstance(layer, linen.Module):
        return call, layer
    variables = jax.jit(lambda: call(functools.partial(layer.init, KEY), X, Y))()
    return lambda variables, x, y: call(functools.partial(layer.apply, variables), x, y), variables


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("lines", in_batches([line.strip() for line in LAYERS.strip().splitlines()], 7))
def test_layers(lines, policy):
    Batch({line: layer_case(line) for line in lines}).assert_close(POLICIES[policy])
