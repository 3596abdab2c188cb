"""The local variables of torch's own functions further up the stack, where nothing public tells the same."""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import checkpoint

from ampbridge_torch.private.autograd import may_run_in_backward

_CHECKPOINT = inspect.unwrap(checkpoint.checkpoint).__code__.co_filename
_RECURRENT = torch.nn.LSTM.forward.__code__.co_filename


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def open_checkpoints() -> tuple[list[tuple[Any, str]], bool]:
    """Find the blocks of `torch.utils.checkpoint` whose first pass is running.

    Returns:
        For each, the object and its attribute that hold the function to call again. Then, whether some other library
        may compute the running code again.
    """
    if not may_run_in_backward():
        return [], False
    blocks, is_torchs, has_others = [], False, False
    for frame in _frames():
        code = frame.f_code
        is_function = code.co_name == "forward" and code.co_varnames[:1] == ("ctx",)
        if code.co_filename != _CHECKPOINT:
            has_others |= is_function
            continue
        is_torchs = True
        if is_function:
            blocks.append((frame.f_locals["ctx"], "run_function"))
        elif inspect.isgenerator(generator := frame.f_locals.get("gen")):
            blocks.append((_state_of(generator), "recompute_fn"))
    return blocks, has_others or not is_torchs


def _state_of(generator: Any) -> Any:
    while generator.gi_yieldfrom is not None:
        generator = generator.gi_yieldfrom
    return generator.gi_frame.f_locals["new_frame"]


def is_checking_recurrent_input() -> bool:
    """Whether a recurrent layer is comparing its input's type with its weights', as it does outside autocast."""
    return any(frame.f_code is torch.nn.RNNBase.check_input.__code__ for frame in _frames())


def packed_layout() -> tuple[torch.Tensor | None, bool]:
    """The `sorted_indices` of the packed sequence that a recurrent layer is running on, and its `batch_first`."""
    for frame in _frames():
        if frame.f_code.co_filename == _RECURRENT and "sorted_indices" in frame.f_locals:
            return frame.f_locals["sorted_indices"], frame.f_locals["self"].batch_first
    return None, True
