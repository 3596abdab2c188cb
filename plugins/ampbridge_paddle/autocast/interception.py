"""How autocast gets to see operators. Paddle has no hook for that, so its entry points are wrapped.

Outside autocast, and on other threads, the wrappers pass calls straight on to the original.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Generator
from typing import Any

import paddle
import paddle.nn.functional as F

from ampbridge.backend import HALF_TYPES, nested
from ampbridge_paddle.autocast import legacy_ir, operations, recurrent, regions, writes
from ampbridge_paddle.autocast.arguments import Function
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.autocast.current import thread as _thread
from ampbridge_paddle.autocast.half_kernels import HalfKernelContext
from ampbridge_paddle.autocast.patching import Attribute, Patches
from ampbridge_paddle.dropout import stand_ins
from ampbridge_paddle.model import is_replicated
from ampbridge_paddle.private import guards, operators, own_amp, partial_gradients, product_gradients, tracing
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.scopes import Scope, overriding


def suspended() -> Scope:
    """Suspend autocast on this thread. Parameters may change meanwhile, so cached copies are dropped."""
    before = _thread.context

    def begin() -> None:
        _thread.context = None
        _follow_with_own_amp(None)

    def resume() -> None:
        for context in _thread.open:
            context.drop_copies()
        _thread.context = before

    return Scope(begin, resume)


def activated(context: AutocastContext | None) -> Scope:
    """Make this the thread's autocast context, or suspend the current one with None."""
    before = dict(vars(_thread))

    def begin() -> None:
        _thread.context = context
        if context is not None:
            _thread.open += (context,)
            _PATCHES.applied().__enter__()  # It ends with the scope around it.
            if not paddle.in_dynamic_mode():
                _PROGRAM_PATCHES.applied().__enter__()
                product_rules_in_place().__enter__()
        _follow_with_own_amp(context)

    return Scope(begin, lambda: vars(_thread).update(before))


def _follow_with_own_amp(context: AutocastContext | None) -> None:
    """Give Paddle's own AMP the state that a context needs, until the scope around this call ends."""
    state = None if context is None else context.amp_state()
    if state is not None:
        own_amp.listing().__enter__()
    if own_amp.current() != (state or own_amp.OFF):
        own_amp.switched(state or own_amp.OFF).__enter__()


def _wrap(original: Function, handle: Function) -> Function:
    """Return a stand-in for `original` that calls `handle(context, original, ...)` with autocast suspended."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        context = _thread.context
        # With gradients off, the backward pass is computing a derivative and not recomputing a block.
        if context is None or (context.in_backward and not paddle.is_grad_enabled()):
            return original(*args, **kwargs)
        _thread.context = None
        try:
            return handle(context, original, *args, **kwargs)
        finally:
            _thread.context = context

    kept: Function = paddle.jit.not_to_static(wrapper)
    return kept


def _method(name: str, original: Function) -> Function:
    """Return the stand-in for an eager tensor's method. In a program, that tensor becomes a value of another class."""

    @functools.wraps(original)
    def of_own_class(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (original if p.is_eager(tensor) else getattr(type(tensor), name))(tensor, *args, **kwargs)

    return _operator(name, original, of_own_class)


def _operator(name: str, original: Function, in_general: Function | None = None) -> Function:
    """Return the stand-in for an operator. Most calls need nothing, and take the shortest way to find that out."""
    in_full = _wrap(
        original,
        lambda context, _, /, *args, **kwargs: writes.dispatch(
            context, name, in_general or original, args, kwargs
        ),
    )
    if writes.may_write(name) or name in operations.WITH_RULES:
        return in_full

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        context = _thread.context
        if context is None:
            return original(*args, **kwargs)
        if not context.is_left_alone(name, args, kwargs):
            return in_full(*args, **kwargs)
        _thread.context = None
        try:
            return original(*args, **kwargs)
        finally:
            _thread.context = context

    kept: Function = paddle.jit.not_to_static(wrapper)
    return kept


def _layers(original: Function) -> Function:
    """Return the stand-in for `Layer.__call__`."""
    in_full = _wrap(original, _layer_call)

    @functools.wraps(original)
    def wrapper(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        context = _thread.context
        is_ordinary = context is None or (id(layer) in context.models.ordinary and paddle.in_dynamic_mode())
        return (original if is_ordinary else in_full)(layer, *args, **kwargs)

    kept: Function = paddle.jit.not_to_static(wrapper)
    return kept


def _uncast(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _layer_call(
    context: AutocastContext, original: Function, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    context.models.meet(layer)
    if tracing.in_to_static() and "forward" not in vars(layer):  # The caller was a lambda, say.
        rewritten = tracing.converted(layer)
        if rewritten is not layer:
            _thread.context = context
            return rewritten(*args, **kwargs)
    if is_replicated(layer):
        context.models.require_known(layer)
    own = context.models.verdicts.get(id(layer))

    def run(*args: Any, **kwargs: Any) -> Any:
        with overriding(_thread, context=context), overriding(context, in_cell=recurrent.is_cell(layer)):
            return original(layer, *args, **kwargs)

    with (
        contextlib.nullcontext()
        if own is None
        else context.within(layer_override=nested(context.layer_override, own))
    ):
        if context.casting.exact and recurrent.is_composed(layer) and context.is_half("rnn", (), {}):
            return recurrent.as_projection(context, layer, run, args, kwargs)
        return run(*args, **kwargs)


def _in_float32(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = p.map_floating(context.wide_operand, (args, kwargs))
    _thread.context = context
    with context.within(layer_override="deny"):
        return original(*args, **kwargs)


def _widened(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(context, HalfKernelContext):
        args, kwargs = p.map_floating(context.widen, (args, kwargs))
    _thread.context = context
    return original(*args, **kwargs)


def _attention(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Cast the operands first where there are half kernels, because their dtype decides which one is chosen."""
    if isinstance(context, HalfKernelContext):
        args, kwargs = context.attention_operands(args, kwargs)
    _thread.context = context
    with stand_ins.attending(original, args, kwargs):
        return original(*args, **kwargs)


def _dividing_by_a_size(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    _thread.context = context
    with context.within(widens_integers=context.casting.exact):
        return original(*args, **kwargs)


def _on_masters(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    _thread.context = context
    with context.within(region=regions.island(context.run_casting)):
        return original(*args, **kwargs)


def _auto_cast(*args: Any, **kwargs: Any) -> Generator[None, None, None]:
    """Stand in for `paddle.amp.auto_cast`, which would do nothing on a CPU and cast twice elsewhere."""
    context = _thread.context
    if context is None:
        yield from guards.own_guard(*args, **kwargs)
        return
    settings = guards.settings(*args, **kwargs)
    if context.in_backward and regions.restores_paddles_state(settings):
        yield
        return
    with context.within(region=regions.asked_for(context.run_casting, settings)):
        yield


def _is_enabled(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> bool:
    return context.casting.dtype != "float32"


def _autocast_dtype(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if context.casting.dtype == "float32" else context.casting.dtype


def _check_dtype(
    context: AutocastContext, original: Function, /, input_dtype: Any, *args: Any, **kwargs: Any
) -> Any:
    """Let a half dtype, or the float64 of `exact`, pass for float32 in a function that lists only that."""
    try:
        return original(input_dtype, *args, **kwargs)
    except TypeError:
        ours = ("float64",) if context.casting.exact else HALF_TYPES if context.amp_state() else ()
        if operators.type_name(input_dtype) not in ours:
            raise
        return original("float32", *args, **kwargs)


def _static_call(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run a to_static function as plain Python, because its cached programs know nothing of autocast."""
    _thread.context = context
    return (original if tracing.in_to_static() else tracing.call_undecorated)(*args, **kwargs)


def _loop(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Cast a loop's variables to the compute dtype first, because their dtype cannot change in the loop."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    given["loop_vars"] = p.map_floating(context.wide_operand, given["loop_vars"])
    _thread.context = context
    return original(**given)


def _cell_loop(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Unroll the time steps if PIR knows their number. With this loop, it fails or loses the weights' gradients."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    length = paddle.utils.flatten(given["inputs"])[0].shape[0 if given.get("time_major") else 1]
    _thread.context = context
    return (original if length < 0 or operators.in_legacy_ir() else operators.CELL_UNROLLED)(*args, **kwargs)


def _recompute(
    context: AutocastContext, original: Function, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not paddle.in_dynamic_mode():  # A program recomputes only under Paddle's distributed passes.
        _thread.context = context
        own = ("preserve_rng_state", "use_reentrant", "offload_indices")
        return function(*args, **{key: value for key, value in kwargs.items() if key not in own})
    state, with_same_masks = context.fork(), stand_ins.repeating()

    @functools.wraps(function.forward if isinstance(function, paddle.nn.Layer) else function, updated=())
    def block(*args: Any, **kwargs: Any) -> Any:
        with with_same_masks(), activated(state.fork()):
            return function(*args, **kwargs)

    return original(block, *args, **kwargs)


def _public(name: str) -> Function:
    found: Function = next(
        getattr(owner, name) for owner in (paddle.linalg, paddle, F) if hasattr(owner, name)
    )
    return found


_QUESTIONS: dict[str, Function] = {"is_autocast_enabled": _is_enabled, "get_autocast_dtype": _autocast_dtype}
"""What a model may ask of `paddle.amp`, from Paddle 3.2 on."""
_FUNCTION_HANDLERS: dict[Function, Function] = {
    paddle.static.nn.while_loop: _loop,
    operators.CELL_LOOP: _cell_loop,
    **{vars(paddle.amp)[name]: answer for name, answer in _QUESTIONS.items() if name in vars(paddle.amp)},
    **dict.fromkeys(operators.ATTENTION, _attention),
    F.embedding_renorm_: _on_masters,
    F.multi_margin_loss: _dividing_by_a_size,
    paddle.nn.utils.parameters_to_vector: _uncast,
    paddle.nn.utils.vector_to_parameters: writes.from_vector,
    operators.CHECK_DTYPE: _check_dtype,
    operators.RECOMPUTE: _recompute,
    operators.DIFFERENTIATE_PROGRAM: _uncast,
    **dict.fromkeys(map(_public, operations.REFUSE_HALF), _widened),
    **dict.fromkeys(map(_public, operations.COMPOSED_IN_FLOAT32), _in_float32),
}


def _functions() -> dict[Function, Function]:
    """Return each function that modules refer to by name, with its wrapper."""
    named: list[tuple[str, Function]] = [
        (name, function)
        for module in operators.OPERATOR_MODULES
        for name, function in vars(module).items()
        if isinstance(function, types.BuiltinFunctionType) and name not in operations.INSPECTING
    ]
    # A projection is rounded once, after its bias, so these are taken whole and not operator by operator.
    transposed = F.conv1d_transpose, F.conv2d_transpose, F.conv3d_transpose
    named += [("conv", function) for function in (operators.CONVOLUTION, F.conv1d, *transposed)]
    named += [("linear", F.linear), ("einsum", paddle.einsum)]
    named += [(name, _public(name)) for name in operations.COMPARE_DTYPES]
    wrappers = {function: _operator(name, function) for name, function in named}
    return wrappers | {function: _wrap(function, handle) for function, handle in _FUNCTION_HANDLERS.items()}


def _methods(*classes: type) -> list[Attribute]:
    found: list[Attribute] = []
    for cls in classes:
        for name in operations.METHODS & vars(cls).keys():
            method = vars(cls)[name]
            if isinstance(method, property) and method.fget is not None:
                found.append(Attribute(cls, name, method, property(_operator(name, method.fget))))
            elif not isinstance(method, types.BuiltinFunctionType):
                wrap = _method if issubclass(cls, paddle.Tensor) else _operator
                found.append(Attribute(cls, name, method, wrap(name, method)))
        functions = [item for item in vars(cls).items() if isinstance(item[1], types.FunctionType)]
        found += [Attribute(cls, name, f, _FUNCTIONS[f]) for name, f in functions if f in _FUNCTIONS]
    return found


def _attributes() -> list[Attribute]:
    found = _methods(paddle.Tensor, operators.PARAMETER_TYPES[0])
    data = vars(paddle.Tensor)["data"]
    accessors = _operator("data", data.__get__), _operator("set_data", data.__set__)
    found.append(Attribute(paddle.Tensor, "data", data, property(*accessors)))
    call = vars(paddle.nn.Layer)["__call__"]
    found.append(Attribute(paddle.nn.Layer, "__call__", call, _layers(call)))
    handlers: list[tuple[type, str, Function]] = [
        (operators.STATIC_FUNCTION, "__call__", _static_call),
        (operators.Block, "append_op", legacy_ir.append_op),
        (*operators.CONVERSION, writes.convert),
        *((paddle.Tensor, name, writes.copy_out) for name in operators.COPIES),
        (paddle.io.DataLoader, "__iter__", _uncast),  # It forks its workers, which would inherit the block.
    ]
    found += [
        Attribute(cls, name, vars(cls)[name], _wrap(vars(cls)[name], how)) for cls, name, how in handlers
    ]
    found.append(
        Attribute(*partial_gradients.ENTRY, partial_gradients.ORIGINAL, partial_gradients.noting_inputs)
    )
    return found + [Attribute(guards.GUARD, name, *pair) for name, pair in _REDIRECTION.items()]


_REDIRECTION = guards.redirection(_auto_cast)
_FUNCTIONS = _functions()
_PATCHES = Patches(_FUNCTIONS, _attributes)
_PROGRAM_PATCHES = Patches({}, functools.partial(_methods, paddle.pir.Value, paddle.static.Variable))
_RULES = Attribute(*product_gradients.ENTRY, product_gradients.ORIGINAL, product_gradients.by_rules)
wrappers_in_place = _PATCHES.applied
product_rules_in_place = Patches({}, lambda: [_RULES]).applied


def search_modules() -> None:
    """Find what there is to wrap, which users and Paddle may have replaced or imported since the last search."""
    _PATCHES.search()
    _PROGRAM_PATCHES.search()
