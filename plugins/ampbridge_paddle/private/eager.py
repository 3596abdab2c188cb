"""The storage and gradients of eager tensors, and the private attributes of layers."""

import math
import re
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from ampbridge.backend import Array, Tensor
from ampbridge_paddle.private.operators import DTYPES, PARAMETER_TYPES, place, raw
from ampbridge_paddle.scopes import Scope

_PARAMETER_MARK = "_ampbridge_parameter"
_probes: dict[int, int] = {}
"""For each parameter's id, how many hook numbers `has_had_hooks` has used."""


def from_array(array: Array) -> Tensor:
    """Copy an array into a new tensor. `paddle.to_tensor` would leak two Python objects on every call."""
    tensor = raw.full([], 0.0, DTYPES[str(array.dtype)], place())
    tensor.get_tensor().set(array, place())
    return tensor


def _alias(tensor: Tensor) -> Tensor:
    """Return another tensor on the same memory. Unlike a detached one, it outlives `clear_gradient`."""
    alias = raw.full([], 0.0, tensor.dtype, tensor.place)
    set_storage(alias, tensor)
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


def read_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the parameters' gradients, dense and without copying."""
    return [_gradient(parameter) for parameter in parameters]


def take_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Remove the parameters' gradients and return them.

    All are read before any is cleared, because two parameters may share one gradient tensor.
    """
    kept = read_gradients(parameters)
    for parameter, gradient in zip(parameters, kept, strict=True):
        if gradient is not None:
            parameter.clear_gradient(False)
    return kept


def take_gradient(parameter: Tensor) -> Tensor | None:
    return take_gradients([parameter])[0]


def give_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """Set a parameter's `grad` without copying."""
    parameter._copy_gradient_from(_alias(gradient))


def set_storage(parameter: Tensor, value: Tensor) -> None:
    """Give a parameter other storage, of any dtype, and keep its identity."""
    parameter.get_tensor()._share_data_with(value.get_tensor())


detached = paddle.Tensor.detach
"""Returns a tensor on the same memory. It is the method as it is when autocast has not wrapped it."""


def shares_memory(tensor: Tensor, other: Tensor) -> bool:
    return bool(tensor._is_shared_buffer_with(other))


def content_version(tensor: Tensor) -> tuple[int, int]:
    """Return a value that changes with an in-place operator on the tensor or a view, and with new storage."""
    return tensor.inplace_version, tensor.data_ptr()


def gradient_mode(enabled: bool) -> Scope:
    """Switch this thread's recording of gradients on or off for the length of a block."""
    before = paddle.is_grad_enabled()
    return Scope(lambda: paddle.set_grad_enabled(enabled), lambda: paddle.set_grad_enabled(before))


def has_had_hooks(parameter: Tensor) -> bool:
    """Return whether a hook was registered on a parameter. One that was removed again counts too.

    Paddle does not list hooks, but it numbers them. Each call of this function uses up one number.
    """
    key = id(parameter)
    if key not in _probes:
        weakref.finalize(parameter, _probes.pop, key, None)
    probes = _probes[key] = _probes.get(key, 0) + 1
    parameter._remove_grad_hook(number := parameter._register_grad_hook(_unchanged))
    return bool(number >= probes)


def _unchanged(gradient: Tensor) -> Tensor:
    return gradient


def backward(loss: Tensor, retain_graph: bool) -> None:
    """Run the backward pass, and let an interrupt or a MemoryError out of it as what it is.

    Paddle turns whatever Python code raises in there into an OSError, which keeps only the text.
    """
    try:
        loss.backward(retain_graph=retain_graph)
    except OSError as error:
        for kind in (KeyboardInterrupt, SystemExit, MemoryError):
            if found := re.search(rf"^(?:\(External\))?\s*{kind.__name__}: (.*)", str(error), re.MULTILINE):
                text = found[1].removeprefix("<EMPTY MESSAGE>")
                raise kind(*[int(text) if text.isdigit() else text] * bool(text)) from error
        raise


def reached_by(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the parameters that a backward pass from `loss` reaches, outside recomputed blocks."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node.node_ptr() not in seen:
            seen.add(node.node_ptr())
            waiting += node.next_functions
    return [t for t in parameters if t.grad_fn is not None and t.grad_fn.node_ptr() in seen]


def is_built(parameter: Tensor) -> bool:
    """Return False for a parameter that was made under `LazyGuard` and has no values yet."""
    return not issubclass(type(parameter), paddle.Tensor) or bool(parameter._is_initialized())


def own_parameters(layer: Any) -> dict[str, Tensor]:
    return {name: p for name, p in layer._parameters.items() if p is not None}


def parts_of(layer: Any) -> list[object]:
    """Return the names and ids of a layer's own sublayers and parameters, and the names of its saved buffers."""
    parts = layer._sub_layers, layer._parameters
    return [*((tuple(part), tuple(map(id, part.values()))) for part in parts), tuple(own_buffers(layer))]


def all_parameters(*roots: Any) -> list[Tensor]:
    """Return the parameters of these layers and their sublayers. A tied one is listed for each layer."""
    layers = (layer for root in roots for layer in root.sublayers(include_self=True))
    return [parameter for layer in layers for parameter in own_parameters(layer).values()]


def mark_parameters(*roots: Any) -> None:
    """Make `is_parameter` know the parameters of these layers, which unpickling leaves as plain tensors."""
    for parameter in all_parameters(*roots):
        if type(parameter) is paddle.Tensor:
            setattr(parameter, _PARAMETER_MARK, True)


def is_parameter(tensor: Tensor) -> bool:
    """Return whether an eager tensor, or a variable of the legacy IR, is some layer's parameter."""
    return issubclass(type(tensor), PARAMETER_TYPES) or _PARAMETER_MARK in vars(tensor)


def layer_setting(layer: Any, name: str) -> Any:
    """Return a private setting of a layer, such as `_epsilon`, or None. The tests of copy_weights pin them."""
    return getattr(layer, f"_{name}", None)


def is_excluded(layer: Any) -> bool:
    """Return whether a layer is marked to stay float32, as by `paddle.amp.decorate(excluded_layers=...)`."""
    return not getattr(layer, "_cast_to_low_precision", True)


def own_buffers(layer: Any) -> dict[str, Tensor]:
    """Return the layer's own persistable buffers, which are those that a state dict holds."""
    unsaved = layer._non_persistable_buffer_names_set
    return {name: b for name, b in layer._buffers.items() if b is not None and name not in unsaved}


def rebind_buffer(layer: Any, name: str, value: Tensor) -> None:
    layer._buffers[name] = value


def children(layer: Any) -> dict[str, Any]:
    """Return a layer's children. Unlike `named_children`, it lists a shared layer under each of its names."""
    return {name: child for name, child in layer._sub_layers.items() if child is not None}


def slice_of(vector: Tensor, start: int, end: int) -> Tensor:
    """Return a view of part of a vector. `Tensor._slice` would leak a Python object on every call."""
    part = raw.full([], 0.0, vector.dtype, vector.place)
    part.get_tensor()._share_data_with(vector.get_tensor()._slice(start, end))
    return part


def chunks_of(tensor: Tensor, length: int) -> list[Tensor]:
    """Split a contiguous tensor into flat views of at most `length` elements."""
    flat, size = _alias(tensor), math.prod(tensor.shape)
    flat.get_tensor()._set_dims([size])
    return [slice_of(flat, start, min(start + length, size)) for start in range(0, size, length)]


def wrapped_layer(wrapper: Any) -> Any:
    """Return the layer inside a DataParallel."""
    return wrapper._layers


def set_gradient_sync(wrapper: Any, enabled: bool) -> None:
    """Switch a DataParallel's own reducer on or off, with the flag behind `no_sync`."""
    wrapper.grad_need_sync = enabled
