"""torch's own optimizers and schedulers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

from ampbridge import CheckpointError, MixedPrecision, Policy, SettingError, optim
from ampbridge.conformance.harness import assert_same_state
from support import DATA

OPTIMIZERS = {
    **{name: getattr(torch.optim, name) for name in ("Adadelta", "Adafactor", "Adagrad", "NAdam", "RMSprop")},
    "fused AdamW": lambda ps: torch.optim.AdamW(ps, 0.01, fused=True),
    "fused SGD": lambda ps: torch.optim.SGD(ps, 0.1, 0.9, fused=True),
    "groups": lambda ps: torch.optim.Adam(
        [{"params": [p], "lr": 0.01 * i} for i, p in enumerate(ps)], amsgrad=True
    ),
}
SCHEDULERS = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "milestones": lambda o: schedulers.MultiStepLR(o, [1, 4]),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=9),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, 5)], [3]
    ),
}


def start(model, make_optimizer, make_scheduler=None):
    optimizer = make_optimizer(list(model.parameters()))
    scheduler = make_scheduler and make_scheduler(optimizer)
    return MixedPrecision(model, optimizer, Policy("float16", level="O2", loss_scale=64), scheduler=scheduler)


def slope_loss(model, slope):
    """Its gradient is exact in float16, so a float32 run sees the same one. A product rounds it on any device."""
    return sum(p.reshape(1, -1).mm(p.new_full((p.numel(), 1), slope)).sum() for p in model.parameters())


@pytest.mark.parametrize(
    "makers",
    [(make, None) for make in OPTIMIZERS.values()]
    + [(torch.optim.AdamW, make) for make in SCHEDULERS.values()],
    ids=[*OPTIMIZERS, *SCHEDULERS],
)
def test_equals_plain_torch_through_skips_and_a_resume(makers, tmp_path):
    plain = nn.Linear(3, 2)
    optimizer = makers[0](list(plain.parameters()))
    scheduler = makers[1] and makers[1](optimizer)
    model = copy.deepcopy(plain)
    amp = start(model, *makers)
    for index, slope in enumerate([1e4, 0.5, -2, 1e4, 0.25, 1, -1, 3]):
        if index == 4:
            amp.save(tmp_path / "state")
            model = nn.Linear(3, 2)
            amp = start(model, *makers)
            amp.load(tmp_path / "state")
        assert bool(amp.step(slope_loss, model, slope).skipped) == (slope == 1e4)
        if slope != 1e4:
            optimizer.zero_grad()
            slope_loss(plain, slope).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
    np.testing.assert_equal(
        amp.master_weights(), {k: p.detach().cpu().numpy() for k, p in plain.named_parameters()}
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.AdamW(0.01), lambda ps: torch.optim.AdamW(ps, 0.01)),
        (optim.Adam(0.01, weight_decay=0.1), lambda ps: torch.optim.Adam(ps, 0.01, weight_decay=0.1)),
        (optim.SGD(0.1, 0.9, nesterov=True), lambda ps: torch.optim.SGD(ps, 0.1, 0.9, nesterov=True)),
    ],
)
def test_the_neutral_optimizers_agree_with_torchs(ours, theirs):
    plain, x = nn.Linear(3, 2), torch.randn(20, 4, 3)
    model, optimizer = copy.deepcopy(plain), theirs(plain.parameters())
    amp = MixedPrecision(model, ours, Policy("float32", clip_norm=0.5, clip_rule="torch"))
    for batch in x:
        amp.step(lambda batch: model(batch).square().mean(), batch)
        optimizer.zero_grad()
        plain(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.not_simulated("sparse tensors")
def test_sparse_adam_touches_only_the_rows_seen():
    model = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    amp = start(model, lambda ps: torch.optim.SparseAdam(ps, 0.1))
    for row in (0, 1):
        amp.step(lambda ids: model(ids).sum(), torch.tensor([row, row]))
    assert amp.master_weights()["weight"].ravel().tolist() == pytest.approx([0.9, 0.9256, 1], abs=1e-4)


def test_wrong_schedulers_are_refused():
    model = nn.Linear(1, 1)
    other = torch.optim.SGD(model.parameters())
    for make, cause in (
        (schedulers.ReduceLROnPlateau, "metric"),
        (lambda o: schedulers.StepLR(other, 1), "another"),
    ):
        with pytest.raises(SettingError, match=cause):
            start(model, torch.optim.SGD, make)
    state = start(nn.Linear(1, 1), torch.optim.SGD, SCHEDULERS["milestones"]).state_dict()
    with pytest.raises(CheckpointError, match="MultiStepLR, and this run has none"):
        start(model, torch.optim.SGD).load_state_dict(state)


def test_version_1_with_torchs_optimizer_still_opens():
    model = nn.Linear(3, 2)
    amp = start(model, torch.optim.AdamW, SCHEDULERS["milestones"])
    amp.load(DATA / "formats" / "checkpoint-1-torch.safetensors")
    assert amp.state_dict()["optimizer0/state/weight/step"] == 3
    assert [float(amp.step(slope_loss, model, 1).lr) for _ in range(2)] == pytest.approx([1e-4, 1e-5])


def test_loading_does_not_share_memory_with_the_state():
    model = nn.Linear(3, 2)
    amp = start(model, torch.optim.AdamW)
    amp.step(slope_loss, model, 1)
    state = amp.state_dict()
    kept = copy.deepcopy(state)
    amp.load_state_dict(state)
    amp.step(slope_loss, model, 1)
    assert_same_state(state, kept)
