"""Operators that write to a tensor. A write to a weight reaches its master, at float32's precision."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ampbridge import AmpError
from ampbridge.backend import HALF_TYPES, Tensor, map_nested
from ampbridge_paddle.autocast import exact, native, operations, regions
from ampbridge_paddle.autocast.arguments import Arguments, Function, Keywords
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.autocast.origins import Call
from ampbridge_paddle.autocast.rounding import saturated
from ampbridge_paddle.autocast.weights import take_view
from ampbridge_paddle.private import eager, operators, tracing
from ampbridge_paddle.private import primitives as p


def dispatch(
    context: AutocastContext, name: str, function: Function, args: Arguments, kwargs: Keywords
) -> Any:
    """Run any operator under autocast. One that writes to nothing goes on to the context."""
    if "out" in kwargs:
        out, kwargs = kwargs["out"], {key: value for key, value in kwargs.items() if key != "out"}
        if out is not None:
            return _write_out(context, out, dispatch(context, name, function, args, kwargs))
    if name in operations.WRITES_SECOND:
        return _write(context, Call(name, lambda out, x: function(x, out), (args[1], args[0]), {}, True))
    if not _is_in_place(name):
        return context.call(name, function, args, kwargs)
    if not args or name == "share_data_":
        return function(*p.map_tensors(p.local, args), **kwargs)
    if name == "addmm_" and context.in_fp8(Call("addmm", function, args, kwargs), args, kwargs):
        return _write_out(context, args[0], context.call("addmm", operators.raw.addmm, args, kwargs))
    function = (exact if context.casting.exact else native).IN_PLACE.get(name, function)
    return _write(context, Call(name, function, args, kwargs, True))


def may_write(name: str) -> bool:
    """Return whether an operator writes to a tensor, even if it is not given `out`."""
    return name in operations.WRITES_SECOND or _is_in_place(name)


def _is_in_place(name: str) -> bool:
    if name in operations.METHODS:
        return name in operations.IN_PLACE_METHODS
    return (
        name.endswith("_") and name not in operations.OPAQUE and name not in ("batch_norm_", "array_write_")
    )


def _write_out(context: AutocastContext, out: Any, result: Any) -> Any:
    if p.is_tensor(out):
        return _write(context, Call("overwrite", p.overwrite, (out, result), {}, True))
    return tuple(_write_out(context, *pair) for pair in zip(out, result, strict=False))


def _write(context: AutocastContext, call: Call) -> Any:
    """Run an in-place operator. A write to a parameter, or to a view of one, reaches the master."""
    (target, *others), kwargs = p.map_tensors(p.local, (call.args, call.kwargs))
    if not p.is_floating(target):
        return call.function(target, *others, **kwargs)
    if call.name in ("set_value", "__setitem__"):
        others, kwargs = map_nested(functools.partial(_from_numpy, context), (others, kwargs))
    call = call._replace(args=(target, *others), kwargs=kwargs)
    if call.name.removesuffix("_") in operations.VIEWS and context.origins.view_of(target) is not None:
        result = call.function(*call.args, **kwargs)
        context.origins.note_views(call._replace(in_place=False), result, lambda _: "outdated")
        return result
    if (found := _master_behind(context, target, (others, kwargs))) is not None:
        parameter, master = found
        others, kwargs = p.map_floating(lambda t: as_written(context, t, master), (others, kwargs))
        context.before_write(parameter)
        result = call.function(master, *others, **kwargs)
        return target if result is master else result
    is_traceable = call.name not in operations.RANDOM and eager.is_built(target)
    linked = context.origins.linked(call) if is_traceable else None
    context.before_write(target)
    result = _in_place(context, call)
    context.origins.note(linked, target)
    if p.is_floating(result):
        context.origins.same(result, target)
    return result


def _from_numpy(context: AutocastContext, value: Any) -> Any:
    """Return an array that is to be written as a tensor, if it has an origin or the dtype of `exact`."""
    if not isinstance(value, np.ndarray) or not paddle.in_dynamic_mode():
        return value
    if (tensor := context.origins.tensor_behind(value)) is not None:
        return tensor
    return eager.from_array(value) if context.casting.exact and value.dtype == np.float64 else value


def _in_place(context: AutocastContext, call: Call) -> Any:
    """Run an in-place operator on an activation, with the other operands cast to its dtype."""
    target = call.args[0]

    def converted(tensor: Tensor) -> Tensor:
        is_weight = context.models.is_parameter(tensor) or context.origins.view_of(tensor) is not None
        return saturated(context.operand(tensor) if is_weight else tensor, p.dtype_of(target))

    others, kwargs = p.map_floating(converted, (call.args[1:], call.kwargs))
    return call.function(target, *others, **kwargs)


def _master_behind(context: AutocastContext, target: Tensor, others: Any) -> tuple[Tensor, Tensor] | None:
    """Return the parameter that a write to `target` is meant for, and the part of it to write to."""
    if context.models.is_parameter(target):
        return target, target
    view = context.origins.view_of(target)
    if not paddle.in_dynamic_mode():
        if view is not None and all(step.call.name == "detach" for step in view.steps):
            return view.parameter, view.parameter
        if view is not None and tracing.in_to_static():
            raise AmpError("to_static cannot write through a view of a weight. Assign the whole weight.")
        return None
    if view is not None:
        master = view.taken_of(eager.detached(view.parameter), take_view)
        return (view.parameter, master) if eager.shares_memory(master, view.parameter) else None
    if any(map(context.origins.is_computed, p.floating_tensors(others))):  # It may predate the block.
        for parameter in context.models.parameters.values():
            if eager.shares_memory(target, parameter):
                return parameter, target
    return None


def as_written(context: AutocastContext, value: Tensor, master: Tensor) -> Tensor:
    """Return an operand of a write to `master`: in its dtype, and computed from masters alone."""
    if context.origins.is_computed(value):
        island = context.fork()
        island.region = regions.island(context.run_casting)
        value = context.origins.unrounded(value, functools.partial(_run_again, island))
    dtype = p.dtype_of(master)
    return p.to_half(p.cast(value, "float32"), dtype) if dtype in HALF_TYPES else p.cast(value, dtype)


def _run_again(context: AutocastContext, call: Call) -> Any:
    args, kwargs = p.map_tensors(context.operand, (call.args, call.kwargs))
    if not call.in_place:
        return context.compute(call.name, call.function, args, kwargs)
    target = p.copy(args[0])
    result = _in_place(context, call._replace(args=(target, *args[1:]), kwargs=kwargs))
    return result if p.is_floating(result) else target


# Stand-ins for the functions that copy or write with no operator


def copy_out(
    context: AutocastContext, original: Function, tensor: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """Copy a tensor to NumPy or to a device, and remember the origin of the copy."""
    is_array = original.__name__ == "numpy" and context.amp_state() is not None and p.is_floating(tensor)
    copy = original(context.widen(tensor) if is_array else tensor, *args, **kwargs)  # NumPy has no bfloat16.
    context.origins.note_copy(copy, tensor)
    return copy


def from_vector(
    context: AutocastContext,
    original: Function,
    /,
    vec: Tensor,
    parameters: Sequence[Tensor],
    name: Any = None,
) -> Any:
    """Stand in for `vector_to_parameters`, which gives the parameters the vector's own memory and dtype."""
    vec = as_written(context, vec, parameters[0])
    for parameter in parameters:
        context.before_write(parameter)
    return original(vec, parameters, name)


def convert(
    context: AutocastContext,
    original: Function,
    layer: Any,
    tensor: Tensor,
    device: Any,
    dtype: Any,
    *rest: Any,
) -> Any:
    """Convert one of a layer's tensors for good, as the layer's `to` does outside autocast.

    A weight that already reads as `dtype` keeps its master. The float64 of `exact` stands for float32.
    """
    wanted, casting = dtype if dtype is None else operators.type_name(dtype), context.run_casting
    if wanted == casting.dtype and context.models.is_rounded(tensor):
        dtype = None
    elif casting.exact and wanted == "float64" != p.dtype_of(tensor):
        dtype = "float32"
    if p.is_floating(tensor) and dtype is not None and operators.type_name(dtype) != p.dtype_of(tensor):
        context.before_write(tensor)
    return original(layer, tensor, device, dtype, *rest)
