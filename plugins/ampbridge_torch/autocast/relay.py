"""The context of a block that casts through the kernels of interception.py.

The kernels hand it the calls that need a rule. Where it is entered as a mode too, it passes calls on to them, so that
it changes no result, and acts itself only on what they cannot see.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from ampbridge_torch.autocast import arguments, cures, operations
from ampbridge_torch.autocast.arguments import Arguments, Keywords
from ampbridge_torch.autocast.native import NativeContext
from ampbridge_torch.autocast.registry import REGISTRY
from ampbridge_torch.private import autograd, compiler, dispatcher
from ampbridge_torch.private.tensors import function_modes

_GATING = frozenset(["mul"])


@dataclass
class Needs:
    """What a model has needed beyond plain `torch.autocast`."""

    operators: set[str] = field(default_factory=set)
    """Those whose kernels have had something to do."""
    shares: bool = False
    """Whether it uses a weight more than once."""
    mode: bool = False
    """Whether it does something that only the mode can see."""
    backward: bool = False
    """Whether it needs ours in the backward pass, for a recomputed block or a derivative of its own."""
    writes_infinity: bool = False
    """Whether it means the infinity that it writes into float16 tensors, which then is no sign of -1e9."""

    def extent(self) -> int:
        """A number that grows whenever a need is found."""
        return len(self.operators) + self.shares + self.mode + self.backward + self.writes_infinity


class RelayContext(NativeContext):
    needs: Needs
    has_mode = True
    asks_for_watch = False
    """Whether a kernel has seen a sign that the mode is needed."""
    was_traced = False
    """Whether a part of the block is compiled. Dynamo traces the mode, so its graph holds all the casts."""

    # As a mode

    def see(self, name: str, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        if torch.compiler.is_compiling():
            # The compiler's own calls come here too, untraced, as those to the profiler do.
            if torch.compiler.is_dynamo_compiling() and not compiler.is_in_subgraph():
                self.was_traced = True
            return NativeContext.see(self, name, func, types, args, kwargs)
        if self.suspended or name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        if name in operations.BACKWARD and func in operations.DIFFERENTIATING:
            self.needs.mode |= not self.in_backward
            return self._backward(func, types, args, kwargs)
        if self.is_derivative():
            self.needs.backward |= _is_product(name) and arguments.has_mixed_types(args, kwargs)
            return self._without_kernels(name, func, types, args, kwargs)
        if name == "multi_head_attention_forward" and not kwargs.get("training", True):
            # In evaluation torch makes a transformer layer one operator, unless a mode or CUDA's autocast is on.
            self.needs.mode |= self.device_type != "cuda" and not self._is_own(args)
        if not cures.hides_from_kernels(name, args, kwargs):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if not self.retries or not cures.refuses_a_type(error):
                    raise
        result = self._without_kernels(name, func, types, args, kwargs)
        self.needs.mode = True
        self.take_note(name)
        return result

    def _is_own(self, args: Arguments) -> bool:
        """Whether a call has one of the run's weights. `Blocks` asks the run's own layers for their mode."""
        return any(isinstance(value, torch.nn.Parameter) and value in self.owned for value in args)

    def _without_kernels(self, name: str, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        with dispatcher.skipping():
            return NativeContext.see(self, name, func, types, args, kwargs)

    # For the kernels

    def is_models_call(self) -> bool:
        """Whether a kernel was called by the model, and not by a compiler or by one of autograd's formulas."""
        if self.suspended:
            return False
        if compiler.is_at_work():
            self.was_traced = True
            return not self.has_mode
        # The mode is off the stack while it passes a call on.
        return not self.in_backward or self.casts() or self not in function_modes()

    def take_note(self, name: str) -> None:
        self.needs.operators.add(name)
        if not self.needs.backward and autograd.may_run_in_backward():
            self.needs.backward = True

    def operate(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run a call that a kernel has caught."""
        self.take_note(name)
        if name == "sigmoid":  # Its result may be a gate.
            self.needs.operators |= _GATING
            REGISTRY.add(_GATING)
        with dispatcher.skipping():
            return self._call(name, func, args, kwargs)


def _is_product(name: str) -> bool:
    return operations.KINDS.get(name.removesuffix("_").removesuffix("_backward")) in ("conv", "matmul")
