"""Reading and converting the arguments of an intercepted call, in code that dynamo can trace."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Call = tuple[Arguments, Keywords]
_PLAIN = (int, float, bool, type(None))


def is_floating(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def is_complex(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_complex()


def map_floating(convert: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Convert every floating-point tensor in `value`, which may be nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return convert(value) if value.is_floating_point() else value
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([item if type(item) in _PLAIN else map_floating(convert, item) for item in value])
    if kind is dict:
        return {
            key: item if type(item) in _PLAIN else map_floating(convert, item) for key, item in value.items()
        }
    return value


def map_complex(convert: Callable[[torch.Tensor], torch.Tensor], args: Arguments) -> Arguments:
    """Convert the complex tensors among the arguments, and inside those that are lists."""

    def converted(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([converted(item) for item in value])
        return convert(value) if is_complex(value) else value

    return tuple([converted(value) for value in args])


def complex_types(args: Arguments) -> list[torch.dtype]:
    groups = [value if type(value) in (list, tuple) else (value,) for value in args]
    return [value.dtype for group in groups for value in group if is_complex(value)]


def floating(args: Arguments, kwargs: Keywords) -> list[torch.Tensor]:
    """List the floating-point tensors among the arguments, and inside those that are lists."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            if value.is_floating_point():
                found.append(value)
        elif type(value) in (list, tuple):
            found.extend([item for item in value if is_floating(item)])
    return found


def has_mixed_types(args: Arguments, kwargs: Keywords) -> bool:
    return len({tensor.dtype for tensor in floating(args, kwargs)}) > 1


def get(args: Arguments, kwargs: Keywords, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def replace(args: Arguments, kwargs: Keywords, position: int, name: str, value: Any) -> Call:
    if len(args) > position:
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


def overflows(value: object, largest: float) -> bool:
    """Whether `value` is a finite Python number whose magnitude exceeds `largest`."""
    return isinstance(value, (int, float)) and largest < abs(value) < float("inf")


def needs_gradient(args: Arguments, kwargs: Keywords) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in floating(args, kwargs))


def gathers(index: object) -> bool:
    """Whether indexing copies rows, as an embedding does, instead of making a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, (torch.Tensor, list, np.ndarray)) for part in parts)


def position_of_table(args: Arguments, kwargs: Keywords) -> int:
    """An embedding's operator takes its table first. In `nn.functional` the indices come first."""
    return 0 if "indices" in kwargs or (args and is_floating(args[0])) else 1
