"""What follows the backward pass, in launches, bytes, memory and waits for the device."""

import pytest
import torch
from torch import nn

import simulated_cuda
from ampbridge import DynamicScale, MixedPrecision, Policy, optim

LAUNCHES = 60


def dense(layers=4, width=192):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).cuda()


def start(model, optimizer=None, scheduler=None, **settings):
    policy = Policy("float16", loss_scale=DynamicScale(8), clip_norm=1, **settings)
    return MixedPrecision(model, optimizer or optim.AdamW(1e-3), policy, scheduler=scheduler)


def updates(amp, losses, weight=lambda: 1):
    """A record of the update after each of the `losses`."""
    records = []
    for loss_fn in losses:
        with amp.autocast():
            loss = loss_fn().float().square().mean()
        amp.backward(loss, weight=weight())
        with simulated_cuda.recorded() as record:
            report = amp.update()
        records.append(record)
    assert report.applied
    return records


def second_window(amp, model, shape=(2, 192)):
    length = amp.policy.accumulate
    return updates(amp, [lambda: model(torch.randn(shape, device="cuda"))] * 2 * length)[length:]


def assert_within(records, model, budget):
    count = sum(parameter.numel() for parameter in model.parameters())
    assert sum(record.bytes_moved for record in records) / count <= budget
    assert sum(len(record.launches) for record in records) <= LAUNCHES * len(records)
    assert [record.waits for record in records] == [[]] * len(records)
    assert max(record.peak for record in records) / count < 0.1


CASES = {
    "AdamW": (lambda model: optim.AdamW(1e-3, spare_norms_and_biases=True), {}, 44),
    "torch's fused AdamW": (lambda model: torch.optim.AdamW(model.parameters(), fused=True), {}, 44),
    "SGD with momentum": (lambda model: optim.SGD(0.1, 0.9), {}, 36),
    "a moving average": (lambda model: None, {"ema_decay": 0.9}, 60),
    "a window of four": (lambda model: None, {"accumulate": 4}, 96),
    "a schedule": (lambda model: None, {"scheduler": optim.WarmupCosine(1, 20)}, 44),
}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("case", CASES)
def test_an_update_keeps_its_budget(case, level):
    optimizer, settings, budget = CASES[case]
    model = dense()
    assert_within(
        second_window(start(model, optimizer(model), level=level, **settings), model), model, budget
    )


@pytest.mark.parametrize("when", ["before set-up", "after set-up"])
@pytest.mark.parametrize("case", ["AdamW", "a moving average", "a window of four"])
def test_channels_last_weights_keep_it_too(case, when):
    optimizer, settings, budget = CASES[case]
    model = nn.Sequential(*(nn.Conv2d(64, 64, size) for size in (3, 1, 3, 3))).cuda()
    if when == "before set-up":
        model.to(memory_format=torch.channels_last)
    amp = start(model, optimizer(model), level="O2", **settings)
    model.to(memory_format=torch.channels_last)
    assert_within(second_window(amp, model, (1, 64, 7, 7)), model, budget)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {"accumulate": 2, "ema_decay": 0.9}),
        (torch.float32, {"master_weights": False}),
        (torch.float16, {"accumulate": 2}),
    ],
    ids=["window and average", "no masters", "a half model"],
)
def test_launches_do_not_grow_with_the_tensors(dtype, settings):
    counts = []
    for blocks in (2, 12):
        layers = (layer for _ in range(blocks) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4)))
        model = nn.Sequential(*layers).to("cuda", dtype)
        records = second_window(start(model, level="O2", **settings), model, (6, 4))
        assert not any(record.waits for record in records)
        counts.append([len(record.launches) for record in records])
    assert counts[0] == counts[1]


@pytest.mark.parametrize("weight", [lambda: 1, lambda: 37], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("length", [1, 4])
def test_experts_that_take_turns_cost_no_more(length, weight):
    experts = dense(40, 4)
    amp = start(experts, accumulate=length, level="O2")
    x = torch.randn(2, 4, device="cuda")
    routes = [torch.randperm(40)[:6].tolist() for _ in range(3 * length)]
    losses = [lambda route=route: sum(experts[index](x) for index in route) for route in routes]
    records = updates(amp, losses, weight)[length:]
    assert sum(len(record.launches) for record in records) <= LAUNCHES * len(records)
    assert not any(record.waits for record in records)


def test_a_weight_on_the_device_does_not_make_launches_grow_with_the_experts():
    counts = []
    for count in (4, 40):
        experts, x = dense(count, 4), torch.randn(2, 4, device="cuda")
        losses = [lambda part=experts[turn::4], x=x: sum(e(x) for e in part) for turn in (0, 1, 2, 1)] * 2
        records = updates(start(experts, accumulate=4), losses, lambda: torch.full((), 3, device="cuda"))[4:]
        assert not any(record.waits for record in records)
        counts.append([len(record.launches) for record in records])
    assert counts[0] == counts[1]


def test_a_whole_step_and_a_new_learning_rate_never_wait():
    model, optimizer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda(), optim.AdamW(1e-3)
    amp, x = start(model, optimizer, level="O2", accumulate=2), torch.randn(6, 4, device="cuda")
    amp.step(lambda: model(x).sum())
    with simulated_cuda.recorded() as record:
        for step in range(1, 6):
            optimizer.lr = 1e-3 / step
            report = amp.step(lambda: model(x).square().mean(), weight=step)
    assert record.waits == []
    assert float(report.lr) == pytest.approx(2e-4)
