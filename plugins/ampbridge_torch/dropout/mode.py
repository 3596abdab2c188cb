"""The function mode that gives torch's dropout its masks.

It lies beneath the autocast context, and so sees a call once its operands have been cast. What it makes of attention or
of a recurrent stack is therefore rounded as that one call is.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ampbridge import AmpError
from ampbridge.backend import Masks, Position, word_set
from ampbridge_torch.autocast import arguments, operations
from ampbridge_torch.autocast.arguments import Arguments, Keywords
from ampbridge_torch.dropout import bits, functions, recomputing, stacks
from ampbridge_torch.private import compiler
from ampbridge_torch.private.modes import redispatch
from ampbridge_torch.private.tensors import function_modes

_ATTENTION = compiler.traceable_attention()
_LAYER, _FUSED = "multi_head_attention_forward", "scaled_dot_product_attention"
_DRAWING = functions.DROPOUTS | stacks.STACKS | {_LAYER, _FUSED}
_CHECKPOINTS = word_set("tag_activation_checkpoint wrap_activation_checkpoint")
_CONTROL_FLOW = word_set("cond while_loop scan map_impl")

_IN_CONTROL_FLOW = (
    "Seeded dropout cannot number its calls inside torch.cond, while_loop, scan or map. Move the dropout out, use "
    "Python's own `if` or loop, or leave seed out of the policy."
)
_IN_BACKWARD = (
    "Dropout ran in the backward pass, outside torch.utils.checkpoint.checkpoint, so it cannot get the seeded "
    "masks of the forward pass again. Use that function, or leave seed out of the policy."
)


class Source:
    """What the modes of one run share."""

    def __init__(self, modules: Collection[nn.Module], replica: int) -> None:
        self.replica, self.may_be_recomputed = replica, False
        """The second says whether something other than torch's checkpoint may compute a draw again."""
        layers = [module for module in modules if isinstance(module, nn.MultiheadAttention | nn.RNNBase)]
        batch_first = [layer for layer in layers if layer.batch_first]
        is_mixed = len(batch_first) < len(layers)
        self.batch_first = {p: None for layer in batch_first if is_mixed for p in layer.parameters()}
        """Attention calls its function time first in any case. In a model with both kinds, these tell them apart."""

    @contextlib.contextmanager
    def dropping(self, masks: Masks) -> Iterator[None]:
        mode = DropoutMode(self, masks)
        with mode if torch.compiler.is_compiling() else recomputing.entered(mode):
            yield

    def backward(self) -> AbstractContextManager[Any]:
        """Return the context of an eager backward pass."""
        return _Refusal(self, _IN_BACKWARD) if self.may_be_recomputed else contextlib.nullcontext()


def innermost() -> "DropoutMode | None":
    modes = [mode for mode in function_modes() if isinstance(mode, DropoutMode)]
    return modes[-1] if modes else None


def current_masks() -> Masks | None:
    modes = [mode for mode in function_modes() if type(mode) is DropoutMode]
    return modes[-1].masks if modes else None


def attend(func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run the body of `multi_head_attention_forward`, so that the modes on the stack see the calls inside it."""
    mode = innermost()
    if mode is not None:
        mode.begin_attention(args, kwargs)
    try:
        if torch.compiler.is_compiling():
            return _ATTENTION(*args, **kwargs)
        return redispatch(func, types, args, kwargs)
    finally:
        if mode is not None:
            mode.in_attention = False


class DropoutMode(TorchFunctionMode):
    def __init__(self, source: Source, masks: Masks) -> None:
        TorchFunctionMode.__init__(self)
        self.source, self.masks, self.in_attention = source, masks, False

    def fork(self) -> "DropoutMode":
        """Return a mode that goes on from here by itself."""
        return DropoutMode(self.source, self.masks.fork())

    def draw(
        self, rate: float, shape: Sequence[int], device: torch.device, in_order: bool = False
    ) -> tuple[torch.Tensor, float]:
        """Take the next site. Return which elements are kept, and their factor."""
        if torch.compiler.is_compiling():
            masks = self.masks.fork()  # Otherwise the graph would return the list of all that it has drawn.
        else:
            masks = self.masks
            recomputing.notice_draw(self)
        draw = masks.draw(rate, shape, in_order=in_order or self.in_attention)
        self.masks.position = masks.position
        return bits.mask(draw, self.source.replica, shape, device), draw.scale

    def note_time_first(self, length: int, batch: int) -> None:
        if not torch.compiler.is_compiling():
            recomputing.notice_draw(self)
        self.masks.note_time_first(length, batch)

    def begin_attention(self, args: Arguments, kwargs: Keywords) -> None:
        query, known = arguments.get(args, kwargs, 0, "query"), self.source.batch_first
        if query.ndim == 3 and not (known and arguments.get(args, kwargs, 11, "out_proj_weight") in known):
            self.note_time_first(query.shape[0], query.shape[1])
        self.in_attention = True

    @compiler.traced_only_with_its_caller
    def __torch_function__(self, func: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        return self.see(operations.name_of(func), func, types, args, kwargs or {})

    def see(self, name: str, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run a call that the mode has caught."""
        if torch.compiler.is_compiling():
            return self._traced(name, func, types, args, kwargs)
        if name not in _DRAWING:
            return func(*args, **kwargs)
        start = self.masks.position
        try:
            return self._drawing(name, func, types, args, kwargs)
        except RuntimeError:  # Autocast may call it again with other types.
            self.masks.position = start
            raise

    def _drawing(self, name: str, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        if name in functions.DROPOUTS:
            return functions.dropout(self, name, func, args, kwargs)
        if name in stacks.STACKS:
            return stacks.run(self, func, stacks.positional(args, kwargs))
        if name == _LAYER:
            with self:
                return attend(func, types, args, kwargs)
        if name == _FUSED and 0 < (arguments.get(args, kwargs, 4, "dropout_p") or 0) <= 1:
            return functions.attention(self, *args, **kwargs)
        return func(*args, **kwargs)

    def _traced(self, name: str, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        if name in _CHECKPOINTS or name in _CONTROL_FLOW:
            with self:  # Dynamo lets a subgraph enter a mode only if the graph around it has done so.
                pass
        if name in _CHECKPOINTS:
            return self._checkpoint(func, args, kwargs)
        if name in _CONTROL_FLOW:
            return func(*[self._refusing(a) if callable(a) else a for a in args], **kwargs)
        # Dynamo cannot trace the method `unflatten` once a mode has caught it.
        return self._drawing(name, torch.unflatten if name == "unflatten" else func, types, args, kwargs)

    def _checkpoint(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """A subgraph may change nothing outside it. It tells how far it has come in the shape of an empty tensor."""

        def block(*inputs: Any, **keywords: Any) -> Any:
            inner = self.fork()
            with inner:
                result = args[0](*inputs, **keywords)
            _, site, sequence = inner.masks.position
            return result, torch.empty((0, site, *(sequence or ())), device="cpu")

        result, reached = func(block, *args[1:], **kwargs)
        _, site, *sequence = reached.shape
        self.masks.position = Position(self.masks.position.step, site, tuple(sequence) if sequence else None)
        return result

    def _refusing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def covered(*args: Any, **kwargs: Any) -> Any:
            with _Refusal(self.source, _IN_CONTROL_FLOW):
                return function(*args, **kwargs)

        return covered


class _Refusal(DropoutMode):
    """Stands where a mask would be wrong."""

    def __init__(self, source: Source, reason: str) -> None:
        TorchFunctionMode.__init__(self)
        self.source, self.reason = source, reason

    def draw(
        self, rate: float, shape: Sequence[int], device: torch.device, in_order: bool = False
    ) -> NoReturn:
        raise AmpError(self.reason)

    def note_time_first(self, length: int, batch: int) -> None:
        """No mask follows."""

    def _checkpoint(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        return func(self._refusing(args[0]), *args[1:], **kwargs)

    def see(self, name: str, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        if torch.compiler.is_compiling():
            return self._traced(name, func, types, args, kwargs)
        if name in operations.BACKWARD and func in operations.DIFFERENTIATING:
            with self:
                return redispatch(func, types, args, kwargs)
        return self._drawing(name, func, types, args, kwargs)
