"""torch's built-in layers under `exact`. The sweep in tests/porting takes them as its reference."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from ampbridge import MixedPrecision, Policy, optim

pytestmark = pytest.mark.cpu
ROWS, SEQUENCES, IMAGES, VOLUMES = (4, 6), (3, 4, 6), (2, 4, 5, 7), (2, 4, 3, 4, 5)
CLASSES = torch.tensor([0, 5, 2, 2])
SIGNS = torch.tensor([1, -1, 1, -1])


def case(layer, *inputs, call=lambda layer, *inputs: layer(*inputs)):
    """An input is a shape, which stands for normal values, or a tensor."""
    name = type(layer).__name__ + f"({layer.extra_repr()})"[:60]
    return pytest.param(layer, inputs, call, id=name)


def of_probabilities(layer, x, target):
    return layer(x.sigmoid(), target.sigmoid())


def with_mask(layer, x):
    return layer(x, x, x, key_padding_mask=torch.arange(4) >= torch.tensor([[4], [2], [3]]))


# The settings that `exact` rounds to float32 are float32 numbers here.
EPS = 2.0**-17
ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.25), nn.PReLU(6), nn.RReLU().eval(), nn.ELU(0.75), nn.CELU(0.7)),
    *(nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Sigmoid(), nn.LogSigmoid(), nn.Tanh()),
    *(nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh(-0.3, 0.7), nn.Hardshrink(0.3), nn.Softshrink(0.3)),
    *(nn.Softplus(0.7), nn.Softsign(), nn.Tanhshrink(), nn.Threshold(0.1, 0.3), nn.GLU()),
    *(
        nn.CELU(0.3),
        nn.CELU(0.3, inplace=True),
        nn.Hardsigmoid(inplace=True),
        nn.Softmax(-1),
        nn.Softmin(-1),
        nn.LogSoftmax(-1),
    ),
]
OF_IMAGES = [
    *(nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect", groups=2), nn.ConvTranspose2d(4, 3, 3, 2)),
    *(nn.MaxPool2d(2), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.LPPool2d(2, 2)),
    *(nn.AdaptiveAvgPool2d((3, 3)), nn.AdaptiveMaxPool2d((3, 3)), nn.ConstantPad2d(1, 0.1), nn.Unfold(2)),
    *(nn.BatchNorm2d(4, EPS), nn.BatchNorm2d(4, EPS).eval(), nn.InstanceNorm2d(4, EPS, affine=True)),
    *(nn.GroupNorm(2, 4, EPS), nn.LocalResponseNorm(3, 0.1, 0.7, 1.3), nn.PixelShuffle(2)),
    *(nn.Upsample((7, 9), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")),
    nn.Upsample(scale_factor=1.7, mode="bilinear"),
    nn.Upsample((7, 9), mode="bilinear", align_corners=True),
]
OF_SEQUENCES = [
    *(nn.Linear(6, 5), nn.Conv1d(4, 3, 3), nn.AvgPool1d(3), nn.LayerNorm(6, EPS), nn.RMSNorm(6, EPS)),
    *(nn.LSTM(6, 5, 2, bidirectional=True), nn.LSTM(6, 5, proj_size=2), nn.GRU(6, 5, 2)),
    *(nn.RNN(6, 5), nn.RNN(6, 5, nonlinearity="relu", bias=False), nn.Upsample(11, mode="linear")),
    nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", EPS),
    nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", EPS, batch_first=True).eval(),
]
OF_PAIRS = [
    *(nn.L1Loss(), nn.MSELoss(), nn.HuberLoss(delta=0.3), nn.SmoothL1Loss(beta=0.3), nn.SoftMarginLoss()),
    *(nn.BCEWithLogitsLoss(pos_weight=torch.arange(6.0)), nn.MultiLabelSoftMarginLoss(), nn.PoissonNLLLoss()),
    *(nn.KLDivLoss(reduction="batchmean", log_target=True), nn.CrossEntropyLoss(label_smoothing=0.1)),
    *(nn.CosineSimilarity(), nn.PairwiseDistance(), nn.Bilinear(6, 6, 3)),
]
CASES = [
    *(case(layer, ROWS) for layer in (*ACTIVATIONS, nn.LSTMCell(6, 5), nn.GRUCell(6, 5), nn.RNNCell(6, 5))),
    *(case(layer, IMAGES) for layer in OF_IMAGES),
    *(case(layer, SEQUENCES) for layer in OF_SEQUENCES),
    *(case(layer, ROWS, ROWS) for layer in OF_PAIRS),
    *(case(layer, VOLUMES) for layer in (nn.Conv3d(4, 2, 2), nn.AvgPool3d(3), nn.AdaptiveAvgPool3d(2))),
    case(nn.Upsample((4, 7, 6), mode="trilinear"), VOLUMES),
    case(
        nn.Identity("antialias"),
        IMAGES,
        call=lambda _, x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    ),
    case(nn.MultiheadAttention(6, 2, batch_first=True), SEQUENCES, call=with_mask),
    case(nn.TransformerDecoderLayer(6, 2, 8, 0.0, layer_norm_eps=EPS), SEQUENCES, SEQUENCES),
    case(nn.Embedding(6, 3), ROWS, call=lambda layer, x: layer(CLASSES) * x[:, :3]),
    case(nn.EmbeddingBag(6, 3), ROWS, call=lambda layer, x: layer(CLASSES[None, :3]) * x[:, :3]),
    case(nn.CrossEntropyLoss(torch.arange(1.0, 7) / 3, label_smoothing=0.1), ROWS, CLASSES),
    case(nn.NLLLoss(), ROWS, CLASSES),
    case(nn.MultiMarginLoss(margin=0.7), ROWS, CLASSES),
    case(nn.BCELoss(), ROWS, ROWS, call=of_probabilities),
    case(nn.GaussianNLLLoss(), ROWS, ROWS, torch.full(ROWS, 0.3)),
    case(nn.HingeEmbeddingLoss(0.7), (4,), SIGNS),
    case(nn.MarginRankingLoss(0.7), (4,), (4,), SIGNS),
    case(nn.CosineEmbeddingLoss(0.1), ROWS, ROWS, SIGNS),
    case(nn.TripletMarginLoss(0.7), ROWS, ROWS, ROWS),
    case(
        nn.CTCLoss(),
        SEQUENCES,
        call=lambda f, x: f(x.log_softmax(-1), CLASSES[:, None] % 4 + 1, [3] * 4, [1] * 4),
    ),
]


def exact(model, dtype="float32", **settings):
    models = nn.ModuleList([model, nn.Linear(1, 1)])
    return MixedPrecision(models, optim.SGD(), Policy(dtype, arithmetic="exact", **settings))


def joined(result):
    return torch.cat([x.flatten() for x in tree_leaves(result)])


@pytest.mark.parametrize(("layer", "inputs", "call"), CASES)
def test_a_layer_and_its_derivative_hold_no_float32_step_or_constant(layer, inputs, call):
    layer = copy.deepcopy(layer)
    for parameter in layer.parameters():
        parameter.detach().normal_(0, 0.4)
    x, *rest = (2 * torch.randn(given) if isinstance(given, tuple) else given for given in inputs)
    plain, wide = copy.deepcopy(layer).double(), [y.double() if y.is_floating_point() else y for y in rest]
    direction, distance = torch.randn_like(x), torch.zeros((), dtype=torch.float64, requires_grad=True)

    def expected(distance):
        return joined(call(plain, x.double() + distance * direction.double(), *wide))

    with exact(layer).autocast():
        given, moved = (
            joined(call(layer, x.clone(), *rest)),
            joined(call(layer, x + distance * direction, *rest)),
        )
    torch.testing.assert_close(given, expected(0), rtol=1e-11, atol=1e-11)
    # torch's own float64 derivative could have the constant too, so differences of values stand in for it.
    h, factors = 2.0**-14, torch.randn_like(given)
    slopes = (8 * (expected(h) - expected(-h)) - (expected(2 * h) - expected(-2 * h))) / (12 * h)
    slope = torch.autograd.grad(moved @ factors, distance)[0]
    noise = 2.0**-50 / h * (given * factors).norm()
    assert abs(slope - slopes @ factors) <= 1e-10 * (slopes * factors).norm() + noise


@pytest.mark.parametrize("function", [F.leaky_relu_, F.elu_])
def test_a_setting_is_rounded_in_place_too(function):
    x = torch.randn(9).double()
    with exact(nn.Identity()).autocast():
        found = function(x.clone(), 0.3)
    assert torch.equal(found, function(x.clone(), torch.tensor(0.3).item()))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype, gradient_too):
        ctx.dtype = dtype if gradient_too else None
        return x.float().to(dtype).double()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.dtype is None else gradient.float().to(ctx.dtype).double(), None, None


def by_the_spec(layer, weights, half, x, state):
    def rounded(values, gradient_too):
        if isinstance(values, torch.Tensor):
            return Rounded.apply(values, half, gradient_too)
        return tuple(rounded(value, gradient_too) for value in values)

    weights = {name: rounded(weight, True) for name, weight in weights.items()}
    return rounded(torch.func.functional_call(layer, weights, rounded((x, state), False)), True)


@pytest.mark.parametrize(("dtype", "level"), [("float16", "O2"), ("bfloat16", "O1")])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_recurrent_layer_or_cell_rounds_as_one_projection(kind, dtype, level):
    is_cell, half = issubclass(kind, nn.RNNCellBase), getattr(torch, dtype)
    layer = kind(6, 5) if is_cell else kind(6, 5, 2, bidirectional=True)
    shapes = [SEQUENCES, *[(4, 5) if is_cell else (4, 4, 5)] * (2 if "LSTM" in kind.__name__ else 1)]
    x, *states = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def outputs_and_loss(call):
        state = tuple(states) if len(states) == 2 else states[0]
        y = joined([state := call(row, state) for row in x] if is_cell else call(x, state))
        return y, (y * torch.linspace(-1, 2, len(y), dtype=torch.float64)).sum()

    plain = copy.deepcopy(layer).double()
    weights = dict(plain.named_parameters())
    expected, loss = outputs_and_loss(functools.partial(by_the_spec, plain, weights, half))
    gradients = torch.autograd.grad(loss, [*inputs, *weights.values()])
    amp = exact(layer, dtype, level=level, loss_scale=1)
    with amp.autocast():
        found, loss = outputs_and_loss(layer)
    amp.backward(loss)
    assert torch.equal(found, expected)
    torch.testing.assert_close([given.grad for given in inputs], gradients[: len(inputs)], rtol=0, atol=1e-12)
    for parameter, gradient in zip(layer.parameters(), gradients[len(inputs) :], strict=True):
        assert torch.equal(
            parameter.grad, gradient.float().to(half if level == "O2" else torch.float32).float()
        )
