"""Users' own unmodified models."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampbridge import MixedPrecision, Policy, optim


class Wrapped(nn.Module):
    def __init__(self, call, *parts):
        super().__init__()
        self.call, self.parts = call, nn.ModuleList(parts)
        self.w = nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        return self.call(self, x) + 0 * self.w.sum()


def packed(m, x):
    lengths = torch.tensor([6, 5, 3, 2], device="cpu")
    return m.parts[0](nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[0].data


def ids(x):
    return (x[..., 0].abs() * 3).long().clamp(max=7)


def masked_attention(m, x):
    mask = torch.zeros(6, 6).fill_diagonal_(-1e9)
    return m.parts[0](x, x * 2, x + 1, attn_mask=mask)[0]


MODELS = {
    "linear": lambda: nn.Sequential(nn.Linear(8, 8), nn.PReLU(), nn.Dropout(0), nn.Linear(8, 2, bias=False)),
    "conv1d": lambda: nn.Sequential(
        nn.Conv1d(6, 6, 3, groups=2), nn.BatchNorm1d(6), nn.ConvTranspose1d(6, 2, 2)
    ),
    "conv2d": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 4)), nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4)
    ),
    "conv3d": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 2, 2)),
        nn.Conv3d(6, 4, 1, bias=False),
        nn.InstanceNorm3d(4, affine=True, track_running_stats=True),
    ),
    "norms": lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.RMSNorm(8)),
    "weight norm": lambda: nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 2)
    ),
    "attention": lambda: Wrapped(masked_attention, nn.MultiheadAttention(8, 2, batch_first=True)),
    "transformer": lambda: Wrapped(
        lambda m, x: m.parts[0](x, x), nn.Transformer(8, 2, 1, 1, 16, 0.0, "gelu", batch_first=True)
    ),
    "lstm": lambda: Wrapped(lambda m, x: m.parts[0](x)[0], nn.LSTM(8, 4, 2, bidirectional=True)),
    "gru": lambda: Wrapped(packed, nn.GRU(8, 4)),
    "cell": lambda: Wrapped(lambda m, x: m.parts[0](x[0], m.parts[0](x[1]))[0], nn.LSTMCell(8, 4)),
    "tied": lambda: Wrapped(lambda m, x: m.parts[0](ids(x)) @ m.parts[0].weight.T, nn.Embedding(8, 8)),
    "bag": lambda: Wrapped(
        lambda m, x: m.parts[0](ids(x), per_sample_weights=x[..., 1]) @ m.w, nn.EmbeddingBag(8, 8, mode="sum")
    ),
    "functional": lambda: Wrapped(lambda m, x: torch.einsum("bti,oi->bto", x @ m.w, m.w[:4]).softmax(-1)),
    "bilinear": lambda: Wrapped(lambda m, x: m.parts[0](x, x), nn.Bilinear(8, 8, 3)),
}


def norm(arrays):
    return np.sqrt(sum(np.sum(a**2) for a in arrays))


@pytest.mark.parametrize(
    "policy",
    [
        Policy("float16", loss_scale=128),
        Policy("float16", level="O2", loss_scale=128),
        Policy("bfloat16", level="O2"),
        Policy("float16", level="O2", loss_scale=128, arithmetic="exact"),
        Policy("bfloat16", arithmetic="exact"),
    ],
    ids=lambda p: f"{p.dtype}-{p.level}-{p.arithmetic}",
)
@pytest.mark.parametrize("name", MODELS)
def test_builtin_layers_train_close_to_float32_but_not_in_it(name, policy):
    plain, x = MODELS[name](), torch.randn(4, 6, 8)
    model = copy.deepcopy(plain)
    target = torch.randn_like(copy.deepcopy(plain)(x))
    amp, sgd = MixedPrecision(model, optim.SGD(0.05), policy), torch.optim.SGD(plain.parameters(), 0.05)
    start, unit = amp.master_weights(), torch.finfo(getattr(torch, policy.dtype)).eps
    for _ in range(3):
        assert amp.step(lambda: F.mse_loss(model(x), target)).applied
        sgd.zero_grad()
        F.mse_loss(plain(x), target).backward()
        sgd.step()
    ours, theirs = amp.master_weights(), {k: p.detach().cpu().numpy() for k, p in plain.named_parameters()}
    assert list(ours) == list(theirs)
    error = norm(ours[k] - theirs[k] for k in ours) / norm(start[k] - theirs[k] for k in ours)
    assert unit / 50 < error < 8 * unit
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), plain.eval()(x), atol=20 * unit, rtol=20 * unit)
    amp.export()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=4 * unit, rtol=4 * unit)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("settings", [{}, {"level": "O2"}, {"deny_layers": "1.linear1"}], ids=str)
def test_recomputed_blocks_give_the_same_gradients(settings, arithmetic, reentrant):
    net, x = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0)), torch.randn(4, 6, 8)

    def trained(call):
        model = copy.deepcopy(net)
        amp = MixedPrecision(
            model, optim.SGD(1), Policy("float16", loss_scale=8, arithmetic=arithmetic, **settings)
        )
        assert amp.step(lambda: (call(model[1], model[0](x)) * x).mean()).applied
        return amp.master_weights()

    np.testing.assert_equal(
        trained(lambda f, h: checkpoint(f, h, use_reentrant=reentrant)), trained(lambda f, h: f(h))
    )


def one_weight(value):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, value)
    return layer


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_gradient_penalty(level, arithmetic):
    model = one_weight(2)
    amp = MixedPrecision(
        model, optim.SGD(0.1), Policy("float16", level=level, loss_scale=1024, arithmetic=arithmetic)
    )

    def penalty():
        x = torch.ones(1, 1, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return ((slope - 1) ** 2).sum()

    report = amp.step(penalty)
    assert (float(report.loss), float(report.grad_norm), float(report.scale)) == (1, 2, 1024)


@pytest.mark.parametrize(
    "mask",
    [
        lambda s, hide: s.masked_fill(hide, -1e9),
        lambda s, hide: s.clone().masked_fill_(hide, -1e9),
        lambda s, hide: torch.where(hide, -1e9, s),
        lambda s, hide: torch.where(hide, torch.full((2, 2), -1e9, dtype=s.dtype), s),
        lambda s, hide: s + hide.to(s.dtype) * -1e9,
    ],
)
def test_masks_of_minus_1e9(mask):
    model = one_weight(0)
    with MixedPrecision(model, optim.SGD(), Policy("float16")).autocast():
        scores = model(torch.ones(2, 2, 1))[..., 0]
        assert scores.dtype == torch.float16
        probabilities = mask(scores, torch.tensor([[False, True], [True, True]])).softmax(-1)
    assert probabilities.tolist() == [[1, 0], [0.5, 0.5]]


@pytest.mark.parametrize(
    "policy", [Policy("float16"), Policy("bfloat16", level="O2"), Policy("bf16", arithmetic="exact")]
)
@pytest.mark.parametrize("sparse", [True, False])
def test_repeated_rows_of_an_embedding(policy, sparse):
    model = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=sparse)
    amp = MixedPrecision(model, optim.SGD(0.1), policy)
    assert float(amp.step(lambda: model(torch.tensor([0, 0])).sum()).grad_norm) == 2
    assert amp.master_weights()["weight"].ravel().tolist() == pytest.approx([0.8, 1, 1])
    assert float(amp.step(lambda: model(torch.zeros(1000, dtype=torch.long)).sum()).grad_norm) == 1000


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 2)
        self.register_buffer("hidden", None)
        self.register_buffer("frequency", torch.tensor(0.1))
        self.register_buffer("rebound", torch.zeros(2))
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, x):
        y, hidden = self.gru(x, self.hidden)
        self.hidden, self.rebound = hidden.detach(), y[-1].detach()
        self.seen[0].add_(x.mean())
        return y.sum(), self.frequency * 1000


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_buffers_keep_their_type_and_return_after_a_skip(arithmetic):
    model = Stateful()
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2", arithmetic=arithmetic))
    for _ in range(2):
        report = amp.step(model, torch.ones(3, 2))
    assert float(report.extras) == pytest.approx(100)
    assert model.seen.tolist() == [2, 0]
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}
    before = copy.deepcopy(model.state_dict())
    assert amp.step(model, torch.full((3, 2), torch.nan)).skipped
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_buffer_that_a_skipped_first_step_made_is_not_kept():
    model = Stateful()
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16"))
    assert amp.step(model, torch.full((3, 2), torch.nan)).skipped
    assert amp.step(model, torch.ones(3, 2)).applied


def test_kinds_of_operation():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Conv1d(4, 4, 1), nn.LayerNorm(4)), torch.randn(4, 4)

    def halves(**lists):
        with MixedPrecision(model, optim.SGD(), Policy("float16", **lists)).autocast():
            results = {
                "linear": x @ model[0].weight.T,
                "conv": model[1](x),
                "matmul": x @ x,
                "norm": model[2](x),
                "softmax": x.softmax(-1),
                "activation": F.gelu(x),
                "elementwise": x + x,
            }
        return {kind for kind, result in results.items() if result.dtype == torch.float16}

    products = {"linear", "conv", "matmul"}
    assert halves() == products
    for kind in products:
        assert halves(deny_ops=kind) == products - {kind}
    for kind in ("norm", "softmax", "activation", "elementwise"):
        assert halves(allow_ops=kind) == products | {kind}


def test_a_models_own_float32_island_stays_float32(device):
    model = one_weight(1)
    with MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2")).autocast():
        with torch.autocast(device.type, enabled=False):
            assert model(torch.tensor([1001.0])).item() == 1001
        assert model(torch.tensor([1001.0])).item() == 1000


@pytest.mark.parametrize("queries", [8, 200])
def test_bfloat16_attention_of_any_length_takes_rounded_operands(queries):
    """A CPU with the instructions runs the longer one in its half kernel, and emulates the shorter."""
    operands = torch.randn(3, 1, 2, queries, 16)
    amp = MixedPrecision(nn.Linear(1, 1), optim.SGD(0.1), Policy("bfloat16"))
    with amp.autocast():
        found = nn.functional.scaled_dot_product_attention(*operands)
        assert torch.equal(found, nn.functional.scaled_dot_product_attention(*operands.bfloat16()))
    q, k, v = operands.bfloat16().double()
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.double(), (q @ k.mT / 4).softmax(-1) @ v, rtol=2**-7, atol=2**-7)
