"""How a parameter is read and written under autocast.

At O2 a float32 parameter is its own master. Operations read a rounded working copy of it, which lives no longer
than the context and the autograd graph, and in-place operations write to the parameter itself. The master is
read in the model's own float32 islands, through `.data`, and by whatever is written into a weight.

Under `native` with half kernels no parameter is `rounded`. There products and embeddings round their own operands.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ampbridge.backend import Casting, Verdict
from ampbridge_torch.autocast import arguments, operations
from ampbridge_torch.autocast.arguments import Arguments, Call, Keywords, is_floating, map_floating
from ampbridge_torch.autocast.rounding import HALF_TYPES, LARGEST
from ampbridge_torch.private import compiler
from ampbridge_torch.private.autograd import is_transforming
from ampbridge_torch.private.marks import is_marked, mark
from ampbridge_torch.private.tensors import base_of

_MARK = "_ampbridge_weight"
_MASTER_MARK = "_ampbridge_master_view"
_UNROUNDED = "_ampbridge_unrounded"
_OUT_OF_FP8 = "_ampbridge_out_of_fp8"


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a parameter, its working copy, or a view of either."""
    return isinstance(tensor, torch.nn.Parameter) or is_marked(tensor, _MARK)


def is_of_weight(tensor: torch.Tensor) -> bool:
    """As `is_weight`, and also for a view that no context has seen being taken."""
    return is_weight(tensor) or isinstance(base_of(tensor), torch.nn.Parameter)


def as_weight(tensor: torch.Tensor, shares_master: bool = False) -> torch.Tensor:
    if not isinstance(tensor, torch.nn.Parameter):
        mark(tensor, _MARK)
        if shares_master:
            mark(tensor, _MASTER_MARK)
    return tensor


def _unrounded(tensor: torch.Tensor) -> torch.Tensor:
    """Return a result as the masters would have given it, apart from elements that were changed since."""
    if not is_marked(tensor, _UNROUNDED):
        return tensor
    seen, value = getattr(tensor, _UNROUNDED)
    return torch.where(tensor == seen, value, tensor).float() if seen.shape == tensor.shape else tensor


def _may_keep_copy(parameter: torch.Tensor) -> bool:
    """A frozen half base must not be held twice, and a copy must not outlive a transform that made it."""
    if parameter.dtype in HALF_TYPES and not parameter.requires_grad:
        return False
    return torch.compiler.is_compiling() or not is_transforming()


class WeightAccess:
    """The part of an autocast context that keeps working copies, and sends each use to a copy or a master."""

    wide: torch.dtype
    follows_weights = True
    """Whether views and casts of a weight must be known for what they are."""

    def __init__(
        self,
        casting: Casting,
        device_type: str,
        owned: Mapping[torch.Tensor, torch.Tensor],
        rounded: Collection[torch.Tensor],
        unquantized: Collection[torch.Tensor],
    ) -> None:
        self.casting, self.device_type = casting, device_type
        self.policy_type = getattr(torch, casting.dtype)
        self.rounded = rounded
        """The float32 parameters that every use must see rounded."""
        self.owned = owned
        """The run's parameters, each as its own key."""
        self.unquantized = unquantized
        """The parameters that the lists keep out of FP8. Their layers may never be called."""
        self.layer: Verdict = None
        """What the policy's lists say of the innermost listed layer that is running."""
        self.copies: dict[torch.Tensor, torch.Tensor] = {}
        self._traced_copies: dict[torch.Tensor, torch.Tensor] = {}
        """Each with its parameter."""

    def half_type(self) -> torch.dtype:
        """The type of products here: the policy's, unless the model has nested an autocast of another type.

        Dynamo cannot read a property of a mode that was entered outside the compiled function.
        """
        return torch.get_autocast_dtype(self.device_type) if self.casts() else self.policy_type

    def _is_out_of_fp8(self, weight: torch.Tensor) -> bool:
        if len(self.unquantized) == 0:
            return False
        is_parameter = isinstance(weight, torch.nn.Parameter)
        return weight in self.unquantized if is_parameter else is_marked(weight, _OUT_OF_FP8)

    def _weight_from(self, source: torch.Tensor, result: torch.Tensor, shares_master: bool = False) -> Any:
        """Mark a copy or a view of the weight `source`."""
        if self._is_out_of_fp8(source) and not isinstance(result, torch.nn.Parameter):
            mark(result, _OUT_OF_FP8)
        return as_weight(result, shares_master)

    def working_copy(self, weight: torch.Tensor, rounds: bool) -> torch.Tensor:
        raise NotImplementedError

    def drop_copies(self, written: Any = None) -> None:
        """Forget the copies that a write into these tensors may have outdated, or all of them."""
        if written is None or any(map(is_weight, arguments.floating((written,), {}))):
            self.copies.clear()

    def gather(self, func: Any, source: torch.Tensor, index: Any) -> Any:
        """Index with tensors or lists, which may name an element many times."""
        return func(source, index)

    def write(self, name: str, func: Any, target: torch.Tensor, rest: Arguments, kwargs: Keywords) -> Any:
        """Call an in-place function on a floating-point target."""
        if name not in operations.MIXES_IN_PLACE:
            rest, kwargs = map_floating(lambda tensor: tensor.to(target.dtype), (rest, kwargs))
        if name in operations.TAKES_SCALAR and target.dtype in LARGEST:
            top = LARGEST[target.dtype]
            rest = tuple([min(max(v, -top), top) if arguments.overflows(v, top) else v for v in rest])
        return func(target, *rest, **kwargs)

    def _is_master(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is read rounded but shares its memory with a float32 master."""
        return tensor in self.rounded or (len(self.rounded) > 0 and is_marked(tensor, _MASTER_MARK))

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype in (self.wide, torch.float64) else tensor.to(self.wide)

    def casts(self) -> bool:
        enabled = torch.is_autocast_enabled(self.device_type)
        return bool(enabled and torch.get_autocast_dtype(self.device_type) != torch.float32)

    def _in_island(self) -> bool:
        """Whether the model has turned autocast off. A denied layer is no island, as in other frameworks."""
        return not self.casts() and self.layer != "deny"

    def working(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a parameter's working copy. It is cached, so a tied weight's gradient is rounded once."""
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if not is_parameter and not (self.rounded and is_marked(tensor, _MASTER_MARK)):
            return tensor
        if not is_parameter or (
            tensor in self.rounded and (self._in_island() or self.half_type() != self.policy_type)
        ):
            return self._weight_from(tensor, self.working_copy(tensor, not self._in_island()))
        if tensor in self.copies:
            return self.copies[tensor]
        copy = self._weight_from(tensor, self.working_copy(tensor, tensor in self.rounded))
        if torch.compiler.is_compiling() and copy is not tensor:
            self._traced_copies[copy] = tensor
        if torch.is_grad_enabled() and copy is not tensor and _may_keep_copy(tensor):
            self.copies[tensor] = copy
        return copy

    def _may_compute_weight(self, name: str, args: Arguments, kwargs: Keywords) -> bool:
        """Whether a call could be part of a weight's next value, as in `0.999 * teacher + 0.001 * student`."""
        if not self.rounded or arguments.needs_gradient(args, kwargs):
            return False
        if operations.is_in_place(name):
            return any(is_marked(target, _UNROUNDED) for target in arguments.floating(args[:1], {}))
        operands = arguments.floating(args, kwargs)
        weights = [tensor for tensor in operands if self._is_master(tensor) or is_marked(tensor, _UNROUNDED)]
        largest = max([tensor.numel() for tensor in weights]) if weights else 0
        if not weights or any(t.layout != torch.strided or t.numel() > largest for t in operands):
            return False
        # An activation is larger than the weight, unless the batch is of one. Then its type tells it apart.
        others = [t for t in operands if not (is_weight(t) or is_marked(t, _UNROUNDED))]
        return all(t.dtype == torch.float32 or t.numel() == 1 for t in others)

    def _with_unrounded(self, call: Callable[[], Any], func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Give the result of `call` a second value, computed from the masters, for a later write to a weight.

        Evaluation computes such results too, and must see the weights rounded. Only the write tells them apart.
        """
        operands, settings = map_floating(lambda tensor: _unrounded(tensor).float(), (args, kwargs))
        value, result = func(*operands, **settings), call()
        # An in-place function of lists may return nothing.
        values, results = (operands[0], args[0]) if result is None else (value, result)
        for own, other in zip(*[arguments.floating((x,), {}) for x in (results, values)], strict=False):
            setattr(own, _UNROUNDED, (own.clone(), other))
        return result

    def _prepare_embedding(self, positions: tuple[int, int], args: Arguments, kwargs: Keywords) -> Call:
        position = arguments.position_of_table(args, kwargs)
        table, sparse = arguments.get(args, kwargs, position, "weight"), positions[position]
        max_norm = arguments.get(args, kwargs, 3, "max_norm") if position else None
        if max_norm is not None and not self.casting.exact:
            # The lookup renormalises its rows in place, which would reach only a copy of the table.
            ids, order = arguments.get(args, kwargs, 0, "input"), arguments.get(args, kwargs, 4, "norm_type")
            torch.embedding_renorm_(table.detach(), ids, max_norm, order or 2.0)
            self.drop_copies(table)
            args, kwargs = arguments.replace(args, kwargs, 3, "max_norm", None)
        if arguments.get(args, kwargs, sparse, "sparse"):
            # A sparse gradient cannot flow back through a cast, and the step needs it dense in any case.
            return arguments.replace(args, kwargs, sparse, "sparse", False)
        return args, kwargs

    def _redirect_view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Redirect a view of a bare parameter to its working copy.

        The context has not seen such a view being taken. That happened before it was entered, or under
        dynamo, which shows a mode neither `weight.T` nor iteration.
        """
        base = None if is_weight(tensor) else base_of(tensor)
        if base is not None and base in self._traced_copies:
            return self._weight_from(self._traced_copies[base], tensor)
        if base is None or base not in self.owned:
            return tensor
        parameter = self.owned[base]
        if tensor.numel() == parameter.numel() and 0 not in tensor.stride():
            return self._weight_from(
                parameter, self.working(parameter).as_strided(tensor.size(), tensor.stride())
            )
        copy = self.working_copy(tensor, parameter in self.rounded and not self._in_island())
        return self._weight_from(parameter, copy)

    def _attribute(self, getter: Any, tensor: torch.Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name in operations.VIEWS and not torch.compiler.is_dynamo_compiling() and compiler.is_at_work():
            return getter(tensor)  # An old dynamo reads the real `weight.T`, and must not leave a copy here.
        if name in operations.VIEWS:
            return self._view(name, getter, (tensor,), {})
        if name == "dtype" and not self.casts() and isinstance(tensor, torch.nn.Parameter):
            # Recurrent layers compare this with their input's type, and models cast their inputs to it.
            return self.wide if tensor.dtype in (*HALF_TYPES, torch.float32) else tensor.dtype
        return getter(tensor)

    def _assign(self, setter: Any, tensor: torch.Tensor, value: Any) -> Any:
        if tensor in self.rounded and getattr(setter.__self__, "__name__", "") == "data":
            self.copies.pop(tensor, None)
            value = self._merged(tensor, _unrounded(value))
        elif tensor in self.owned and is_floating(value) and value.dtype == self.wide == torch.float64:
            value = value.float()  # `layer.to(torch.float32)` in a forward pass, whose cast gave float64.
        return setter(tensor, value)

    def _merged(self, master: torch.Tensor, value: Any) -> Any:
        """Return the float32 value to store when `value` is written over a master.

        A value that was computed from the working copy, such as `weight.tril()`, mostly repeats the
        master's rounding. Those elements keep the master, or every step would erase its small updates.
        """
        if not is_floating(value) or value.dtype == master.dtype or value.shape != master.shape:
            return value
        master = master.detach().to(value.device)
        return torch.where(value == master.to(self.policy_type), master, value.float())

    def _view(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not args or not is_floating(args[0]):
            return func(*args, **kwargs)
        source, gathers = args[0], name == "__getitem__" and arguments.gathers(args[1])
        if is_marked(source, _UNROUNDED) and not gathers and not is_weight(source):
            views = [func(x, *args[1:], **kwargs) for x in (source, *getattr(source, _UNROUNDED))]
            for view, *pair in zip(*[arguments.floating((x,), {}) for x in views], strict=False):
                setattr(view, _UNROUNDED, tuple(pair))
            return views[0]
        if not self.follows_weights or not is_weight(source):
            return self.gather(func, source, args[1]) if gathers else func(*args, **kwargs)
        # Outside autograd a view may be taken to write through it, which a view of a copy would lose.
        may_write = name == "data" or not torch.is_grad_enabled()
        if may_write:
            self.copies.pop(source, None)
        if name != "data" and self._is_master(source):
            trains = source in self.rounded and source.requires_grad and name != "detach"
            if name == "view" and isinstance(args[-1], torch.dtype):
                return func(self.working(source).to(source.dtype), *args[1:])  # as wide as its `dtype` says
            if not gathers and (may_write or not trains):
                return map_floating(lambda view: self._weight_from(source, view, True), func(*args, **kwargs))
            source = self.working(source)
        elif not may_write:
            source = self.working(source)
        if gathers:
            return self.gather(func, self.widen(source) if self.casting.exact else source, args[1])
        return map_floating(lambda view: self._weight_from(source, view), func(source, *args[1:], **kwargs))

    def _in_place(self, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not args:  # The functions of `nn.init` pass their target by keyword.
            self.drop_copies()
            return func(**kwargs)
        target, read = args[0], self.working
        self.drop_copies(target)
        if any(map(is_weight, arguments.floating(args[:1], {}))):
            read = _unrounded if self.rounded and not arguments.needs_gradient(args, kwargs) else read
        rest, kwargs = map_floating(read, (args[1:], kwargs))
        if arguments.is_complex(target) and name not in operations.MIXES_IN_PLACE:
            rest = arguments.map_complex(lambda tensor: tensor.to(target.dtype), rest)
        if not is_floating(target):
            return func(target, *rest, **kwargs)
        if name == "copy_" and rest and self._is_master(target):
            rest = (self._merged(target, rest[0]), *rest[1:])
        if kwargs.get("dtype") == torch.float32:  # It must be the target's type, as it was in float32.
            kwargs = {**kwargs, "dtype": None}
        return self.write(name, func, target, rest, kwargs)
