"""A frozen half base with float32 adapters, as in LoRA."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from ampbridge import MixedPrecision, Policy, optim

WIDTH = 64


class Adapted(nn.Module):
    """Each matrix of the base has at least WIDTH squared elements, and nothing else has as many."""

    def __init__(self, base_type):
        super().__init__()
        self.table, self.linear = nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.conv, self.norm = nn.Conv1d(WIDTH, WIDTH, 1), nn.LayerNorm(WIDTH)
        self.batch_norm, self.attention = nn.BatchNorm1d(WIDTH), nn.MultiheadAttention(WIDTH, 2)
        self.experts = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 8)
        self.to(base_type).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)

    def block(self, h):
        h = self.norm(self.linear(h) + self.up(self.down(h)))
        h = h + self.attention(h, h, h)[0]
        h = self.batch_norm(self.conv(h[..., None]))[..., 0]
        if hasattr(F, "grouped_mm"):
            h = F.grouped_mm(h, self.experts.mT, offs=torch.tensor([3, 8], dtype=torch.int32))
        else:
            h = torch.cat([h[:3] @ self.experts[0].T, h[3:] @ self.experts[1].T])
        return torch.einsum("bi,oi->bo", h @ self.experts[1], self.table.weight)

    def forward(self, ids, recomputes=False):
        rows = self.table(ids)
        h = torch.cat([rows[:4], rows[4:] + self.up(self.down(rows[4:]))])
        logits = checkpoint(self.block, h, use_reentrant=False) if recomputes else self.block(h)
        return F.cross_entropy(logits / 8, ids)


class Allocations(TorchDispatchMode):
    """Watches the memory of every result, including those that only autograd holds."""

    def __init__(self, model):
        super().__init__()
        self.own, self.made = {p.untyped_storage().data_ptr() for p in model.parameters()}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.own and storage.nbytes() >= WIDTH**2 * tensor.element_size():
                self.made.append((str(func), StorageWeakRef(storage)))
        return result

    def large_and_alive(self):
        return [name for name, storage in self.made if not storage.expired()]


TYPES = [("bfloat16", "bfloat16"), ("float16", "float16"), ("bfloat16", "float16"), ("float16", "bfloat16")]
RUNS = [(*types, level) for types in TYPES for level in ("O1", "O2")] + [("bfloat16", "float32", "O1")]


@pytest.mark.parametrize("way", ["emulated", "half kernels", "recomputed", "exact"])
@pytest.mark.parametrize(("base", "dtype", "level"), RUNS)
def test_the_adapters_get_float32s_gradients_and_no_copy_of_the_base_is_held(
    base, dtype, level, way, monkeypatch
):
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: way == "half kernels")
    model, ids = Adapted(getattr(torch, base)), torch.arange(8)
    plain, types = copy.deepcopy(model).float(), [p.dtype for p in model.parameters()]
    plain(ids).backward()
    arithmetic = "exact" if way == "exact" else "native"
    amp = MixedPrecision(model, optim.SGD(), Policy(dtype, level=level, arithmetic=arithmetic, loss_scale=64))
    gc.disable()
    try:
        with amp.autocast():
            with Allocations(model) as allocations:
                loss = model(ids, way == "recomputed")
            assert way == "exact" or allocations.large_and_alive() == []
    finally:
        gc.enable()
    amp.backward(loss)
    gradients = amp.gradients()
    ours = torch.cat([gradients[name].flatten() for name in gradients])
    theirs = torch.cat([plain.get_parameter(name).grad.flatten() for name in gradients])
    unit = max(torch.finfo(getattr(torch, name)).eps for name in (base, dtype))
    assert (ours - theirs).norm() < 4 * unit * theirs.norm()
    assert amp.update().applied
    assert [p.dtype for p in model.parameters()] == types


def test_a_change_to_the_base_before_the_backward_pass_is_an_error_as_in_torch():
    model = Adapted(torch.bfloat16)
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16"))
    with amp.autocast():
        loss = model(torch.arange(8))
    model.linear.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        amp.backward(loss)


@pytest.mark.parametrize("way", ["create_graph", "torch.func"])
def test_a_gradient_penalty_goes_through_the_base(way):
    model, x = Adapted(torch.bfloat16), torch.randn(8, WIDTH)
    plain = copy.deepcopy(model).float()

    def penalty(net):
        def value(h):
            return net.linear(h + net.up(net.down(h))).square().sum()

        h = x.clone().requires_grad_()
        slope = (
            torch.func.grad(value)(x)
            if way == "torch.func"
            else torch.autograd.grad(value(h), h, None, True, True)[0]
        )
        return slope.square().mean()

    penalty(plain).backward()
    amp = MixedPrecision(model, optim.SGD(), Policy("float16", level="O2", loss_scale=64))
    with amp.autocast():
        loss = penalty(model)
    amp.backward(loss)
    error = amp.gradients()["up.weight"] - plain.up.weight.grad
    assert error.norm() < 4 * torch.finfo(torch.float16).eps * plain.up.weight.grad.norm()
