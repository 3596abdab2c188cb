"""Each kind of dropout, against masks that NumPy computes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge_torch.autocast.blocks import FIRST_WATCHED
from ampbridge_torch.private.tensors import function_modes
from torch_masks import assert_alike, assert_masked_by, factors, seeded


def normal(*shape):
    return torch.randn(shape).double()


@pytest.mark.parametrize(
    ("call", "shape", "of_mask"),
    [
        (nn.Dropout(0.3), (3, 5, 7), (3, 5, 7)),
        (nn.Dropout(0.3, inplace=True), (3, 7), (3, 7)),
        (lambda x: F.dropout(input=x, p=0.3), (9,), (9,)),
        (lambda x: F.dropout(x, 0.3), (), ()),
        (lambda x: F.dropout(x, 0.3), (0, 3), (0, 3)),
        (lambda x: torch.dropout(x, 0.3, train=True), (3, 7), (3, 7)),
        (lambda x: (torch.dropout_(x, 0.3, True), x)[1], (3, 7), (3, 7)),
        (lambda x: torch.native_dropout(x, 0.3, None)[0], (3, 7), (3, 7)),
        (nn.Dropout1d(0.3), (3, 7, 2), (3, 7, 1)),
        (nn.Dropout1d(0.3), (7, 2), (7, 1)),
        (nn.Dropout2d(0.3, inplace=True), (3, 7, 2, 2), (3, 7, 1, 1)),
        (nn.Dropout3d(0.3), (3, 7, 2, 2, 2), (3, 7, 1, 1, 1)),
        (nn.Dropout3d(0.3), (7, 2, 2, 2), (7, 1, 1, 1)),
        (lambda x: torch.feature_dropout(x, 0.3, True), (3, 7, 2), (3, 7, 1)),
    ],
)
def test_plain_and_channel_dropout(call, shape, of_mask):
    x = normal(*shape).requires_grad_()
    with seeded().autocast():
        generator = torch.get_rng_state()
        y = call(x.clone())
    assert_alike(y, x * factors(of_mask, 0.3))
    assert_alike(torch.autograd.grad(y.sum(), x)[0], factors(of_mask, 0.3).expand(shape))
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize(
    ("kind", "of_mask"), [(nn.AlphaDropout, (4, 6, 5)), (nn.FeatureAlphaDropout, (4, 6, 1))]
)
def test_alpha_dropout_has_torchs_values_at_the_seeded_places(kind, of_mask):
    x = torch.full((4, 6, 5), 2.0, dtype=torch.float64)
    dropped, kept = kind(0.25)(x).unique()
    with seeded().autocast():
        assert_alike(kind(0.25)(x), torch.where(factors(of_mask, 0.25) > 0, kept, dropped).expand(x.shape))


def test_only_dropout_that_drops_takes_a_site():
    x = normal(4, 8)
    with seeded().autocast():
        for same in (F.dropout(x, 0.0), F.dropout(x, training=False), F.alpha_dropout(x)):
            assert_alike(same, x)
        assert_alike(F.dropout(x * math.inf, 1.0), torch.zeros_like(x))
        assert_alike(F.alpha_dropout(x, 1.0, True), torch.zeros_like(x))
        assert_alike(F.dropout(x), x * factors(x.shape, 0.5, site=2))


def test_bad_arguments_get_torchs_errors_and_nested_tensors_ours():
    x, modes = normal(4, 8), function_modes()
    with seeded().autocast():
        with pytest.raises(ValueError, match="between 0 and 1"):
            F.dropout(x, 1.5)
        with pytest.raises(RuntimeError, match="Expected 2D or 3D"):
            F.dropout1d(x[0])
        with pytest.raises(AmpError, match="nested or sparse"):
            F.dropout(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged))
        assert_alike(F.dropout(x), x * factors(x.shape, 0.5))
    assert function_modes() == modes


def test_without_a_seed_dropout_is_torchs():
    x, amp = torch.ones(64), MixedPrecision(nn.Linear(1, 1), optim.SGD(), Policy("bfloat16"))
    torch.manual_seed(1)
    with amp.autocast():
        found = F.dropout(x)
    torch.manual_seed(1)
    assert torch.equal(found, F.dropout(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_feature_map_is_numbered_with_its_channels_last_and_keeps_its_strides(layout):
    x = normal(2, 5, 3, 4).contiguous(memory_format=layout)
    with seeded(nn.Conv2d(3, 5, 1)).autocast():
        y, channels = F.dropout(x), F.dropout2d(x)
    assert_alike(y, x * factors((2, 3, 4, 5), 0.5).permute(0, 3, 1, 2))
    assert y.stride() == channels.stride() == x.stride()


def test_a_sequence_is_numbered_with_its_batch_first():
    model = nn.ModuleList(
        [nn.GRU(4, 4), nn.MultiheadAttention(4, 2, batch_first=True), nn.MultiheadAttention(4, 2)]
    )
    x, other = normal(2, 5, 4), normal(3, 6, 4)
    with seeded(model).autocast():
        model[0](x)
        model[1](other, other, other)
        assert_alike(F.dropout(x), x * factors((5, 2, 4), 0.5).transpose(0, 1))
        assert_alike(F.dropout(other), other * factors((3, 6, 4), 0.5, site=1))
        model[2](other, other, other)
        assert_alike(F.dropout(other), other * factors((6, 3, 4), 0.5, site=2).transpose(0, 1))


BLIND = torch.tensor([[True, False] * 3, [False] * 6, *[[True] * 6] * 3], device="cpu")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": BLIND},
        {"attn_mask": torch.where(BLIND, torch.arange(6.0, device="cpu"), -math.inf).double()},
        {"enable_gqa": True},
    ],
    ids=["plain", "causal", "boolean", "added", "grouped"],
)
def test_fused_attention(settings, device):
    settings = {k: v.to(device) if k == "attn_mask" else v for k, v in settings.items()}
    heads = 2 if "enable_gqa" in settings else 4
    q, k, v = (
        x.requires_grad_() for x in (normal(2, 4, 5, 3), normal(2, heads, 6, 3), normal(2, heads, 6, 7))
    )
    weights = F.scaled_dot_product_attention(q, k, torch.eye(6).double().expand(2, heads, 6, 6), **settings)
    expected = (weights * factors(weights.shape, 0.2)) @ v.repeat_interleave(4 // heads, 1)
    with seeded().autocast():
        found = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, **settings)
    assert_alike(found, expected)
    assert_alike(*[torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (found, expected)])


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_attention_layer_has_one_mask_whether_or_not_it_returns_weights(batch_first):
    # With two heads and two sequences, the weights have the shape of this convolution's input.
    layer, convolution = nn.MultiheadAttention(4, 2, 0.2, batch_first=batch_first), nn.Conv1d(5, 5, 1)
    x, model = normal(2, 5, 4) if batch_first else normal(5, 2, 4), nn.ModuleList([layer, convolution])
    plain = copy.deepcopy(layer).double().eval()(x, x, x, average_attn_weights=False)[1]
    with seeded(model).autocast():
        output, weights = layer(x, x, x, average_attn_weights=False)
    assert_alike(weights, plain * factors((2, 2, 5, 5), 0.2))
    with seeded(model).autocast():
        assert_alike(layer(x, x, x, need_weights=False)[0], output)


def test_a_transformer_gets_the_same_masks_in_both_layouts():
    models = [nn.Transformer(4, 2, 1, 1, 8, 0.2, batch_first=first) for first in (True, False)]
    models[1].load_state_dict(models[0].state_dict())
    source, target = normal(3, 2, 4), normal(3, 5, 4)
    with seeded(models[0]).autocast():
        expected = models[0](source, target)
        assert_masked_by(F.dropout(torch.ones(64)), factors((64,), 0.5, site=4 + 6))
    with seeded(models[1]).autocast():
        assert_alike(models[1](source.transpose(0, 1), target.transpose(0, 1)).transpose(0, 1), expected)


def layer_by_layer(stack, x, lengths, state):
    """Batch first, and in float64."""
    ways, finals, kind = 1 + stack.bidirectional, [], type(stack)
    settings = {"proj_size": stack.proj_size} if kind is nn.LSTM else {}
    for index in range(stack.num_layers):
        layer = kind(
            x.shape[-1], stack.hidden_size, bias=stack.bias, bidirectional=ways == 2, **settings
        ).double()
        layer.load_state_dict({n: getattr(stack, n.replace("l0", f"l{index}")) for n in layer.state_dict()})
        x = x * factors(x.shape, stack.dropout, site=index - 1) if index else x
        start = [part[index * ways : (index + 1) * ways] for part in state]
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        packed, final = layer(packed, start if kind is nn.LSTM else start[0])
        x = rnn.pad_packed_sequence(packed, batch_first=True)[0]
        finals.append(final if kind is nn.LSTM else [final])
    return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]


@pytest.mark.parametrize("form", ["batch first", "time first", "packed"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(nn.LSTM, {"proj_size": 2, "bidirectional": True}), (nn.GRU, {"bias": False}), (nn.RNN, {})],
)
@pytest.mark.not_simulated("cuDNN")
def test_a_recurrent_stack(kind, settings, form):
    stack, x = kind(3, 4, 3, dropout=0.3, batch_first=form == "batch first", **settings), normal(4, 5, 3)
    state = [normal(6, 4, 2), normal(6, 4, 4)] if kind is nn.LSTM else [normal(3, 4, 4)]
    lengths = [2, 5, 1, 3] if form == "packed" else [5] * 4
    given = x.transpose(0, 1) if form == "time first" else x
    if form == "packed":
        given = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    with seeded(stack).autocast():
        y, final = stack(given, state if kind is nn.LSTM else state[0])
    y = rnn.pad_packed_sequence(y)[0] if form == "packed" else y
    found = y if form == "batch first" else y.transpose(0, 1), list(final) if kind is nn.LSTM else [final]
    assert_alike(found, layer_by_layer(stack, x, lengths, state))


@pytest.mark.not_simulated("cuDNN")
def test_exact_does_not_round_between_the_layers_of_a_stack():
    stack, x = nn.LSTM(3, 4, 2, dropout=0.3, batch_first=True).half().float(), normal(4, 5, 3).half().double()
    with seeded(stack, "float16").autocast():
        found = stack(x)[0]
    expected = layer_by_layer(stack, x, [5] * 4, [torch.zeros(2, 4, 4).double()] * 2)[0]
    assert torch.equal(found, expected.float().half().double())


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.3, "gelu", batch_first=True)
        self.stack = nn.GRU(8, 8, 2, batch_first=True, dropout=0.3)

    def forward(self, x):
        return F.dropout(self.stack(self.layer(x))[0])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("settings", [{}, {"level": "O2", "deny_ops": ["softmax"]}], ids=["kernels", "mode"])
def test_native_has_the_masks_of_exact_in_watched_blocks_and_others(dtype, tolerance, settings):
    model, x = Everything(), torch.randn(3, 5, 8)
    twin = copy.deepcopy(model)
    native, exact = seeded(model, dtype, "native", **settings if dtype != "float32" else {}), seeded(twin)
    for step in range(1, FIRST_WATCHED + 3):
        with native.autocast():
            found = model(x)
        with exact.autocast():
            expected = twin(x)
        assert found.dtype == getattr(torch, dtype)
        assert_masked_by(found, factors(found.shape, 0.5, site=5, step=step))
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance)


def test_vmap_follows_its_randomness():
    def sample(_):
        return F.dropout(torch.ones(9).double())

    with seeded().autocast():
        assert_alike(torch.vmap(sample, randomness="different")(torch.ones(3)), factors((3, 9), 0.5))
        assert_alike(torch.vmap(sample, randomness="same")(torch.ones(3)), factors((9,), 0.5, 1).expand(3, 9))
        assert_alike(torch.func.grad(lambda x: F.dropout(x).sum())(normal(9)), factors((9,), 0.5, 2))
        with pytest.raises(RuntimeError, match="randomness"):
            torch.vmap(sample)(torch.ones(3))
