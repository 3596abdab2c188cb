"""Functions that have no half kernel, or that lose their meaning in half, keep float32's results."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import linalg, nn
from paddle.nn.quant import quant_layers

from ampbridge import AmpWarning, MixedPrecision, Policy, optim
from plugins.paddle.support import normal
from plugins.paddle.sweeps.comparing import distance, in_float32, probed, under

POSITIVE = np.array([[4, 1, 0.5], [1, 3, -0.75], [0.5, -0.75, 1.25]], "float32")
"""It is symmetric and positive definite, and a projection gives it exactly in either half dtype."""
B = normal(3, 3)
arithmetics = pytest.mark.parametrize("arithmetic", ["native", "exact"])


def b():
    return paddle.to_tensor(B)


LINALG = {
    **{
        name: lambda x, name=name: getattr(linalg, name)(x)
        for name in [
            "cholesky",
            "cholesky_inverse",
            "norm",
            "matrix_norm",
            "vector_norm",
            "cond",
            "cov",
            "corrcoef",
            "inv",
            "eigvals",
            "matrix_rank",
            "matrix_transpose",
            "svdvals",
            "qr",
            "lu",
            "matrix_exp",
            "det",
            "slogdet",
            "eigvalsh",
            "pinv",
            "diagonal",
        ]
    },
    **{
        name: lambda x, name=name: getattr(linalg, name)(x, x + b().triu() / 4)
        for name in ["vecdot", "cross", "solve", "cholesky_solve", "triangular_solve"]
    },
    **{
        name: lambda x, name=name: [t.abs() for t in getattr(linalg, name)(x)]
        for name in ("svd", "eig", "eigh")
    },
    # Paddle cannot differentiate these five in float32 either.
    "lstsq": lambda x: linalg.lstsq(x.detach(), b())[0],
    "householder_product": lambda x: linalg.householder_product(x.detach(), b()[0]),
    "ormqr": lambda x: linalg.ormqr(x.detach(), b()[0], b()),
    "pca_lowrank": lambda x: linalg.pca_lowrank(x.detach(), center=False)[1],
    "svd_lowrank": lambda x: linalg.svd_lowrank(x.detach())[1],
    "lu_solve": lambda x: linalg.lu_solve(b(), *linalg.lu(x)),
    "lu_unpack": lambda x: linalg.lu_unpack(*linalg.lu(x)),
    "matrix_power": lambda x: linalg.matrix_power(x, 9),
}
PRODUCTS = {"matmul", "multi_dot", "fp8_fp8_half_gemm_fused"}
OTHERS = {
    "method": lambda x: x.cov(),
    "cdist": lambda x: paddle.cdist(x, b() + 5, compute_mode="use_mm_for_euclid_dist"),
    "complex": lambda x: paddle.complex(x, b()) @ paddle.to_tensor(B.astype("complex64") * 1j),
    "polar": lambda x: paddle.polar(x.abs(), b()),
    "fft": lambda x: paddle.fft.irfft(paddle.fft.rfft(x) * paddle.to_tensor([1j, 2])),
    "stft": lambda x: paddle.signal.stft(x.flatten(), 4, 2, window=paddle.to_tensor([0.1, 1, 1, 0.1])),
    "exp": lambda x: (x * 20).exp().cumsum().log(),
    "soft labels": lambda x: F.cross_entropy(x, F.softmax(b()), b()[0].abs(), soft_label=True),
    "log_loss": lambda x: F.log_loss(F.sigmoid(x).reshape([9, 1]), paddle.ones([9, 1])),
    "focal loss": lambda x: F.sigmoid_focal_loss(x, paddle.eye(3)),
    "grid_sample": lambda x: F.grid_sample(x[None, None], b()[None, None, :, :2] / 3),
    "roi_align": lambda x: paddle.vision.ops.roi_align(
        x[None, None], paddle.to_tensor([[0, 0, 2.5, 2]]), paddle.to_tensor([1], "int32"), 2
    ),
    "scatter": lambda x: paddle.zeros([3, 3]).index_add(paddle.to_tensor([0, 0, 2]), 0, x),
    "put_along_axis": lambda x: b().put_along_axis(paddle.to_tensor([[0, 1, 2]]), x[:1], 0),
    "masked_fill": lambda x: F.softmax(x.masked_fill(b() > 0.5, -1e9)),
    "clip_by_norm": lambda x: x * nn.clip.clip_by_norm(x.detach(), 1.0),
    "masked_scatter": lambda x: b().masked_scatter(b() > 0, x),
    "scatter_nd_add": lambda x: paddle.scatter_nd_add(b(), paddle.to_tensor([[0], [0], [2]]), x),
    "broadcast_tensors": lambda x: paddle.broadcast_tensors([x[0].detach(), b()]),
    "lerp": lambda x: paddle.lerp(x, b(), 0.3),
    "isclose": lambda x: x * paddle.isclose(x, paddle.to_tensor(POSITIVE)).astype(x.dtype),
    "normal": lambda x: paddle.distribution.Normal(b(), x.abs()).log_prob(x),
}


def test_every_function_of_linalg_is_covered():
    assert set(linalg.__all__) - PRODUCTS == LINALG.keys()


def giving(values):
    """Return a projection and an input from which it gives these values."""
    values = np.array(values, "float32")
    return nn.Linear(*values.shape, nn.initializer.Assign(values), False), paddle.eye(len(values))


@arithmetics
@pytest.mark.parametrize("name", [*LINALG, *OTHERS])
def test_a_function_of_a_projection_has_float32s_value(name, arithmetic):
    model, x = giving(POSITIVE)

    def loss_fn():
        return probed((LINALG | OTHERS)[name](model(x)))

    true_values, true_gradient = in_float32(model, loss_fn)
    values, gradient = under(Policy("bfloat16", level="O2", arithmetic=arithmetic), model, loss_fn)
    assert distance(values, true_values) < 1e-5
    assert distance(gradient, true_gradient) < 2**-8  # The projection rounds it, once.


GATHERS = {
    "index": lambda h, index: h[index],
    "gather": paddle.gather,
    "index_select": paddle.index_select,
    "take_along_axis": lambda h, index: h.take_along_axis(index[:, None], 0),
    "embedding": lambda h, index: F.embedding(index, h),
    "expand": lambda h, index: h[:1].expand([len(index), 1]),
    "repeat_interleave": lambda h, index: h[:1].repeat_interleave(len(index), 0),
}


@arithmetics
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", GATHERS)
def test_a_row_that_is_taken_4096_times_gets_the_whole_gradient(name, dtype, arithmetic):
    model, x = giving([[1], [2]])
    amp = MixedPrecision(
        model, optim.SGD(0.1), Policy(dtype, level="O2", arithmetic=arithmetic, loss_scale=8)
    )
    for rows in (lambda: model(x), lambda: model.weight):
        with amp.autocast():
            amp.backward(GATHERS[name](rows(), paddle.zeros([4096], "int64")).mean())
        assert amp.gradients()["weight"].tolist() == [[1], [0]]
        amp.update()


def confident_mistake(**settings):
    model, x = giving([[10]])
    amp = MixedPrecision(model, optim.SGD(0.1), Policy(loss_scale=8, **settings))
    report = amp.step(lambda: F.binary_cross_entropy(F.sigmoid(model(x)), paddle.zeros([1, 1])))
    return float(report.loss), model.weight.item()


@arithmetics
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sigmoid_then_cross_entropy_keeps_its_loss_and_gradient(dtype, arithmetic):
    assert confident_mistake(dtype=dtype, level="O2", arithmetic=arithmetic) == pytest.approx(
        (10, 9.9), abs=2e-3
    )


@pytest.mark.parametrize("settings", [{"promote": False}, {"allow_ops": ["activation"]}])
def test_a_policy_that_rounds_the_sigmoid_is_told_the_cure(settings):
    with pytest.warns(AmpWarning, match="binary_cross_entropy_with_logits"):
        confident_mistake(dtype="float16", **settings)


QUANTIZERS = {
    "input": lambda layer: quant_layers.QuantizedLinear(
        layer, activation_quantize_type="moving_average_abs_max"
    ),
    "output": quant_layers.MAOutputScaleLayer,
}


@arithmetics
@pytest.mark.parametrize("name", QUANTIZERS)
def test_fake_quantization_keeps_its_state_in_float32(name, arithmetic):
    def state(policy):
        projection, x = giving(POSITIVE)
        model = QUANTIZERS[name](projection)

        def loss_fn():
            return probed(model(x * 3))

        for _ in range(3):
            under(policy, model, loss_fn) if policy else in_float32(model, loss_fn)
        return np.concatenate(
            [t.numpy().ravel() for key, t in model.named_parameters() if "weight" not in key]
        )

    np.testing.assert_allclose(
        state(Policy("bfloat16", level="O2", arithmetic=arithmetic)), state(None), 1e-6
    )
