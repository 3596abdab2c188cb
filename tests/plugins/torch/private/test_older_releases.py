"""What stands in for the functions that older releases of torch lack. Newer ones are made to use it too."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ampbridge_torch.private import autograd, hardware, modes


@pytest.mark.parametrize("lacks", [False, True])
def test_redispatch_shows_a_mode_the_calls_inside_a_function(lacks, monkeypatch):
    if lacks:
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    heard, x = [], torch.ones(1)

    class Opening(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            heard.append(func.__name__)
            if func is not F.softsign:
                return func(*args, **(kwargs or {}))
            with self:
                return modes.redispatch(func, types, args, kwargs or {})

    with Opening():
        result = F.softsign(x)
    assert (heard[:2], result.item()) == (["softsign", "abs"], 0.5)


def test_the_cpus_half_instructions_are_found_without_get_capabilities(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(torch._C._cpu, "_is_avx512_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(torch._C._cpu, "_is_amx_tile_supported", lambda: False, raising=False)
    found = hardware.cpu_capabilities()
    assert (found["avx512_bf16"], found["amx_bf16"]) == (True, False)


def test_hooks_that_cannot_be_called_are_not_hidden(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks", raising=False)
    with torch.autograd.graph.saved_tensors_hooks(abs, id):
        assert not autograd.allows_saved_tensor_hooks()
    assert autograd.allows_saved_tensor_hooks()
    assert autograd.saved_tensor_hooks() is None
