"""Equinox's stock layers. Each is given with its tensors' names in the place of its arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox
import jax
from equinox import nn

from ampbridge.backend import join_names
from ampbridge_jax.layout.sheet import Output, Sheet, padding_of

_MOMENTUM = {"ema": "{} (and it normalises by the running values)", "batch": "{} (with a bias correction)"}
"""Neither mode of `BatchNorm` uses its running statistics as the other frameworks do."""


def usual_rank(layer: Any) -> tuple[Any, int] | None:
    """One of a stock layer's tensors, and the number of axes that it has unless it is stacked."""
    if isinstance(layer, nn.Linear | nn.Embedding):
        return layer.weight, 2
    if isinstance(layer, nn.Conv | nn.ConvTranspose):
        return layer.weight, layer.num_spatial_dims + 2
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return layer.weight or layer.bias, len(layer.shape)
    if isinstance(layer, nn.GroupNorm):
        return layer.weight, 1
    return (layer.weight_ih, 2) if isinstance(layer, nn.LSTMCell | nn.GRUCell) else None


def describe(sheet: Sheet, name: str, layer: Any, model_state: Any) -> None:
    if isinstance(layer, nn.Linear):
        sheet.linear(name, layer.weight, layer.bias, out_first=True)
    elif isinstance(layer, nn.Conv | nn.ConvTranspose):
        _convolution(sheet, name, layer)
    elif isinstance(layer, nn.Embedding):
        sheet.embedding(name, layer.weight)
    elif isinstance(layer, nn.MultiheadAttention):
        for leaf in ("query", "key", "value", "output"):
            path, own = join_names(name, f"{leaf}_proj"), getattr(layer, f"{leaf}_proj")
            called = join_names(name, leaf)
            sheet.general(path, own.weight, own.bias, 1, out_first=True, called=called, heads=layer.num_heads)
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        kind = "layer_norm" if isinstance(layer, nn.LayerNorm) else "rms_norm"
        sheet.norm(name, kind, (layer.weight, layer.bias), epsilon=layer.eps)
    elif isinstance(layer, nn.GroupNorm):
        sheet.norm(name, "group_norm", (layer.weight, layer.bias), epsilon=layer.eps, groups=layer.groups)
    elif isinstance(layer, nn.BatchNorm):
        tensors = layer.weight, layer.bias, *_statistics(layer, model_state)
        momentum = _MOMENTUM[layer.mode].format(layer.momentum)
        sheet.norm(name, "batch_norm", tensors, epsilon=layer.eps, momentum=momentum)
    elif isinstance(layer, nn.PReLU):
        sheet.slope(name, layer.negative_slope)
    elif isinstance(layer, nn.LSTMCell | nn.GRUCell):
        kind = "lstm" if isinstance(layer, nn.LSTMCell) else "gru"
        settings = {"activation": "tanh", "gate_activation": "sigmoid"}
        roles = {"weight": layer.weight_ih, "recurrent_weight": layer.weight_hh, "bias": layer.bias}
        sheet.gates(name, kind, roles, settings, out_first=True)
        sheet.found.add(
            name, kind, "new_recurrent_bias", getattr(layer, "bias_n", None), None, settings=settings
        )


def _convolution(sheet: Sheet, name: str, layer: Any) -> None:
    view, axes, transposed = sheet.shape(layer.weight), None, isinstance(layer, nn.ConvTranspose)
    padding = layer.padding
    if transposed:
        outputs, inputs, *window = view
        if layer.groups == 1:
            axes = (1, 0, *range(2, len(view)))
        elif inputs == 1 or outputs == layer.groups:
            view = inputs * layer.groups, outputs // layer.groups, *window
        else:  # Each group's matrix would have to be transposed, which no piece can say.
            return
    sheet.found.convolution(
        name,
        layer.weight,
        layer.bias,
        transposed=transposed,
        stride=layer.stride,
        dilation=layer.dilation,
        padding=padding_of(padding),
        padding_mode=layer.padding_mode.lower(),
        groups=layer.groups,
        channels_last=False,
        stored=(view, axes or tuple(range(len(view)))) if transposed else None,
        flipped=transposed,
    )
    sheet.outputs[name] = Output(name)


def _states(model_state: Any) -> list[Any]:
    found = jax.tree.leaves(model_state, lambda node: isinstance(node, nn.State))
    return [node for node in found if isinstance(node, nn.State)]


def _statistics(layer: Any, model_state: Any) -> Sequence[str]:
    for state in _states(model_state):
        try:
            return tuple(state.get(layer.ema_state_index if layer.mode == "ema" else layer.batch_state_index))
        except KeyError:
            continue
    return ()


def for_inference(params: Any) -> Any:
    return nn.inference_mode(params)


def call(model: Any, model_state: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Equinox's models take one sample, so the batch is mapped over, unless the model only takes it whole."""

    def whole(args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if not isinstance(model_state, nn.State):
            return model(*args, **keywords)
        return model(*args, jax.tree.map(lambda x: x, model_state), **keywords)[0]  # A call uses a state up.

    mapped = equinox.filter_vmap(whole)
    try:
        equinox.filter_eval_shape(mapped, args, keywords)
    except (TypeError, ValueError, IndexError):
        return whole(args, keywords)
    return mapped(args, keywords)
