"""Makes a mask from Philox's words, on the device of the tensor that it is for."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ampbridge.backend import Draw, IntegerOps, host_words, philox
from ampbridge_torch.dropout import recomputing
from ampbridge_torch.private.autograd import is_transforming


def mask(draw: Draw, replica: int, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return a boolean tensor that is true where an element is kept."""
    axes = draw.axes or range(len(shape))
    sizes = [shape[axis] for axis in axes]
    settings = [draw.seed, replica, draw.site, draw.threshold]
    if is_transforming():  # `vmap` gives this empty tensor its axis if it is asked for different masks.
        kept = _operator(torch.rand(0, device=device), draw.step, sizes, settings, device)
    elif torch.compiler.is_compiling():
        kept = _operator(None, draw.step, sizes, settings, device)
    else:
        kept = _kept(draw.step, sizes, settings, device)
    return kept if draw.axes is None else kept.permute([draw.axes.index(axis) for axis in range(len(shape))])


def _kept(
    step: torch.Tensor, shape: Sequence[int], settings: Sequence[int], device: torch.device
) -> torch.Tensor:
    seed, replica, site, threshold = settings
    count = math.prod(shape)
    if device.type == "cpu":  # NumPy is twice as fast.
        return torch.from_numpy(host_words(count, seed, replica, int(step), site) >= threshold).view(shape)

    def interleave(words: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack([word >= threshold for word in words], 1).view(-1)

    # Python's integers, and a scalar on the host, go to a kernel as arguments and need no copy.
    number = step.long() if step.is_cpu else step.to(device, torch.int64)
    blocks = torch.arange(-(-count // 4), device=device)
    ops = IntegerOps(int, lambda word, bits: word >> bits, interleave)
    return philox(ops, [blocks, replica, number, site], seed)[:count].view(shape)


_SCHEMA = "(Tensor? mapped, Tensor step, SymInt[] shape, SymInt[] settings, Device device) -> Tensor"


@torch.library.custom_op("ampbridge::kept", mutates_args=(), schema=_SCHEMA)
def _operator(
    mapped: torch.Tensor | None,
    step: torch.Tensor,
    shape: Sequence[int],
    settings: Sequence[int],
    device: torch.device,
) -> torch.Tensor:
    """One node of a graph, where Philox would be a hundred."""
    recomputing.notice_compiled_draw()
    return _kept(step, shape, settings, device)


def _vmapped(
    info: Any, axes: Any, mapped: torch.Tensor, step: torch.Tensor, shape: Sequence[int], *rest: Any
) -> Any:
    return _operator(mapped, step, [info.batch_size, *shape], *rest), 0


_operator.register_fake(
    lambda _, step, shape, __, device: torch.empty(shape, dtype=torch.bool, device=device)
)
_operator.register_vmap(_vmapped)
