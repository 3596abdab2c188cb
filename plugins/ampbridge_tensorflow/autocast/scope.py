"""Which autocast context is active on this thread.

The patches are shared by all threads, so each one looks here first, and does nothing if there is no context.
A block that `saved` has undone does nothing when it ends, since an interrupted generator ends it at any later time.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

from ampbridge_tensorflow.autocast import patching
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.autocast.patching import Patches
from ampbridge_tensorflow.autocast.policies import KerasPolicy
from ampbridge_tensorflow.autocast.weight_cache import WeightCache
from ampbridge_tensorflow.private import Function, functions


class _Thread(threading.local):
    context: AutocastContext | None = None
    policy: KerasPolicy | None = None
    """While a built-in layer runs under Keras's own policy there is this, and no context."""
    open: tuple[tuple[AutocastContext, Patches], ...] = ()
    """Every open context, outermost first, including those that are suspended."""
    blocks: tuple[object, ...] = ()
    """The `opened` and `suspended` blocks that have begun and not ended."""


thread = _Thread()


def call_in(context: AutocastContext | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with one of this thread's open contexts active, or with none."""
    before, thread.context = thread.context, context
    try:
        return function(*args, **kwargs)
    finally:
        thread.context = before


def call_under(policy: KerasPolicy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """With no context active, call a built-in layer or function under a Keras policy."""
    try:
        thread.policy = policy
        return function(*args, **kwargs)
    finally:
        thread.policy = None


def without_casting(function: Function, /, *args: Any) -> Any:
    """Call a function whose operations neither a context nor a Keras policy is to see."""
    before, thread.context, thread.policy = (thread.context, thread.policy), None, None
    try:
        return function(*args)
    finally:
        thread.context, thread.policy = before


def saved() -> Callable[[], None]:
    """Return a function that puts this thread's contexts and patches back as they are now."""
    context, policy, stack, blocks = thread.context, thread.policy, thread.open, thread.blocks

    def restore() -> None:
        closed = thread.open[len(stack) :]
        thread.context, thread.policy, thread.open, thread.blocks = context, policy, stack, blocks
        patching.require([patches for _, patches in stack])
        for ended, _ in closed:
            ended.cache.drop()

    return restore


class opened:
    """Apply the patches, and make a context the active one inside the block."""

    def __init__(self, context: AutocastContext, patches: Patches) -> None:
        self._context, self._patches = context, patches

    def __enter__(self) -> None:
        self._restore = saved()
        try:
            thread.open, thread.blocks = (
                (*thread.open, (self._context, self._patches)),
                (*thread.blocks, self),
            )
            patching.require([patches for _, patches in thread.open])
            thread.context = self._context
        except BaseException:
            self._restore()
            raise

    def __exit__(self, *_: object) -> None:
        if self in thread.blocks:
            self._restore()


def reopener(context: AutocastContext) -> Function:
    """Return a `call(function, *args)` that opens this context again, with an empty weight cache.

    It works on another thread too, and after the present block has ended.
    """
    patches = thread.open[-1][1]

    def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with opened(dataclasses.replace(context, cache=WeightCache()), patches):
            return function(*args, **kwargs)

    return call


class suspended:
    """Turn autocast off inside the block. Weights may change there, so their cached copies are dropped."""

    def __enter__(self) -> None:
        self._before = thread.context, thread.blocks
        thread.context, thread.blocks = None, (*thread.blocks, self)

    def __exit__(self, *_: object) -> None:
        if self in thread.blocks:
            thread.context, thread.blocks = self._before
            drop_copies()


def drop_copies(variable: Any = None) -> None:
    """Make every open context forget its cached copies of one variable, or of all variables."""
    for context, _ in thread.open:
        context.cache.drop(variable)


def under_autocast(action: Function) -> Callable[[Function], Function]:
    """Turn `action(context, original, *arguments)` into a patch.

    Under autocast the patch calls `action` with the context suspended. Otherwise it calls the original.
    """

    def replace(original: Function) -> Function:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            context = thread.context
            if context is None:
                return original(*args, **kwargs)
            thread.context = None
            try:
                return action(context, original, *args, **kwargs)
            finally:
                thread.context = context

        functions.hide_from_autograph(replacement)
        return replacement

    return replace


def on_operations(serve: Function) -> Callable[[Function], Function]:
    """Turn `serve(handler, original, *arguments)` into the patch that hands each operation to its handler."""

    def replace(original: Function) -> Function:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            context, policy = thread.context, thread.policy
            handler = context or (policy if policy is not None and policy.intercepts else None)
            if handler is None:
                return original(*args, **kwargs)
            try:
                thread.context = thread.policy = None
                return serve(handler.handle, original, *args, **kwargs)
            finally:
                thread.context, thread.policy = context, policy

        functions.hide_from_autograph(replacement)
        return replacement

    return replace
