"""Enters a run's autocast context: as a mode that sees every call, or through kernels at single operators.

The kernels serve `native` without operation lists or FP8, on a device that has half kernels of its own. A block is then
plain `torch.autocast`, with our kernels at the operators that a model seldom calls, and at those common ones where
it has needed them. To find that out, a few blocks are *watched*. They have every kernel, and the mode too, for what
never reaches an operator. A block gives the same results whether or not it is watched, unless it is the first to
need something.
"""

import operator
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from ampbridge.backend import Casting, word_set
from ampbridge_torch.autocast import cures
from ampbridge_torch.autocast.context import AutocastContext, entered_contexts, suspended
from ampbridge_torch.autocast.copies import Copies
from ampbridge_torch.autocast.exact import ExactContext
from ampbridge_torch.autocast.interception import COMMON, PRODUCTS, WRITES
from ampbridge_torch.autocast.native import NativeContext
from ampbridge_torch.autocast.registry import REGISTRY
from ampbridge_torch.autocast.relay import Needs, RelayContext
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.private import compiler, dispatcher

FIRST_WATCHED, WATCH_EVERY = 2, 101
"""A run's first blocks are watched, and of each line that begins blocks the first and then one in so many.

The period is prime, so that it meets each part of a cycle.
"""

# A model may get its first mask, or its first large sum, at any step. So these never wait to be needed.
_ALWAYS_IN_FLOAT16 = word_set("add sub rsub mul add_")
_ALWAYS_IN_HALF = word_set("scaled_dot_product_attention")
_ALWAYS_OFF_CUDA = word_set("sum pow rsqrt softmax")
"""CUDA's autocast runs these in float32 itself."""

RAN_TWICE = (
    "The model has taken a new path, on which torch.autocast alone fails ({}). The loss function was called "
    "again with ampbridge's own casts. Buffers and torch's random generators were put back first, but its other "
    "side effects up to that point have happened twice."
)

_IS_TRAINING = operator.attrgetter("training")

Managers = list[AbstractContextManager[Any]]

_REACHING_BACKWARD: "weakref.WeakKeyDictionary[Blocks, None]" = weakref.WeakKeyDictionary()
"""The runs that need kernels in a backward pass. That may be another run's, as in a GAN."""


class Blocks:
    """Makes the autocast blocks of one run, and keeps what they have learned about its model."""

    def __init__(self) -> None:
        self._needs = {True: Needs(), False: Needs()}
        """With gradients and without them."""
        self._counts: dict[object, int] = {}
        self._was_unwatched = False
        self._searches: dict[bool, int] = {}
        """After a miss, the extent of the needs then. The path may be rare, so blocks are watched until it grows."""
        self.follow((), {}, (), "cpu", False)

    def follow(
        self,
        modules: Iterable[torch.nn.Module],
        owned: Mapping[torch.Tensor, torch.Tensor],
        rounded: Collection[torch.Tensor],
        device_type: str,
        has_half_kernels: bool,
        unquantized: Collection[torch.Tensor] = (),
    ) -> None:
        """Take note of the model at set-up, or after a change. The arguments are as in `AutocastContext`."""
        self._attention = [module for module in modules if isinstance(module, torch.nn.MultiheadAttention)]
        self._has_halves = any(parameter.dtype in HALF_TYPES for parameter in owned)
        self._owned, self._rounded, self._unquantized = owned, rounded, unquantized
        self._device_type, self._has_half_kernels = device_type, has_half_kernels
        self._counts.clear()

    def context(self, casting: Casting) -> AutocastContext:
        """Return the context of a new block, for `forward` or `backward`."""
        kind: type[AutocastContext] = ExactContext if casting.exact else NativeContext
        if not torch.compiler.is_compiling() and self._suits_kernels(casting):
            kind = RelayContext
        rounded = self._rounded if casting.half_weights else {}
        return kind(
            casting, self._device_type, self._owned, rounded, self._has_half_kernels, self._unquantized
        )

    def _suits_kernels(self, casting: Casting) -> bool:
        if casting.exact or casting.fp8 or casting.allow_ops or casting.deny_ops or casting.allow_layers:
            return False
        # In a float32 run of a half model, any function may meet a weight to widen.
        suits = not self._has_halves if casting.dtype == "float32" else self._has_half_kernels
        return suits and casting.promote and REGISTRY.prepare()

    def forward(self, context: AutocastContext) -> Managers:
        """Return what to enter, in order, for a forward pass."""
        if not isinstance(context, RelayContext):
            outside = suspended(self._device_type, dropping_copies=True)
            return [outside, compiler.preserving_casts(), context.switch(), context]
        trains = torch.is_grad_enabled()
        needs, site = self._needs[trains], (trains, _caller())
        total, count = self._counts.get(trains, 0), self._counts.get(site, 0)
        self._counts[trains], self._counts[site] = total + 1, count + 1
        watched = (
            total < FIRST_WATCHED or count % WATCH_EVERY == 0 or self._searches.get(trains) == needs.extent()
        )
        if trains:
            self._was_unwatched = not watched
        context.needs, context.halves.keeps = needs, watched or needs.shares
        context.has_mode = watched or needs.mode or self._may_fuse()
        kernels = _Kernels(self, context, self._needed(context, needs), COMMON if watched else frozenset())
        managers: Managers = [context.switch(), kernels]
        if context.has_mode:
            managers += [compiler.preserving_casts(), context]
        if entered_contexts():
            managers.insert(0, suspended(self._device_type, dropping_copies=True))
        return managers

    def _may_fuse(self) -> bool:
        """In evaluation torch makes a transformer layer one operator, unless a mode or CUDA's autocast is on."""
        return self._device_type != "cuda" and not all(map(_IS_TRAINING, self._attention))

    def backward(self, casting: Casting) -> Managers:
        """Return what to enter for a backward pass. That is nothing, unless it runs some of the model's code."""
        runs = [run for reference in _REACHING_BACKWARD.keyrefs() if (run := reference()) is not None]
        if not runs and self._was_unwatched and self._suits_kernels(casting):
            return []
        context = self.context(casting)
        if not isinstance(context, RelayContext):
            return [compiler.preserving_casts(), context]
        context.needs, context.in_backward = self._needs[True], True
        context.halves = Copies(keeps=context.needs.shares, backward=True)
        needed = set[str]().union(*[self._needed(context, run._needs[True]) for run in (self, *runs)])
        return [_Kernels(self, context, needed, frozenset()), compiler.preserving_casts(), context]

    def _needed(self, context: RelayContext, needs: Needs) -> set[str]:
        needed = needs.operators & COMMON
        if needs.shares:
            needed |= PRODUCTS | WRITES
        if not PRODUCTS.isdisjoint(needed):  # They call each other.
            needed |= {*PRODUCTS, "scaled_dot_product_attention"}
        if context.policy_type == torch.float16:
            needed |= _ALWAYS_IN_FLOAT16
        if context.policy_type != torch.float32:
            needed |= _ALWAYS_IN_HALF if self._device_type == "cuda" else _ALWAYS_IN_HALF | _ALWAYS_OFF_CUDA
        return needed

    def learn(self, context: RelayContext, error: BaseException | None, *, was_watched: bool) -> None:
        """Take in what a block has found."""
        needs = context.needs
        needs.shares |= context.halves.was_reused
        needs.mode |= context.was_traced
        if needs.backward or context.was_traced:
            _REACHING_BACKWARD[self] = None
        if context.asks_for_watch:
            self._search(needs)
        elif isinstance(error, RuntimeError) and cures.refuses_a_type(error):
            if was_watched:  # The fault is the model's own.
                self._searches.clear()
            else:
                self._search(needs)

    def _search(self, needs: Needs) -> None:
        self._searches[needs is self._needs[True]] = needs.extent()

    def after_backward_error(self, error: RuntimeError) -> None:
        """A derivative of the model's own has met mixed types, so later backward passes get our casts."""
        if cures.refuses_a_type(error):
            self._needs[True].backward, _REACHING_BACKWARD[self] = True, None

    def may_have_missed(self, casting: Casting, error: Exception) -> bool:
        """Whether the last block may have failed only because it was not watched."""
        return self._was_unwatched and self._suits_kernels(casting) and cures.refuses_a_type(error)


class _Kernels:
    """Switches the kernels on for one block. The sets of common operators are as in `Registry.open`."""

    def __init__(
        self, blocks: Blocks, context: RelayContext, needed: set[str], for_now: frozenset[str]
    ) -> None:
        self._blocks, self._context, self._operators = blocks, context, (needed, for_now)

    def __enter__(self) -> None:
        self._before = dispatcher.switch()
        REGISTRY.open(self._context, *self._operators)
        dispatcher.Switch(self._context, False).apply()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._before.apply()
        REGISTRY.close(self._context, had_more=bool(self._operators[1]))
        self._context.halves.clear()
        self._blocks.learn(self._context, error, was_watched=bool(self._operators[1]))


def _caller() -> object:
    """The place in the user's code that has begun this block."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("ampbridge", "contextlib")):
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti
