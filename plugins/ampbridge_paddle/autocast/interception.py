"""How autocast gets to see operators. Paddle has no hook for that, so its entry points are wrapped.

The wrappers are in place only while some thread is inside an autocast block or a step. Outside autocast they
pass calls straight on to the original. A module's own name for an entry point, as after
`from paddle.linalg import matmul`, is wrapped too.
"""

import contextlib
import functools
import inspect
import operator
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import paddle
import paddle.nn.functional as F

from ampbridge_paddle.autocast import legacy_ir, operations
from ampbridge_paddle.autocast.context import AutocastContext, Function
from ampbridge_paddle.model import is_replicated
from ampbridge_paddle.private import operators, tracing
from ampbridge_paddle.private import primitives as p


class _Thread(threading.local):
    def __init__(self) -> None:
        self.context: AutocastContext | None = None
        self.enclosing: list[AutocastContext | None] = []


_thread = _Thread()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Suspend autocast on this thread. Parameters may change meanwhile, so cached copies are dropped."""
    try:
        with activated(None):
            yield
    finally:
        for context in (*_thread.enclosing, _thread.context):
            if context is not None:
                context.weight_cache.clear()


@contextlib.contextmanager
def activated(context: AutocastContext | None) -> Iterator[None]:
    """Make this the thread's autocast context, or suspend the current one with None."""
    _thread.enclosing.append(_thread.context)
    _thread.context = context
    try:
        with contextlib.nullcontext() if context is None else _PATCHES.applied():
            yield
    finally:
        _thread.context = _thread.enclosing.pop()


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


def _operator(name: str, original: Function) -> Function:
    return _wrap(original, lambda context, _, /, *args, **kwargs: context.call(name, original, args, kwargs))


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
    before = context.layer_override
    context.layer_override = context.models.verdicts.get(id(layer)) or before
    _thread.context = context
    try:
        return original(layer, *args, **kwargs)
    finally:
        context.layer_override = before


def _static_call(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run a to_static function as plain Python, because its cached programs know nothing of autocast."""
    _thread.context = context
    return (original if tracing.in_to_static() else tracing.call_undecorated)(*args, **kwargs)


def _loop(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Cast a loop's variables to the compute dtype first, because their dtype cannot change in the loop."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    given["loop_vars"] = p.map_floating(context.operand, given["loop_vars"])
    _thread.context = context
    return original(**given)


def _recompute(
    context: AutocastContext, original: Function, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not paddle.in_dynamic_mode():  # A program recomputes only under Paddle's distributed passes.
        _thread.context = context
        own = ("preserve_rng_state", "use_reentrant", "offload_indices")
        return function(*args, **{key: value for key, value in kwargs.items() if key not in own})
    state = context.fork()

    @functools.wraps(function.forward if isinstance(function, paddle.nn.Layer) else function, updated=())
    def block(*args: Any, **kwargs: Any) -> Any:
        with activated(state.fork()):
            return function(*args, **kwargs)

    return original(block, *args, **kwargs)


_FUNCTION_HANDLERS: dict[Function, Function] = {
    paddle.static.nn.while_loop: _loop,
    operators.RECOMPUTE: _recompute,
    operators.DIFFERENTIATE_PROGRAM: _uncast,
}


def _functions() -> dict[int, tuple[Function, Function]]:
    """Return each function that modules refer to by name, with its wrapper, keyed by identity."""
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
    # In a program these compare their operands' types before they reach an operator.
    named += [(f.__name__, f) for f in (paddle.concat, paddle.stack, paddle.add_n, paddle.where)]
    pairs = [(function, _operator(name, function)) for name, function in named]
    pairs += [(function, _wrap(function, handle)) for function, handle in _FUNCTION_HANDLERS.items()]
    return {id(pair[0]): pair for pair in pairs}


def _methods() -> list[tuple[type, str, Any, Any]]:
    found: list[tuple[type, str, Any, Any]] = []
    for cls in (*p.TENSOR_TYPES, operators.PARAMETER_TYPES[0]):
        for name in operations.METHODS & vars(cls).keys():
            method = vars(cls)[name]
            if isinstance(method, property) and method.fget is not None:
                found.append((cls, name, method, property(_operator(name, method.fget))))
            elif not isinstance(method, types.BuiltinFunctionType):
                found.append((cls, name, method, _operator(name, method)))
    handlers: list[tuple[type, str, Function]] = [
        (paddle.nn.Layer, "__call__", _layer_call),
        (operators.STATIC_FUNCTION, "__call__", _static_call),
        (operators.Block, "append_op", legacy_ir.append_op),
    ]
    return found + [(cls, name, vars(cls)[name], _wrap(vars(cls)[name], how)) for cls, name, how in handlers]


class _Patches:
    """The wrappers, which the first thread to enter autocast installs and the last to leave removes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._functions = _functions()
        self._methods: list[tuple[type, str, Any, Any]] = []
        self._modules: dict[int, tuple[dict[str, Any], dict[str, Function], dict[str, Function]]] = {}
        """Each namespace that holds entry points, with their originals and their wrappers by name."""
        self._searched: dict[str, object] = {}

    def search(self) -> None:
        """Find the modules' names for the entry points. Paddle's own modules are searched only once."""
        with self._lock:
            if not self._users:
                self._methods = _methods()
            for title, module in list(sys.modules.items()):
                if not isinstance(module, types.ModuleType) or self._searched.get(title) is module:
                    continue
                names = object.__getattribute__(module, "__dict__")  # `vars` would wake a lazy module.
                if title.startswith(("ampbridge_paddle", "paddle.base.libpaddle")):
                    continue
                if title.partition(".")[0] == "paddle":
                    self._searched[title] = module
                for name, value in names.copy().items():
                    if id(value) in self._functions:
                        _, originals, wrappers = self._modules.setdefault(id(names), (names, {}, {}))
                        originals[name], wrappers[name] = self._functions[id(value)]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._swap(on=True)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._swap(on=False)

    def _swap(self, on: bool) -> None:
        """Install or remove the wrappers. An entry point that someone else has replaced is left alone."""
        for names, originals, wrappers in self._modules.values():
            old, new = (originals, wrappers) if on else (wrappers, originals)
            # Every step swaps thousands of names, so the usual case has no loop in Python.
            untouched = all(map(operator.is_, map(names.get, old), old.values()))
            names.update(new if untouched else {key: new[key] for key in old if names.get(key) is old[key]})
        for cls, name, original, wrapper in self._methods:
            if vars(cls).get(name) is (original if on else wrapper):
                setattr(cls, name, wrapper if on else original)


_PATCHES = _Patches()
search_modules, wrappers_in_place = _PATCHES.search, _PATCHES.applied
