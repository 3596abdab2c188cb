"""The memory that emulated half precision holds for the backward pass."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_torch.private.autograd import names_saved_tensor_hooks


class Results(TorchDispatchMode):
    """Follows the memory of every result, wherever it is then held."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result) if not func.is_view else ():
            if isinstance(tensor, torch.Tensor):
                self.made.append(
                    (StorageWeakRef(tensor.untyped_storage()), tensor.untyped_storage().nbytes())
                )
        return result

    def bytes_alive(self):
        return sum({storage.cdata: size for storage, size in self.made if not storage.expired()}.values())


MODELS = {
    "dense layers": (lambda: [m for _ in range(8) for m in (nn.Linear(32, 32), nn.ReLU())], (512, 32)),
    "a transformer": (
        lambda: [nn.TransformerEncoderLayer(32, 2, 128, 0.0, "gelu", batch_first=True) for _ in range(3)],
        (16, 32, 32),
    ),
    "with dropout": (
        lambda: [nn.TransformerEncoderLayer(32, 2, 128, 0.1, batch_first=True) for _ in range(3)],
        (16, 32, 32),
    ),
    "convolutions": (
        lambda: [m for _ in range(4) for m in (nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU())],
        (4, 8, 16, 16),
    ),
    "norms": (
        lambda: [m for _ in range(4) for m in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())],
        (512, 32),
    ),
}


@pytest.mark.parametrize(("layers", "shape"), MODELS.values(), ids=MODELS)
def test_float16_holds_little_more_than_half_of_what_float32_holds(layers, shape, monkeypatch):
    if len(shape) == 3 and not names_saved_tensor_hooks():
        pytest.skip("on this release emulated attention saves float32 values")
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: False)
    with torch.device("cpu"):
        model, x, held = nn.Sequential(*layers()), torch.randn(shape), []
    amp = MixedPrecision(model, optim.SGD(), Policy("float16", level="O2", loss_scale=1))
    gc.disable()
    try:
        for block in (contextlib.nullcontext(), amp.autocast()):
            with block, Results() as results:
                loss = model(x * 1).mean()
            held.append(results.bytes_alive())
    finally:
        gc.enable()
    assert 0.4 < held[1] / held[0] <= 0.65
    amp.backward(loss)
    assert amp.update().applied
