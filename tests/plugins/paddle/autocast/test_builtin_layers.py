"""Users' own models of built-in layers, against the same model in plain Paddle and across the modes."""

import functools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ampbridge import Policy
from ampbridge_paddle.testing import programs
from plugins.paddle.support import GRAPH_MODES, Run, long_unless, normal

IDS = np.array([[0, 0, 3, 1], [2, 0, 1, 1]])
KEEP = np.array([[1, 1, 1, 0], [1, 1, 0, 0]], bool).reshape(2, 1, 1, 4)
LABELS = np.array([0, 2, 1, 1])


class Net(nn.Layer):
    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        for name, layer in layers.items():
            self.add_sublayer(name, layer)

    def forward(self, *batch):
        return self.compute(self, *batch)


def chain(*layers):
    return Net(lambda m, x: m.body(x), body=nn.Sequential(*layers))


def recurrent(layer):
    return Net(lambda m, x: m.rnn(x)[0], rnn=layer)


def functional(m, x):
    w = m.a.weight
    y = paddle.matmul(x, w, transpose_y=True) + x @ w.T + paddle.einsum("bij,jk->bik", x, w) / 3
    return F.linear(paddle.bmm(y, y.transpose([0, 2, 1])) * 0.1, w[:, :2], m.a.bias[:2])


def attention(m, x):
    q = m.a(x).reshape([2, 4, 2, 2])
    if hasattr(nn, "attention"):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)
    return F.scaled_dot_product_attention(q, q, q)  # Older releases have the causal mask on a GPU only.


def losses(m, x, labels):
    y, target = m.a(x), F.one_hot(labels, 3)
    classes = paddle.to_tensor([1.0, 2.0, 0.5])
    return (
        F.cross_entropy(y, labels, weight=classes)
        + F.cross_entropy(y, labels, ignore_index=1)
        + F.cross_entropy(y, labels, label_smoothing=0.1)
        + F.cross_entropy(y, target, soft_label=True)
        + F.nll_loss(F.log_softmax(y), labels)
        + F.binary_cross_entropy_with_logits(y, target)
        + F.binary_cross_entropy(F.sigmoid(y), target)
        + F.mse_loss(y, target)
        + F.l1_loss(y, target)
        + F.smooth_l1_loss(y, target)
        + F.kl_div(F.log_softmax(y), target)
    )


def plain_losses(m, x, labels):
    y = m.a(x)
    return F.cross_entropy(y, labels) + F.nll_loss(F.log_softmax(y), labels) + F.mse_loss(y, x)


SEQUENCES, IMAGES = normal(2, 4, 4), normal(2, 4, 5, 5)
# Each entry: the model, its batch, and whether the legacy IR can build it.
MODELS = {
    "conv1d": (lambda: chain(nn.Conv1D(4, 4, 3), nn.Conv1DTranspose(4, 2, 2)), [SEQUENCES], True),
    "conv2d": (
        lambda: chain(nn.Conv2D(4, 4, 3, groups=4), nn.Conv2DTranspose(4, 2, 2), nn.AvgPool2D(2)),
        [IMAGES],
        True,
    ),
    "conv3d": (lambda: chain(nn.Conv3D(2, 3, 2), nn.Conv3DTranspose(3, 2, 2)), [normal(2, 2, 3, 3, 3)], True),
    "norms": (
        lambda: chain(
            nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4), nn.GroupNorm(2, 4), nn.InstanceNorm2D(4), nn.LayerNorm(5)
        ),
        [IMAGES],
        True,
    ),
    "embedding": (lambda: chain(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 2)), [IDS], True),
    "tied": (
        lambda: Net(lambda m, x: m.e(x) @ m.e.weight.T, e=nn.Embedding(5, 4, padding_idx=3)),
        [IDS],
        True,
    ),
    "encoder": (
        lambda: Net(lambda m, x, keep: m.e(x, keep), e=nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu")),
        [SEQUENCES, KEEP],
        False,
    ),
    "attention": (lambda: Net(attention, a=nn.Linear(4, 4)), [SEQUENCES], False),
    "lstm": (lambda: recurrent(nn.LSTM(4, 3, 2, "bidirect")), [SEQUENCES], True),
    "gru": (lambda: recurrent(nn.GRU(4, 3)), [SEQUENCES], True),
    "joined": (
        lambda: Net(lambda m, x: paddle.concat([m.a(x), x], -1), a=nn.Linear(4, 4)),
        [SEQUENCES],
        True,
    ),
    "cell": (lambda: recurrent(nn.LSTMCell(4, 3)), [normal(2, 4)], False),
    "of_cell": (lambda: recurrent(nn.RNN(nn.GRUCell(4, 3), is_reverse=True)), [SEQUENCES[:, :2]], False),
    "bilinear": (lambda: Net(lambda m, x: m.b(x, x), b=nn.Bilinear(4, 4, 2)), [normal(2, 4)], True),
    "functional": (lambda: Net(functional, a=nn.Linear(4, 4)), [SEQUENCES], False),
    "losses": (lambda: Net(losses, a=nn.Linear(4, 3)), [normal(4, 4), LABELS], False),
    "plain_losses": (lambda: Net(plain_losses, a=nn.Linear(4, 4)), [normal(4, 4), LABELS], True),
}


def loss_of(model):
    def loss_fn(*batch):
        y = model(*batch) + 0.5
        return paddle.mean(y * y * y)

    return loss_fn


@functools.cache
def trained(name, mode, arithmetic, level):
    """One update: the loss, how far the weights moved, and where they started."""
    make, batch, _ = MODELS[name]
    with programs.entered(mode):
        model = make()
        run = Run(
            mode, model, loss_of(model), Policy("float16", level=level, arithmetic=arithmetic, loss_scale=64)
        )
        report = run.step(*batch)
        assert not report["skipped"]
        return float(report["loss"]), run.moved(), run.start


def plain(name, start):
    make, batch, _ = MODELS[name]
    model = make()
    parameters = dict(model.named_parameters())
    for key, value in start.items():
        parameters[key].set_value(value)
    for layer in model.sublayers():
        if isinstance(layer, nn.Embedding):
            layer._sparse = False
    loss = loss_of(model)(*map(paddle.to_tensor, batch))
    loss.backward()
    return float(loss), np.concatenate([-0.1 * parameters[key].grad.numpy().ravel() for key in start])


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("name", MODELS)
def test_an_update_is_near_float32_but_rounded(name, arithmetic, level):
    loss, moved, start = trained(name, "dygraph", arithmetic, level)
    true_loss, true_move = plain(name, start)
    assert loss == pytest.approx(true_loss, rel=1e-2, abs=2e-4)  # A mean of cubes can cancel.
    assert 1e-5 < np.linalg.norm(moved - true_move) / np.linalg.norm(true_move) < 2e-2


# The short run builds one program for each model. The legacy IR gets the operators that it translates itself.
SHORT_PROGRAMS = {
    "conv1d": ("to_static", "native"),
    "conv2d": ("static", "native"),
    "conv3d": ("pir", "native"),
    "norms": ("static", "exact"),
    "embedding": ("pir", "exact"),
    "tied": ("static", "exact"),
    "encoder": ("pir", "native"),
    "attention": ("to_static", "exact"),
    "lstm": ("pir", "native"),
    "gru": ("static", "exact"),
    "joined": ("to_static", "exact"),
    "cell": ("pir", "exact"),
    "of_cell": ("pir", "native"),
    "bilinear": ("static", "native"),
    "functional": ("to_static", "exact"),
    "losses": ("pir", "exact"),
    "plain_losses": ("static", "exact"),
}


@pytest.mark.parametrize(
    ("name", "graph", "arithmetic", "level"),
    [
        long_unless(SHORT_PROGRAMS[name] == (graph, arithmetic), name, graph, arithmetic, level)
        for name, (*_, fits_legacy_ir) in MODELS.items()
        for graph in GRAPH_MODES
        for arithmetic, level in (("native", "O1"), ("exact", "O2"))
        if fits_legacy_ir or graph != "static"
    ],
)
def test_a_program_gives_the_update_of_dygraph(name, graph, arithmetic, level):
    (loss, moved, _), (eager_loss, eager_move, _) = (
        trained(name, m, arithmetic, level) for m in (graph, "dygraph")
    )
    if arithmetic == "exact":
        assert loss == eager_loss
        np.testing.assert_array_equal(moved, eager_move)
    else:
        assert loss == pytest.approx(eager_loss, rel=1e-4)
        assert np.linalg.norm(moved - eager_move) < 1e-3 * np.linalg.norm(eager_move)


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_carries_its_state_between_steps(layer, arithmetic):
    model, carried = layer(4, 3), [None]

    def loss_fn(x):
        y, state = model(x, carried[0])
        carried[0] = paddle.utils.map_structure(lambda t: t.detach(), state)
        return paddle.mean((y - 0.5) ** 2)

    run = Run("dygraph", model, loss_fn, Policy("bfloat16", level="O2", arithmetic=arithmetic))
    found = [float(run.step(SEQUENCES)["loss"]) for _ in range(30)]
    assert found[-1] < found[1] / 2
