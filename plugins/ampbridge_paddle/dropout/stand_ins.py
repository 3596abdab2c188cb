"""The wrappers that hand Paddle's dropout its masks. They are in place only during a seeded run's passes."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn

from ampbridge import AmpError
from ampbridge.backend import Masks, Tensor
from ampbridge_paddle.autocast import current, writes
from ampbridge_paddle.autocast.arguments import Arguments, Function, Keywords
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.autocast.patching import Attribute, Patches
from ampbridge_paddle.dropout import masks, stacks
from ampbridge_paddle.helpers import listed
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private import stock_dropout
from ampbridge_paddle.scopes import Scope, overriding


class _Thread(threading.local):
    source: masks.Source | None = None
    in_backward = False
    """Whether a seeded run's backward pass is under way, outside the blocks that `recompute` runs again."""
    in_attention = False
    needs_weights = False
    """Whether attention has dropout, so that no fused kernel may hide its weights."""
    stack: Any = None
    """The recurrent stack that is running."""


_thread = _Thread()


def _seeded(**state: Any) -> Scope:
    def begin() -> None:
        _PATCHES.applied().__enter__()  # Both end with the scope around them.
        overriding(_thread, **state).__enter__()

    return Scope(begin, lambda: None)


def dropping(source: masks.Source) -> Scope:
    return _seeded(source=source, in_backward=False)


def backward_pass() -> Scope:
    return _seeded(in_backward=True)


def current_masks() -> Masks | None:
    return None if _thread.source is None else _thread.source.masks


def repeating() -> Callable[[], AbstractContextManager[None]]:
    """Return what makes the context for each run of a block. Every run gets the masks of the first."""
    source = _thread.source
    if source is None:
        return contextlib.nullcontext
    start, runs = source.masks.position, itertools.count()

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with dropping(source), source.masks.replaying(start) if next(runs) else contextlib.nullcontext():
            yield

    return context


def attending(function: Function, args: Arguments, kwargs: Keywords) -> AbstractContextManager[None]:
    """Return the context for a call of one of the functions that choose among the kernels for attention."""
    if _thread.source is None:
        return contextlib.nullcontext()
    return overriding(_thread, in_attention=True, needs_weights=_has_dropout(function, args, kwargs))


# Reading a call

_signature = functools.cache(inspect.signature)


def _given(function: Function, args: Arguments, kwargs: Keywords) -> Keywords:
    """Return a call's arguments by name, with the defaults."""
    defaults = {name: parameter.default for name, parameter in _signature(function).parameters.items()}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _has_dropout(function: Function, args: Arguments, kwargs: Keywords) -> bool:
    given = _given(function, args, kwargs)
    rates = [given.get(name) for name in ("p", "dropout", "dropout_p", "dropout_rate")]
    return bool(given.get("training", True)) and any(rates)


def _rate(given: Keywords) -> float | None:
    """Return the rate of a call that drops something. None leaves the call to Paddle, with its errors."""
    rate = given["p"]
    if not given["training"]:
        return None
    if p.is_tensor(rate):
        if not p.is_eager(rate):
            raise AmpError("In a program, seeded dropout needs its rate as a number, and not as a tensor.")
        rate = rate.item()
    return rate if isinstance(rate, int | float) and 0 < rate <= 1 else None


def _source() -> masks.Source:
    """Return where the mask that is needed now comes from."""
    if _thread.source is None or _thread.in_backward:
        raise AmpError(
            "Dropout ran in the backward pass, where it cannot get the seeded masks of the forward pass. To "
            "compute a block again, use paddle.distributed.fleet.utils.recompute."
        )
    return _thread.source


# The stand-ins


def _stand_in(original: Function, handle: Function) -> Function:
    """Return a wrapper that calls `handle(context, original, ...)` in a seeded pass, under autocast."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        context = current.thread.context
        if context is None or (_thread.source is None and not _thread.in_backward):
            return original(*args, **kwargs)
        if context.in_backward and not paddle.is_grad_enabled():  # It is a hook's work on a gradient.
            return original(*args, **kwargs)
        return handle(context, original, *args, **kwargs)

    kept: Function = paddle.jit.not_to_static(wrapper)
    return kept


def _as_operator(
    context: AutocastContext, function: Function, x: Tensor, out: Tensor | None = None
) -> Tensor:
    with overriding(current.thread, context=None):
        return writes.dispatch(context, "dropout", function, (x,), {"out": out})


def _dropout(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = _given(original, args, kwargs)
    x: Tensor = given.get("input", given["x"])
    axis, in_place = given["axis"], given.get("inplace")
    rate, rescales = _rate(given), given["mode"] == "upscale_in_train"
    if rate is None or not p.is_floating(x) or not (rescales or given["mode"] == "downscale_in_infer"):
        return original(*args, **kwargs)
    axes = None if axis is None else listed(axis)
    if axes is not None and (in_place or not axes or any(each not in range(len(x.shape)) for each in axes)):
        return original(*args, **kwargs)
    source, stack, in_order = _source(), _thread.stack, _thread.in_attention and len(x.shape) == 4

    def drop(x: Tensor) -> Tensor:
        if stack is not None:
            return masks.drop_between_levels(source, x, rate, stack.time_major)
        x = p.copy(x) if in_place else x
        return masks.drop(source, x, rate, axes, in_order=in_order, rescales=rescales)

    return _as_operator(context, drop, x, x if in_place and paddle.in_dynamic_mode() else None)


def _alpha_dropout(
    whole_channels: bool, context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    given = _given(original, args, kwargs)
    x, rate = given["x"], _rate(given)
    if rate is None or not p.is_floating(x) or (whole_channels and len(x.shape) < 2):
        return original(*args, **kwargs)
    return _as_operator(context, lambda x: masks.alpha_drop(_source(), x, rate, whole_channels), x)


def _fused_layer(context: AutocastContext, original: Function, layer: Any, /, input: Tensor) -> Any:
    return F.dropout(input, layer.p, axis=layer.axis, training=layer.training, mode=layer.mode)


def _fused(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if _has_dropout(original, args, kwargs):
        raise AmpError(
            f"{original.__name__} draws its dropout inside a kernel, which a seed cannot reach. Use "
            "scaled_dot_product_attention or the plain layers, or leave seed out of the policy."
        )
    return original(*args, **kwargs)


def _kernel(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return stock_dropout.PLAIN_KERNEL if _thread.needs_weights else original(*args, **kwargs)


def _attention_layer(context: AutocastContext, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with overriding(_thread, in_attention=True):
        return original(*args, **kwargs)


def _recurrent_layer(
    context: AutocastContext, original: Function, layer: Any, /, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if layer.time_major and _thread.source is not None and p.is_tensor(inputs):
        _thread.source.masks.note_time_first(*(None if size < 0 else size for size in inputs.shape[:2]))
    with overriding(_thread, stack=layer if isinstance(layer, stock_dropout.STACK) else None):
        return original(layer, inputs, *args, **kwargs)


def _stack_kernel(context: AutocastContext, original: Function, layer: Any, /, *args: Any) -> Any:
    if not (layer.training and layer.num_layers > 1 and 0 < layer.dropout <= 1):
        return original(layer, *args)
    with overriding(current.thread, context=None):
        return stacks.run(context, _source(), layer, *args)


def _attributes() -> list[Attribute]:
    handlers: list[tuple[type, str, Function]] = [
        *((cls, "forward", _attention_layer) for cls in stock_dropout.ATTENTION_LAYERS),
        *((cls, "forward", _recurrent_layer) for cls in (stock_dropout.STACK, nn.RNN, nn.BiRNN)),
        (stock_dropout.STACK, stock_dropout.STACK_KERNEL, _stack_kernel),
        (stock_dropout.FUSED_LAYER, "forward", _fused_layer),
    ]
    return [
        Attribute(cls, name, vars(cls)[name], _stand_in(vars(cls)[name], how)) for cls, name, how in handlers
    ]


_HANDLERS: dict[Function, Function] = {
    F.dropout: _dropout,
    F.alpha_dropout: functools.partial(_alpha_dropout, False),
    F.feature_alpha_dropout: functools.partial(_alpha_dropout, True),
    **dict.fromkeys(stock_dropout.KERNEL_CHOOSERS, _kernel),
    **dict.fromkeys(stock_dropout.FUSED, _fused),
}
_PATCHES = Patches({function: _stand_in(function, how) for function, how in _HANDLERS.items()}, _attributes)
search_modules = _PATCHES.search
