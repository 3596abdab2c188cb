"""The path that an accelerator takes. Without one, the CPU is made to take it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch import backend


class Kernels(TorchDispatchMode):
    """The operators that run, views apart."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


OPTIMIZERS = {
    "AdamW": lambda model: optim.AdamW(0.01, spare_norms_and_biases=True),
    "SGD": lambda model: optim.SGD(0.1, 0.9),
    "torch's fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True),
}
SETTINGS = [
    {},
    {"level": "O2"},
    {"level": "O2", "accumulate": 2, "ema_decay": 0.9},
    {"level": "O2", "master_weights": False},
]


def net(blocks):
    return nn.Sequential(*(layer for _ in range(blocks) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))))


def start(model, optimizer, settings):
    policy = Policy("float16", loss_scale=64, clip_norm=1, **settings)
    return MixedPrecision(model, OPTIMIZERS[optimizer](model), policy, scheduler=optim.WarmupCosine(1, 20))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_step_reads_nothing_and_ends_where_the_cpus_path_does(optimizer, settings, monkeypatch):
    model, data = net(2), torch.randn(8, 2, 6, 4)
    data[3, 1] *= 1e6
    ends = []
    for on_host in (backend.on_host, lambda device: False):
        monkeypatch.setattr(backend, "on_host", on_host)
        twin = copy.deepcopy(model)
        amp = start(twin, optimizer, settings)
        amp.step(lambda x, slope, m=twin: (m(x) * slope).mean(), *data[0])
        with Kernels() as kernels:
            reports = [amp.step(lambda x, slope, m=twin: (m(x) * slope).mean(), *batch) for batch in data]
        ends.append(([bool(report.skipped) for report in reports], amp.master_weights()))
    assert not {"_local_scalar_dense", "nonzero", "equal"} & set(kernels.names)
    assert ends[0][0] == ends[1][0]
    assert sum(ends[0][0]) == 1
    for name in ("0.weight", "1.weight", "3.bias"):  # A bias before a norm has only rounding noise to follow.
        np.testing.assert_allclose(ends[0][1][name], ends[1][1][name], atol=2e-3)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_the_kernels_of_an_update_do_not_grow_with_the_tensors(optimizer, settings, monkeypatch):
    monkeypatch.setattr(backend, "on_host", lambda device: False)
    counts = []
    for blocks in (2, 20):
        amp = start(model := net(blocks), optimizer, settings)
        for _ in range(4):
            with amp.autocast():
                amp.backward(model(torch.randn(6, 4)).square().mean())
            with Kernels() as kernels:
                amp.update()
        counts.append(len(kernels.names))
    assert counts[0] == counts[1]
