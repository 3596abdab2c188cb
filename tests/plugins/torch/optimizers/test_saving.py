"""A checkpoint of a torch optimizer whose parameters, groups or state are not the usual ones."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from ampbridge import AmpWarning, CheckpointError, MixedPrecision, Policy


def started(layers, frozen=(), kind=torch.optim.AdamW):
    """A run after one step, with one parameter group for each of these layers."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    for index in frozen:
        model[index].requires_grad_(False)
    optimizer = kind([{"params": model[i].parameters(), "lr": 0.1 / (1 + i)} for i in layers])
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    amp = MixedPrecision(model, optimizer, Policy("bfloat16"), scheduler=scheduler)
    amp.step(model, torch.ones(3))
    return amp, model, optimizer


@pytest.mark.parametrize(
    ("layers", "frozen", "fault"),
    [
        ([1, 0], [], "'1.weight' in parameter group 1, and this run's in 0"),
        ([0], [], "trains '1.weight', and this run's does not"),
        ([0], [1], "has 2 parameter groups, and this run's has 1"),
    ],
)
def test_other_groups_are_refused(layers, frozen, fault):
    with pytest.raises(CheckpointError, match=fault):
        started(layers, frozen)[0].load_state_dict(started([0, 1])[0].state_dict())


def test_a_group_that_was_added_after_the_checkpoint_starts_afresh():
    amp, model, optimizer = started([0, 1])
    amp.load_state_dict(started([0], [1])[0].state_dict())
    amp.step(model, torch.ones(3))
    assert [optimizer.state[layer.bias]["step"] for layer in model] == [2, 1]
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.1 / 3, 0.05 / 3])


def test_a_layer_may_be_frozen_and_left_out_of_the_optimizer():
    runs = []
    for freezes in (False, True):
        model = nn.Sequential(nn.Linear(3, 3).requires_grad_(not freezes), nn.Linear(3, 1))
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        runs.append(MixedPrecision(model, optimizer, Policy("bfloat16")))
        if freezes:
            runs[1].load_state_dict(runs[0].state_dict())
        runs[-1].step(model, torch.ones(3))
    assert [state["step"] for state in optimizer.state.values()] == [2, 2]


class Counting(torch.optim.SGD):
    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1


class WithOwnFormat(torch.optim.SGD):
    def state_dict(self):
        return {**super().state_dict(), "slow": 1}


def test_state_that_belongs_to_no_parameter_is_saved():
    amp, model, optimizer = started([0, 1], kind=Counting)
    state = amp.state_dict()
    amp.step(model, torch.ones(3))
    amp.load_state_dict(state)
    assert optimizer.state["count"] == 1


def test_state_in_a_format_of_its_own_gets_a_warning():
    with pytest.warns(AmpWarning, match="does not hold.*slow"):
        started([0, 1], kind=WithOwnFormat)[0].state_dict()
