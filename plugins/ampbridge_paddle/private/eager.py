"""The storage of eager tensors, and what layers hold."""

import math
from collections.abc import Sequence
from typing import Any

import paddle

from ampbridge.backend import Array, Tensor
from ampbridge_paddle.private.operators import NEW_TYPES, place, raw


def from_array(array: Array) -> Tensor:
    """`paddle.to_tensor`, which leaks two Python objects on every call."""
    tensor = raw.full([], 0.0, NEW_TYPES[str(array.dtype)], place())
    tensor.get_tensor().set(array, place())
    return tensor


def _alias(tensor: Tensor) -> Tensor:
    """Another tensor on the same memory. Unlike a detached one, it outlives `clear_gradient`."""
    alias = raw.full([], 0.0, tensor.dtype, tensor.place)
    change_type(alias, tensor)
    return alias


def _gradient(parameter: Tensor) -> Tensor | None:
    gradient = parameter.grad
    if gradient is None:
        return None
    if gradient.is_selected_rows():
        rows = paddle.to_tensor(gradient.rows()).reshape([-1, 1])
        values = gradient._get_tensor_from_selected_rows()
        return raw.scatter_nd_add(paddle.zeros_like(parameter), rows, values)
    return _alias(gradient)


def take_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Take the gradients off, without copying. All are read first: two may be one tensor, cleared at once."""
    kept = [_gradient(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, kept, strict=True):
        if gradient is not None:
            parameter.clear_gradient(False)
    return kept


def take_gradient(parameter: Tensor) -> Tensor | None:
    return take_gradients([parameter])[0]


def give_gradient(parameter: Tensor, gradient: Tensor) -> None:
    parameter._copy_gradient_from(_alias(gradient))


def change_type(parameter: Tensor, value: Tensor) -> None:
    """Give a parameter other storage, of any type, and keep its identity."""
    parameter.get_tensor()._share_data_with(value.get_tensor())


def is_built(parameter: Tensor) -> bool:
    return not issubclass(type(parameter), paddle.Tensor) or bool(parameter._is_initialized())


def own_parameters(layer: Any) -> dict[str, Tensor]:
    return {name: p for name, p in layer._parameters.items() if p is not None}


def argument(layer: Any, name: str) -> Any:
    """A layer's `_epsilon` or the like, or None. The tests of copy_weights pin them."""
    return getattr(layer, f"_{name}", None)


def own_buffers(layer: Any) -> dict[str, Tensor]:
    """Those that a state dict holds."""
    unsaved = layer._non_persistable_buffer_names_set
    return {name: b for name, b in layer._buffers.items() if b is not None and name not in unsaved}


def rebind_buffer(layer: Any, name: str, value: Tensor) -> None:
    layer._buffers[name] = value


def children(layer: Any) -> dict[str, Any]:
    """Unlike `named_children`, with a shared layer under each of its names."""
    return {name: child for name, child in layer._sub_layers.items() if child is not None}


def _part(vector: Tensor, start: int, end: int) -> Tensor:
    """`Tensor._slice`, which leaks a Python object on every call."""
    part = raw.full([], 0.0, vector.dtype, vector.place)
    part.get_tensor()._share_data_with(vector.get_tensor()._slice(start, end))
    return part


def runs_of(tensor: Tensor, length: int) -> list[Tensor]:
    """A contiguous tensor as vectors of at most `length` elements, on its own memory."""
    flat, size = _alias(tensor), math.prod(tensor.shape)
    flat.get_tensor()._set_dims([size])
    return [_part(flat, start, min(start + length, size)) for start in range(0, size, length)]


def start_of(vector: Tensor, length: int) -> Tensor:
    return _part(vector, 0, length)


def wrapped_layer(wrapper: Any) -> Any:
    """What a DataParallel wraps."""
    return wrapper._layers


def allow_reducer(wrapper: Any, allowed: bool) -> None:
    """The flag behind `DataParallel.no_sync`."""
    wrapper.grad_need_sync = allowed
