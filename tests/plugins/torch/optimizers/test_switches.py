"""An optimizer that writes its parameters in `train` and `eval`, as schedule-free ones do."""

import pytest
import torch
from torch import nn

from ampbridge import MixedPrecision, Policy


class Switching(torch.optim.SGD):
    @torch.no_grad()
    def eval(self):
        self.param_groups[0]["params"][0].add_(torch.ones(1, 2))

    @torch.no_grad()
    def train(self):
        self.param_groups[0]["params"][0].sub_(torch.ones(1, 2))


@pytest.mark.parametrize(
    ("dtype", "masters"), [(torch.float32, True), (torch.bfloat16, True), (torch.float32, False)]
)
def test_the_model_and_the_export_see_the_write(dtype, masters):
    model = nn.Linear(2, 1, bias=False, dtype=dtype)
    optimizer = Switching(model.parameters(), 0.5)
    amp = MixedPrecision(model, optimizer, Policy("bfloat16", level="O2", master_weights=masters))
    nn.init.ones_(model.weight)
    optimizer.eval()
    assert model.weight.tolist() == [[2, 2]]
    optimizer.train()
    amp.step(model, torch.ones(2))
    optimizer.eval()
    amp.export()
    assert model.weight.tolist() == [[1.5, 1.5]]
    assert "eval" not in vars(optimizer)
