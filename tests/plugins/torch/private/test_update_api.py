"""The private parts of torch that the update relies on. Each test fails if one of them changes."""

import pytest
import torch

from ampbridge_torch.private import foreach, graphs
from ampbridge_torch.private.layouts import Layouts

CHANGES = {
    "type": lambda x: x.half(),
    "shape": lambda x: x[:1],
    "strides": lambda x: x.t(),
    "device": lambda x: x.to("meta"),
    "requires_grad": lambda x: x.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_layouts_tell_every_change(change):
    layouts = Layouts([torch.ones(3), torch.ones(2, 2)])
    assert layouts.match([torch.zeros(3), torch.zeros(2, 2)])
    assert not layouts.match([torch.zeros(3), CHANGES[change](torch.zeros(2, 2))])
    assert not layouts.match([torch.zeros(3)])


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_layouts_promise_nothing_of_tensors_without_strides():
    sparse = torch.eye(2).to_sparse_csr()
    assert not Layouts([sparse]).match([sparse])
    assert not Layouts([torch.eye(2)]).match([sparse])


@pytest.mark.parametrize(("skip", "expected"), [(0.0, [-0.5, 2, 3]), (1.0, [1, 16, 2])])
def test_fused_sgd(skip, expected):
    row = [torch.tensor([value]) for value in (1.0, 16.0, 2.0)]
    scalars = {"grad_scale": torch.tensor(8.0), "found_inf": torch.tensor(skip)}
    foreach.fused_sgd(*([tensor] for tensor in row), lr=0.5, momentum=0.5, **scalars)
    assert [tensor.item() for tensor in row] == expected


def test_fused_sgd_only_reads_gradients_that_have_no_scale():
    average, weight = torch.tensor([2.0]), torch.tensor([6.0])
    foreach.fused_sgd([average], [weight], lr=0.25, weight_decay=1, maximize=True)
    assert (average.item(), weight.item()) == (3, 6)


def test_which_options_replay_cuda_graphs():
    replaying = [mode for mode in graphs.compile_modes() if graphs.replays({"mode": mode})]
    assert replaying == ["reduce-overhead", "max-autotune"]
    assert graphs.replays({"options": {"triton.cudagraphs": True}})
    assert not graphs.replays({})
