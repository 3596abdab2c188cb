"""The storage and gradients of eager tensors, and the private attributes of layers."""

import itertools
import math
import operator
import re
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import paddle

from ampbridge import AmpError
from ampbridge.backend import Array, Tensor
from ampbridge_paddle.private.operators import DTYPES, PARAMETER_TYPES, place, raw, type_name
from ampbridge_paddle.scopes import Scope

_PARAMETER_MARK = "_ampbridge_parameter"
CPU = paddle.CPUPlace()
_SUBLAYERS, _PARAMETERS = operator.attrgetter("_sub_layers"), operator.attrgetter("_parameters")
_GRADIENT, _FLOAT32 = operator.attrgetter("grad"), DTYPES["float32"]
_probes: dict[int, int] = {}
"""For each parameter's id, how many hook numbers `has_had_hooks` has used."""


def from_array(array: Array, where: Any = None) -> Tensor:
    """Copy an array into a new tensor. `paddle.to_tensor` would leak two Python objects on every call.

    As everywhere in Paddle, uint16 stands for bfloat16.
    """
    tensor = raw.full([], 0.0, DTYPES["bfloat16" if array.dtype == "uint16" else str(array.dtype)], CPU)
    tensor.get_tensor().set(array, place(where))
    return tensor


def _alias(tensor: Tensor) -> Tensor:
    """Return another tensor on the same memory. Unlike a detached one, it outlives `clear_gradient`."""
    alias = raw.empty([], _FLOAT32, CPU)  # On an accelerator it would allocate.
    alias.get_tensor()._share_data_with(tensor.get_tensor())
    return alias


def _dense(gradient: Tensor, parameter: Tensor) -> Tensor:
    if gradient.is_selected_rows():
        rows = paddle.to_tensor(gradient.rows()).reshape([-1, 1])
        values = gradient._get_tensor_from_selected_rows()
        return raw.scatter_nd_add(paddle.zeros_like(parameter), rows, values)
    return _alias(gradient)


def has_any_gradient(parameters: Iterable[Tensor]) -> bool:
    return any(map(operator.is_not, map(_GRADIENT, parameters), itertools.repeat(None)))


def read_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the parameters' gradients, dense and without copying."""
    return [None if (gradient := t.grad) is None else _dense(gradient, t) for t in parameters]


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


def free_storage(tensor: Tensor) -> None:
    """Let go of a tensor's memory until `set_storage`, also where an operator has saved it for its gradient."""
    tensor.get_tensor()._clear()


detached = paddle.Tensor.detach
"""Returns a tensor on the same memory. It is the method as it is when autocast has not wrapped it."""


def shares_memory(tensor: Tensor, other: Tensor) -> bool:
    return bool(tensor._is_shared_buffer_with(other))


def is_plain_float32(tensor: Tensor) -> bool:
    """Return whether a kernel can take an eager tensor's memory for a vector of float32 values."""
    is_dense = tensor._is_initialized() and tensor.is_dense() and tensor.is_contiguous()
    return bool(is_dense) and ((dtype := tensor.dtype) is _FLOAT32 or type_name(dtype) == "float32")


def made_disjoint(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Return the tensors, with a copy in place of each that overlaps an earlier one in memory."""
    found, end = list(tensors), 0
    spans = (
        (t.data_ptr(), index, t) for index, t in enumerate(tensors) if t is not None and 0 not in t.shape
    )
    for start, index, tensor in sorted(spans):
        if start < end or not tensor.is_contiguous():
            found[index] = raw.scale(tensor, 1.0, -0.0, True)
        else:
            end = start + math.prod(tensor.shape) * tensor.element_size()
    return found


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
    """Run the backward pass, and let an interrupt, a MemoryError or an AmpError out of it as what it is.

    Paddle turns whatever Python code raises in there into an OSError, which keeps only the text.
    """
    try:
        loss.backward(retain_graph=retain_graph)
    except OSError as error:
        for kind in (KeyboardInterrupt, SystemExit, MemoryError, AmpError):
            if found := re.search(rf"^(?:\(External\))?\s*{kind.__name__}: (.*)", str(error), re.MULTILINE):
                text = found[1].removeprefix("<EMPTY MESSAGE>")
                raise kind(*[int(text) if text.isdigit() else text] * bool(text)) from error
        raise


def reached_by(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the parameters that a backward pass from `loss` reaches, outside recomputed blocks."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and (address := node.node_ptr()) not in seen:
            seen.add(address)
            waiting += node.next_functions
    return [t for t in parameters if (node := t.grad_fn) is not None and node.node_ptr() in seen]


def is_built(parameter: Tensor) -> bool:
    """Return False for a parameter that was made under `LazyGuard` and has no values yet."""
    return not issubclass(type(parameter), paddle.Tensor) or bool(parameter._is_initialized())


def own_parameters(layer: Any) -> dict[str, Tensor]:
    return {name: p for name, p in layer._parameters.items() if p is not None}


def parts_of(layers: Collection[Any]) -> list[object]:
    """Return the names and ids of layers' own sublayers and parameters, and the names of their saved buffers."""
    tables = [*map(_SUBLAYERS, layers), *map(_PARAMETERS, layers)]
    return [
        list(map(len, tables)),
        list(itertools.chain.from_iterable(tables)),
        list(map(id, itertools.chain.from_iterable(map(dict.values, tables)))),
        [(id(layer), *names) for layer in layers if layer._buffers and (names := own_buffers(layer))],
    ]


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
