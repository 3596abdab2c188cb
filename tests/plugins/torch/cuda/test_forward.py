"""The forward pass on CUDA, beside `torch.autocast`."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import simulated_cuda
from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch.autocast import recurrent
from ampbridge_torch.autocast.blocks import FIRST_WATCHED
from ampbridge_torch.devices import has_half_kernels

WIDTH = 32
POLICIES = [Policy("float16", loss_scale=1), Policy("bfloat16", level="O2")]
policies = pytest.mark.parametrize("policy", POLICIES, ids=lambda p: f"{p.dtype}-{p.level}")


class Net(nn.Module):
    def __init__(self, call, shape, *parts):
        super().__init__()
        self.call, self.parts, self.x = call, nn.ModuleList(parts), torch.randn(shape)

    def forward(self):
        return self.call(self.x, *self.parts).float().mean()


def repeated(x, layer):
    for _ in range(50):
        x = layer(x).tanh()
    return x


def excited(gate):
    def call(x, *convolutions):
        for main, down, up in zip(*[iter(convolutions)] * 3, strict=True):
            x = main(x).relu()
            x = gate(x, up(down(x.mean((2, 3), keepdim=True)).relu())).relu()
        return x

    return Net(call, (4, 8, 16, 16), *[nn.Conv2d(8, 8, 1) for _ in range(9)])


def masked(x, *projections):
    mask = torch.full((64, 64), -1e9).triu(1).expand(4, 4, 64, 64)
    for projection in projections:
        x = F.scaled_dot_product_attention(*projection(x).chunk(3, -1), attn_mask=mask)
    return x


def by_hand(x, *layers):
    for norm, projection in zip(*[iter(layers)] * 2, strict=True):
        q, k, v = projection(norm(x)).chunk(3, -1)
        x = x + (q @ k.mT / 4).masked_fill(torch.eye(16, dtype=torch.bool), -1e4).softmax(-1) @ v
    return x


def in_turn(x, *layers):
    return nn.Sequential(*layers)(x)


def recomputed(x, *layers):
    for layer in layers:
        x = checkpoint(layer, x, use_reentrant=False)
    return x


def encoders():
    return [nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, "gelu", batch_first=True) for _ in range(2)]


MODELS = {
    "a transformer": lambda: Net(in_turn, (4, 16, WIDTH), *encoders()),
    "a recomputed one": lambda: Net(recomputed, (4, 16, WIDTH), *encoders()),
    "attention by hand": lambda: Net(
        by_hand, (4, 16, WIDTH), *[m for _ in range(2) for m in (nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 96))]
    ),
    "a residual stem": lambda: Net(
        in_turn,
        (4, 3, 16, 16),
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2), nn.Conv2d(8, 8, 3)),
        nn.AdaptiveAvgPool2d(1),
    ),
    "a weight used 50 times": lambda: Net(repeated, (2, 128), nn.Linear(128, 128)),
    "squeeze and excite": lambda: excited(lambda x, logits: x * logits.sigmoid()),
    "an expanded gate": lambda: excited(lambda x, logits: torch.sigmoid(logits).expand_as(x) * x),
    "swish": lambda: excited(lambda x, logits: x * torch.sigmoid(1.702 * x) + logits),
    "an expanded mask": lambda: Net(masked, (4, 4, 64, 8), *[nn.Linear(8, 24) for _ in range(3)]),
}


def forward_record(block, model):
    with simulated_cuda.recorded() as record, block:
        loss = model()
    return record, loss


@policies
@pytest.mark.parametrize("name", MODELS)
def test_the_memory_held_for_the_backward_pass_is_autocasts(name, policy):
    model = MODELS[name]()
    theirs, _ = forward_record(torch.autocast("cuda", getattr(torch, policy.dtype)), copy.deepcopy(model))
    amp = MixedPrecision(model, optim.SGD(0), policy)
    for _ in range(FIRST_WATCHED + 1):
        ours, loss = forward_record(amp.autocast(), model)
        assert 0 < ours.held <= 1.05 * theirs.held
        amp.backward(loss)
        assert amp.update().applied


@policies
@pytest.mark.parametrize("name", ["a transformer", "attention by hand", "a weight used 50 times"])
def test_the_launches_are_autocasts_own(name, policy):
    model = MODELS[name]()
    theirs, _ = forward_record(torch.autocast("cuda", getattr(torch, policy.dtype)), copy.deepcopy(model))
    amp = MixedPrecision(model, optim.SGD(0), policy)
    for _ in range(FIRST_WATCHED + 1):
        with amp.autocast():
            ours, _ = forward_record(contextlib.nullcontext(), model)
        assert sorted(event[:3] for event in ours.events) == sorted(event[:3] for event in theirs.events)


WIDENED = {
    "BCELoss": lambda h: nn.BCELoss()(h.sigmoid(), torch.eye(4)),
    "linalg": lambda h: torch.linalg.inv(h + 4 * torch.eye(4, dtype=h.dtype)).sum(),
    "fft": lambda h: torch.fft.rfft(h[:, :3]).abs().sum(),
    "quantile": lambda h: h.quantile(0.3),
    "ctc_loss": lambda h: F.ctc_loss(h[:, None], torch.tensor([[1, 2]]), [4], [2]),
}


@pytest.mark.parametrize(
    "policy", [*POLICIES, Policy("bfloat16", arithmetic="exact")], ids=["O1", "O2", "exact"]
)
@pytest.mark.parametrize("function", WIDENED.values(), ids=WIDENED)
def test_what_only_a_cpus_autocast_widens_works_at_any_step(function, policy):
    model, x = nn.Linear(4, 4, bias=False), torch.randn(4, 4).bfloat16().half().float()
    nn.init.eye_(model.weight)
    amp = MixedPrecision(model, optim.SGD(0), policy)
    for last in [torch.sum] * FIRST_WATCHED + [function]:
        report = amp.step(lambda last=last: last(model(x)))
    assert report.applied
    assert float(report.loss) == pytest.approx(float(function(x)), rel=2**-7)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_in_a_bfloat16_run_is_kept_from_cudnns_float16(kind):
    """The simulated device has no cuDNN, whose autocast rule applies wherever autocast is on inside the layer."""
    model, x = kind(4, 4), torch.randn(3, 2, 4)
    expected = model(x)[0]
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16"))
    with amp.autocast(), simulated_cuda.recorded() as record:
        found = model(x)[0]
    assert {event.dtypes for event in record.launches if "mm" in event.operator} == {(torch.float32,)}
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=2**-6)


def test_weights_in_one_buffer_stay_in_one_as_cudnn_wants_them():
    buffer = torch.randn(12)
    weights = [nn.Parameter(buffer[6:10].view(2, 2)), nn.Parameter(buffer[1:4])]
    (rounded,) = recurrent.rounded((weights,), torch.bfloat16)
    assert [weight.storage_offset() for weight in rounded] == [6, 1]
    assert len({weight.untyped_storage().data_ptr() for weight in rounded}) == 1
    torch.testing.assert_close(rounded, [weight.bfloat16().float() for weight in weights], rtol=0, atol=0)
    assert torch.autograd.grad(rounded[1].sum(), weights[1])[0].tolist() == [1, 1, 1]


@policies
@pytest.mark.parametrize("name", ["a transformer", "squeeze and excite", "an expanded mask"])
def test_the_passes_need_no_float64(name, policy):
    model = MODELS[name]()
    amp = MixedPrecision(model, optim.SGD(), policy)
    with simulated_cuda.without_float64():
        with amp.autocast():
            loss = model()
        amp.backward(loss)
    assert amp.update().applied


@policies
def test_layers_that_are_left_on_the_cpu_are_cast_too(policy):
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="cpu")), set()

    def loss_fn():
        h = model[0](torch.ones(2, 4))
        y = model[1](h.float().cpu())
        seen.update([h.dtype, y.dtype])
        return y.sum().cuda()

    amp = MixedPrecision(model, optim.SGD(0.01), policy)
    assert all(amp.step(loss_fn).applied for _ in range(FIRST_WATCHED + 1))
    assert seen == {getattr(torch, policy.dtype)}


def test_half_kernels_are_asked_of_the_models_device(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: current[-1] == 0)
    assert [has_half_kernels(torch.device("cuda", index), "bfloat16") for index in (0, 1)] == [True, False]
