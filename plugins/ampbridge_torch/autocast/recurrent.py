"""The operands of a recurrent layer that cuDNN runs in float32."""

import itertools
from typing import Any

import torch

from ampbridge_torch.autocast.arguments import Arguments, is_floating, map_floating


def rounded(args: Arguments, half: torch.dtype) -> Arguments:
    """Return the operands in float32, rounded to `half`.

    cuDNN wants the weights in one buffer, as `flatten_parameters` leaves them. Otherwise it warns and copies them.
    """

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(half).float()

    def converted(value: Any) -> Any:
        if not _share_a_buffer(value):
            return map_floating(convert, value)
        order = sorted(range(len(value)), key=lambda index: value[index].storage_offset())
        pieces, end = [], 0
        for weight in (value[index] for index in order):
            pieces += [weight.new_zeros(weight.storage_offset() - end), weight.reshape(-1)]
            end = weight.storage_offset() + weight.numel()
        pieces.append(
            value[0].new_zeros(value[0].untyped_storage().nbytes() // value[0].element_size() - end)
        )
        parts = convert(torch.cat(pieces)).split([len(piece) for piece in pieces])
        views = dict(zip(order, parts[1::2], strict=True))
        return [views[index].view(weight.shape) for index, weight in enumerate(value)]

    return tuple([converted(value) for value in args])


def _share_a_buffer(value: Any) -> bool:
    """Whether this is a list of weights that lie in one buffer, apart from each other."""
    if type(value) is not list or len(value) < 2:
        return False
    if not all(is_floating(x) and isinstance(x, torch.nn.Parameter) and x.is_contiguous() for x in value):
        return False
    spans = sorted((x.storage_offset(), x.storage_offset() + x.numel()) for x in value)
    is_apart = all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    return is_apart and len({x.untyped_storage().data_ptr() for x in value}) == 1
