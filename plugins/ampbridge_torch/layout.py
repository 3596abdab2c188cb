"""torch's built-in layers in the common layout."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ampbridge.backend import Array, Description, Piece, join_names
from ampbridge_torch.autocast.context import suspended
from ampbridge_torch.model import Models
from ampbridge_torch.state.cells import to_numpy

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTION_SETTINGS = ("transposed", "stride", "dilation", "padding", "padding_mode", "groups")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_NORMS = (*_BATCH_NORMS, *_INSTANCE_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_PADS = (nn.ConstantPad1d, nn.ConstantPad2d, nn.ConstantPad3d, nn.ReflectionPad2d, nn.ReplicationPad2d)


def _layers(models: Models) -> dict[nn.Module, str]:
    """List the modules without attention's `out_proj`, which is never called and is described with it."""
    modules = models.modules
    inner = {module.out_proj for module in modules if isinstance(module, nn.MultiheadAttention)}
    return {module: name for module, name in modules.items() if module not in inner}


class _Held:
    """A module's tensors by attribute, without running a parametrization, which may change its state."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        computed = nn.utils.parametrize.is_parametrized(self._module, name)
        return None if computed else getattr(self._module, name, None)


def pieces(models: Models) -> Sequence[Piece]:
    names: dict[int, str] = {}
    for module, path in models.modules.items():
        for leaf, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            names.setdefault(id(tensor), join_names(path, leaf))
    found = Description(
        list(models.parameters), models.buffers.present(), lambda tensor: names.get(id(tensor))
    )
    for module, name in _layers(models).items():
        found.visit(name)
        _describe(found, name, module)
    return found.pieces()


def _describe(found: Description, name: str, module: nn.Module) -> None:
    held = _Held(module)
    if isinstance(module, nn.Linear):
        found.linear(name, held.weight, held.bias, out_first=True)
    elif isinstance(module, _CONVOLUTIONS):
        settings = {setting: getattr(module, setting) for setting in _CONVOLUTION_SETTINGS}
        found.convolution(name, held.weight, held.bias, channels_last=False, **settings)
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        found.embedding(name, held.weight, module.padding_idx)
    elif isinstance(module, nn.MultiheadAttention):
        _attention(found, name, module)
    elif isinstance(module, _NORMS):
        _norm(found, name, module)
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        _recurrent(found, name, module)
    elif isinstance(module, _PADS):
        found.pads()


def _attention(found: Description, name: str, module: nn.MultiheadAttention) -> None:
    held, output = _Held(module), _Held(module.out_proj)
    settings = {"heads": module.num_heads, "time_first": not module.batch_first}
    apart = {"query": held.q_proj_weight, "key": held.k_proj_weight, "value": held.v_proj_weight}
    for part, (which, weight) in enumerate(apart.items()):
        layer = join_names(name, which)
        third: dict[str, Any] = {"part": part, "parts": 3, "settings": settings}
        found.matrix(layer, "linear", "weight", held.in_proj_weight, True, **third)
        found.matrix(layer, "linear", "weight", weight, True, settings=settings)
        found.add(layer, "linear", "bias", held.in_proj_bias, None, **third)
    found.reorders(None)
    found.linear(join_names(name, "output"), output.weight, output.bias, out_first=True, settings=settings)


def _norm(found: Description, name: str, module: Any) -> None:
    held = _Held(module)
    tensors = (held.weight, held.bias, held.running_mean, held.running_var)
    if isinstance(module, _BATCH_NORMS):
        momentum = "a cumulative average" if module.momentum is None else 1 - module.momentum
        found.norm(name, "batch_norm", tensors, epsilon=module.eps, momentum=momentum)
    elif isinstance(module, nn.LayerNorm):
        found.norm(name, "layer_norm", tensors, epsilon=module.eps)
    elif isinstance(module, nn.RMSNorm):
        epsilon = torch.finfo(torch.float32).eps if module.eps is None else module.eps
        found.norm(name, "rms_norm", tensors, epsilon=epsilon)
    else:
        groups = module.num_groups if isinstance(module, nn.GroupNorm) else module.num_features
        found.norm(name, "group_norm", tensors, epsilon=module.eps, groups=groups)


def _recurrent(found: Description, name: str, module: nn.RNNBase | nn.RNNCellBase) -> None:
    held = _Held(module)
    gated = "lstm" if isinstance(module, nn.LSTM | nn.LSTMCell) else "gru"
    kind = "rnn" if isinstance(module, nn.RNN | nn.RNNCell) else gated
    settings = {"activation": held.nonlinearity or "tanh", "gate_activation": "sigmoid"}
    if isinstance(module, nn.RNNBase):
        settings["time_first"] = not module.batch_first
        found.recurrent_stack(name, kind, held, module.num_layers, 1 + module.bidirectional, settings)
    else:
        found.gate_rows(name, kind, functools.partial(getattr, held), settings)


@contextlib.contextmanager
def evaluating(models: Models) -> Iterator[None]:
    modes = {module: module.training for module in models.modules}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


@contextlib.contextmanager
def capture(models: Models, keep: Callable[[str, Array], None]) -> Iterator[None]:
    """Hook the layers' outputs. Attention shows only its last, since one function runs all its projections."""

    def hook(name: str, _module: nn.Module, _inputs: Any, result: Any) -> None:
        output = result[0] if isinstance(result, tuple) else result
        if isinstance(output, torch.Tensor) and not torch.compiler.is_compiling():
            with suspended(models.device.type):
                keep(name, to_numpy(output))

    watched = (nn.Linear, nn.Embedding, nn.MultiheadAttention, *_CONVOLUTIONS, *_NORMS)
    with contextlib.ExitStack() as hooks:
        for module, name in _layers(models).items():
            if isinstance(module, watched):
                layer = join_names(name, "output") if isinstance(module, nn.MultiheadAttention) else name
                hooks.enter_context(module.register_forward_hook(functools.partial(hook, layer)))
        yield
