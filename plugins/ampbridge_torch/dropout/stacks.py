"""Runs a recurrent stack a layer at a time, with seeded dropout between the layers."""

from typing import Any

import torch

from ampbridge.backend import word_set
from ampbridge_torch.autocast.arguments import Arguments, Keywords
from ampbridge_torch.dropout.functions import Sites, masked
from ampbridge_torch.private import frames

STACKS = word_set("lstm gru rnn_tanh rnn_relu")
_SETTINGS = ("hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional")


def positional(args: Arguments, kwargs: Keywords) -> Arguments:
    """The arguments of one of `STACKS` in order. Its form for packed sequences has other names."""
    is_packed = "batch_sizes" in kwargs or (len(args) > 1 and _is_sizes(args[1]))
    names = ("data", "batch_sizes", *_SETTINGS) if is_packed else ("input", *_SETTINGS, "batch_first")
    return (*args, *[kwargs[name] for name in names[len(args) :]])


def _is_sizes(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point()


def run(sites: Sites, func: Any, args: Arguments) -> Any:
    """Run one of `STACKS`, with its arguments in order."""
    is_packed = _is_sizes(args[1])
    if is_packed:
        x, sizes, state, weights, has_biases, layers, rate, trains, both_ways = args
        order, batch_first = frames.packed_layout()
        length, batch, before, after = len(sizes), int(sizes[0]), [sizes], []
    else:
        x, state, weights, has_biases, layers, rate, trains, both_ways, batch_first = args
        length, batch, before, after = x.shape[int(batch_first)], x.shape[1 - batch_first], [], [batch_first]
    if not batch_first:
        sites.note_time_first(length, batch)
    if not trains or not rate or layers == 1:
        return func(*args)
    count, ways, finals = len(weights) // layers, 1 + both_ways, []
    for layer in range(layers):
        if layer:
            kept, scale = sites.draw(rate, (batch, length, x.shape[-1]), x.device, in_order=True)
            if is_packed:
                kept = _packed(kept if order is None else kept[order], sizes)
            elif not batch_first:
                kept = kept.transpose(0, 1).contiguous()
            x = masked(x, kept, scale)
        rows = slice(layer * ways, (layer + 1) * ways)
        start = state[rows] if isinstance(state, torch.Tensor) else [part[rows] for part in state]
        own = weights[layer * count : (layer + 1) * count]
        x, *final = func(x, *before, start, own, has_biases, 1, 0.0, trains, both_ways, *after)
        finals.append(final)
    return x, *[torch.cat(parts) for parts in zip(*finals, strict=True)]


def _packed(padded: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    return torch.cat([padded[:size, time] for time, size in enumerate(sizes.tolist())])
