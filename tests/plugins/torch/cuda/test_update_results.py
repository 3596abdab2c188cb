"""The update on a device, which may not read a value, against plain torch on the host."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn

import simulated_cuda
from ampbridge import AmpError, DynamicScale, MixedPrecision, Policy, SettingError, TrainingAborted, optim

OPTIMIZERS = {
    "AdamW": (lambda ps: optim.AdamW(0.01), lambda ps: torch.optim.AdamW(ps, 0.01)),
    "Adam": (
        lambda ps: optim.Adam(0.01, weight_decay=0.1),
        lambda ps: torch.optim.Adam(ps, 0.01, weight_decay=0.1),
    ),
    "SGD": (lambda ps: optim.SGD(0.1), lambda ps: torch.optim.SGD(ps, 0.1)),
    "Nesterov": (
        lambda ps: optim.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1),
        lambda ps: torch.optim.SGD(ps, 0.1, 0.9, nesterov=True, weight_decay=0.1),
    ),
    "torch's fused AdamW": (
        lambda ps: torch.optim.AdamW(ps, 0.01, fused=True),
        lambda ps: torch.optim.AdamW(ps, 0.01),
    ),
    "torch's SGD": (lambda ps: torch.optim.SGD(ps, 0.1, 0.9),) * 2,
}
SHAPES = [(3, 2), (), (0,), (5,)]


def follow_plain_torch(name, devices, dtype=torch.float32, length=1):
    """Five windows of given gradients, of which the second overflows and the fourth has a weight of 0."""
    values = [torch.randn(shape, device="cpu").to(dtype) for shape in SHAPES]
    model = nn.ParameterList([v.to(devices[i % len(devices)], copy=True) for i, v in enumerate(values)])
    plain = [value.float().clone().requires_grad_() for value in values]
    averages = [value.detach().clone() for value in plain]
    ours, theirs = (make(ps) for make, ps in zip(OPTIMIZERS[name], (list(model), plain), strict=True))
    policy = Policy(
        "float16", level="O2", loss_scale=DynamicScale(8), clip_norm=1, accumulate=length, ema_decay=0.75
    )
    amp = MixedPrecision(model, ours, policy, scheduler=optim.WarmupPolynomial(0, 8))
    schedule = torch.optim.lr_scheduler.LambdaLR(theirs, lambda count: 1 - count / 8)

    def loss_fn(slopes):
        return sum((w.float() * s.to(w.device)).sum().cuda() for w, s in zip(model, slopes, strict=True))

    for window in range(5):
        slopes = [torch.randint(1, 9, shape, device="cpu") / 8 for shape in SHAPES]
        for turn in range(length):
            is_void = window == 3 and turn == 0 < length - 1
            given = [s * (np.nan if is_void else 3e38 if window == 1 else 1) for s in slopes]
            report = amp.step(loss_fn, given, weight=torch.tensor(0.0 if is_void else 2.0).cuda())
        assert bool(report.skipped) == (window == 1)
        if window != 1:
            for weight, slope in zip(plain, slopes, strict=True):
                weight.grad = slope
            norm = nn.utils.clip_grad_norm_(plain, 1)
            assert float(report.grad_norm) == pytest.approx(float(norm), rel=1e-6)
            theirs.step()
            schedule.step()
            averages = [0.75 * a + 0.25 * w.detach() for a, w in zip(averages, plain, strict=True)]
    for master, expected in zip(amp.master_weights().values(), plain, strict=True):
        np.testing.assert_allclose(master, expected.detach(), rtol=1e-5, atol=1e-6)
    saved = amp.state_dict()
    for place, expected in enumerate(averages):
        np.testing.assert_allclose(saved[f"average/{place}"], expected, rtol=1e-5, atol=1e-6)
    assert [p.device.type for p in model] == [devices[i % len(devices)] for i in range(len(SHAPES))]


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["own master", "separate master"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_follow_plain_torch(name, dtype, length):
    follow_plain_torch(name, ["cuda"], dtype, length)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["own master", "separate master"])
@pytest.mark.parametrize("name", ["AdamW", "Nesterov", "torch's fused AdamW", "torch's SGD"])
def test_weights_may_be_on_several_devices(name, dtype):
    follow_plain_torch(name, ["cpu", "cuda"], dtype, 2)


@pytest.mark.parametrize("name", ["AdamW", "Nesterov", "torch's fused AdamW"])
def test_a_device_without_float64_or_fused_kernels(name, monkeypatch):
    """As Apple's is. Its fused Adam takes `grad_scale` and `found_inf`, and ignores them."""
    kernel = torch._fused_adamw_
    ignoring = {"grad_scale": None, "found_inf": None}
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *lists, **named: kernel(*lists, **named | ignoring))
    monkeypatch.setattr("ampbridge_torch.placement.FUSING_DEVICES", ("cpu",))
    with simulated_cuda.without_float64():
        follow_plain_torch(name, ["cuda"], length=2)


def test_exact_is_refused_without_float64():
    with simulated_cuda.without_float64(), pytest.raises(SettingError, match="exact.*float64.*cuda"):
        MixedPrecision(nn.Linear(2, 2).cuda(), optim.SGD(), Policy("float16", arithmetic="exact"))


@pytest.mark.parametrize("limit", [contextlib.nullcontext, simulated_cuda.without_float64])
@pytest.mark.parametrize(("size", "overflowed"), [(1e-30, ()), (1e30, ()), (3e37, ("0",))])
def test_the_norm_holds_where_squares_leave_float32(size, overflowed, limit):
    model = nn.ParameterList([torch.zeros(2), torch.zeros(3)]).cuda()
    with limit():
        amp = MixedPrecision(model, optim.SGD(), Policy("float32", loss_scale=4))
        slope = torch.tensor([3 * size, -4 * size]).cuda()
        report = amp.step(lambda: (model[0] * slope).sum() + 0 * model[1].sum())
    assert report.overflowed == overflowed
    assert overflowed or float(report.grad_norm) == pytest.approx(5 * size, rel=1e-6, abs=0)


def test_a_users_write_to_a_half_parameter_counts():
    model = nn.ParameterList([torch.ones(3)]).to("cuda", torch.float16)
    amp = MixedPrecision(model, optim.SGD(2**-16), Policy("float16", level="O2", loss_scale=1))
    for _ in range(2):
        model[0].data[0] = 5
        amp.step(lambda: model[0].sum())
    assert amp.master_weights()["0"].tolist() == [5 - 2**-15, 1 - 2**-15, 1 - 2**-15]


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, device="cuda")
        self.register_buffer("seen", torch.zeros((), device="cpu"))
        self.register_buffer("total", torch.zeros(2, device="cuda"))

    def forward(self, x):
        self.seen += len(x)
        self.total += x.sum(0)
        return super().forward(x).sum()


def test_a_buffer_on_the_host_stays_there_and_is_rolled_back():
    amp = MixedPrecision(model := Counting(), optim.SGD(), Policy("float16", loss_scale=1))
    for value in (1, np.inf, 2):
        amp.step(model, torch.full((3, 2), value, dtype=torch.float32, device="cuda"))
    amp.load_state_dict(amp.state_dict())
    assert (model.seen.device.type, model.seen.item(), model.total.tolist()) == ("cpu", 6, [9, 9])


def test_a_frozen_layer_may_stay_on_the_host_or_move_and_a_trained_one_may_not():
    model = nn.ModuleList(
        [nn.Embedding(5, 4, device="cpu").requires_grad_(False), *(nn.Linear(4, 4).cuda() for _ in "ab")]
    )
    amp, ids = MixedPrecision(model, optim.SGD(), Policy("float16", loss_scale=1)), torch.arange(5)

    def loss_fn():
        hidden = model[1](model[0](ids.to(model[0].weight.device)).cuda())
        assert hidden.dtype == torch.float16
        return model[2](hidden).sum()

    assert amp.step(loss_fn).applied
    model[0].cuda()
    assert amp.step(loss_fn).applied
    model[2].cpu()
    with pytest.raises(AmpError, match=r"2\.weight.*moved to cpu"):
        amp.step(loss_fn)


@pytest.mark.parametrize("saved_on", ["cpu", "cuda"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.cpu  # Under a default device, torch 2.10 itself would make the count there.
def test_a_torch_optimizer_resumes_with_its_count_where_it_keeps_it(saved_on, fused):
    def run(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
        return MixedPrecision(model, optimizer, Policy("float32")), optimizer

    first = nn.Linear(2, 2, device=saved_on)
    second = copy.deepcopy(first).cuda()
    (amp, _), (resumed, optimizer) = run(first), run(second)
    amp.step(lambda: first.weight.square().sum())
    resumed.load_state_dict(amp.state_dict())
    amp.step(lambda: first.weight.square().sum())
    resumed.step(lambda: second.weight.square().sum())
    assert optimizer.state[second.weight]["step"].is_cuda == fused
    torch.testing.assert_close(second.weight.cpu(), first.weight.cpu())


def test_an_abort_reaches_a_loop_that_reads_no_report():
    model = nn.ParameterList([torch.ones(1)]).cuda()
    amp = MixedPrecision(model, optim.SGD(), Policy("float16", loss_scale=1, stuck_after=3, on_stuck="raise"))
    taken = []
    with simulated_cuda.recorded() as record, pytest.raises(TrainingAborted, match="stuck"):
        taken.extend(amp.step(lambda: model[0].sum() * np.inf) for _ in range(200))
    assert len(taken) == 100
    assert len(record.waits) < 10
