"""What an autocast region does with each operator, in both arithmetics and in every mode.

Tensors are never of a half type in here: half values travel in float32, or in float64 under `exact`.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from ampbridge import AmpError
from ampbridge.backend import Casting, Tensor, Verdict
from ampbridge_paddle.autocast import exact, operations
from ampbridge_paddle.autocast.rounding import hookable, round_value, rounded
from ampbridge_paddle.model import Models, identity
from ampbridge_paddle.private import ir, operators, tracing
from ampbridge_paddle.private import primitives as p

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Function = Callable[..., Any]
_PRODUCTS = ("linear", "conv", "matmul")
_MARK = "_ampbridge_weight"


class _Marks:
    """Which tensors are working copies or views of weights, and whether those are rounded to half."""

    def __init__(self) -> None:
        self._values: dict[object, bool] = {}
        """A PIR value takes no attributes."""

    def of(self, tensor: Tensor) -> bool | None:
        return self._values.get(tensor.id) if type(tensor) is paddle.pir.Value else vars(tensor).get(_MARK)

    def put(self, tensor: Tensor, half: bool | None) -> Tensor:
        if half is not None and type(tensor) is paddle.pir.Value:
            self._values[tensor.id] = half
        elif half is not None:
            setattr(tensor, _MARK, half)
        return tensor


class Region:
    def __init__(self, casting: Casting, models: Models, kernels: bool) -> None:
        self.casting, self.models, self.kernels = casting, models, kernels
        self.wide = "float64" if casting.exact else "float32"
        self.verdict: Verdict = None
        """On the innermost listed layer that is running."""
        self.in_backward = False
        self.marks = _Marks()
        self.copies: dict[object, tuple[Tensor, Tensor]] = {}
        self._replacements = exact.EXACT if casting.exact else exact.NATIVE

    def fork(self) -> "Region":
        """A region in the same state, with working copies of its own."""
        other = Region(self.casting, self.models, self.kernels)
        other.verdict, other.marks = self.verdict, self.marks
        return other

    # Operands

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor if p.dtype_of(tensor) == "float64" else p.cast(tensor, self.wide)

    def is_weight(self, tensor: Tensor) -> bool:
        return self.marks.of(tensor) is not None or self.models.is_parameter(tensor)

    def working(self, tensor: Tensor) -> Tensor:
        """An operand as the region computes with it.

        A weight has one copy for the whole region, so that its gradient is summed before it is rounded.
        """
        tensor = p.local(tensor)
        if not p.is_floating(tensor):
            return tensor
        if not self.models.is_parameter(tensor):
            return self.marks.put(self.widen(tensor), self.marks.of(tensor))
        half = self.casting.half_weights and self.models.is_rounded(tensor)
        as_it_is = not half and p.dtype_of(tensor) in (self.wide, "float64")
        # to_static refuses a program that takes a view of a parameter and later updates it.
        if as_it_is and not tracing.in_to_static():
            return tensor
        key = (
            identity(tensor),
            paddle.is_grad_enabled(),
            None if p.is_eager(tensor) else ir.program_of(tensor),
        )
        if key in self.copies:
            return self.copies[key][1]
        dtype = self.casting.dtype if half else "float32"
        copy = self.marks.put(p.copy(tensor) if as_it_is else rounded(tensor, dtype, self.wide), half)
        # A recomputed block has a backward pass of its own, which frees what it runs through.
        if not self.in_backward and ir.is_at_top_level(copy):
            self.copies[key] = tensor, copy
        return copy

    def _round(self, tensor: Tensor) -> Tensor:
        return rounded(tensor, self.casting.dtype, self.wide)

    def _round_result(self, tensor: Tensor) -> Tensor:
        return hookable(self._round(tensor))

    def _round_operand(self, tensor: Tensor) -> Tensor:
        if self.casting.exact:
            return rounded(tensor, self.casting.dtype, self.wide, gradient_too=self.is_weight(tensor))
        return tensor if self.marks.of(tensor) else self._round(tensor)

    # Operators

    def call(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        if "out" in kwargs:
            out, kwargs = kwargs["out"], {key: value for key, value in kwargs.items() if key != "out"}
            if out is not None:
                return self._into(out, self.call(name, function, args, kwargs))
        if name in operations.OPAQUE:
            raise AmpError(
                f"The operator {name!r} holds products that an autocast region cannot round. Use the plain "
                "layers that it was made from."
            )
        if name in ("batch_norm", "batch_norm_"):
            return self._batch_norm(function, args)
        if name == "assign_out_":
            return function(*reversed(self._for_writing(args[1], args[:1])))
        if name == "create_array" and operators.type_name(args[0]) == "float32":
            return function(operators.NEW_TYPES[self.wide])
        if name == "array_write_":
            return function(*p.each(self.working, args))
        if name == "relu_":
            return operators.raw.clip_(args[0], 0.0, math.inf)  # As `exact.relu`.
        if name in operations.IN_PLACE_METHODS or (name.endswith("_") and name not in operations.METHODS):
            if not args or name == "share_data_":
                return function(*p.each(p.local, args), **kwargs)
            target, args, kwargs = self._for_writing(args[0], (args[1:], kwargs))
            return function(target, *args, **kwargs)
        if name == "detach" and not paddle.is_grad_enabled():  # It may be taken to write through.
            self.copies.clear()
            return self.marks.put(function(p.local(args[0])), False if self.is_weight(args[0]) else None)
        args, kwargs = p.each(self.working, (args, kwargs))
        if name in ("cast", "astype"):
            return self._cast(function, args, kwargs)
        if name in operations.VIEWS and args and p.is_floating(args[0]):
            return self._view(name, function, args, kwargs)
        if name == "embedding":  # A sparse gradient could not be rounded, nor summed with a tied use's.
            return function(*args[:3], False)
        if name in self._replacements and args and p.is_floating(args[0]):
            function = self._replacements[name]
        kind = operations.KINDS.get(name)
        half = kind is not None and self._is_half(kind, args, kwargs)
        if self.casting.exact and len(args) == 2 and p.is_floating(args[0]):
            args = args[0], _in_float64(name, args[1])
        if not half:
            return function(*args, **kwargs)
        return self._in_half(function, args, kwargs, self.kernels and kind in _PRODUCTS)

    def _is_half(self, kind: str, args: Arguments, kwargs: Keywords) -> bool:
        if kind == "matmul" and any(map(self.is_weight, p.floating_tensors((args, kwargs)))):
            kind = "linear"
        if self.casting.precision(kind, self.verdict) != "half":
            return False
        # Arithmetic on scalars is how losses are put together; the lists are about activations.
        return kind != "elementwise" or sum(len(t.shape) > 0 for t in p.floating_tensors((args, kwargs))) > 1

    def _in_half(self, function: Function, args: Arguments, kwargs: Keywords, kernels: bool) -> Any:
        if kernels:
            args, kwargs = p.each_floating(lambda t: p.cast(t, self.casting.dtype), (args, kwargs))
            return _results(self.widen, function(*args, **kwargs))
        args, kwargs = p.each_floating(self._round_operand, (args, kwargs))
        return _results(self._round_result, function(*args, **kwargs))

    def _into(self, out: Any, result: Any) -> Any:
        if p.is_tensor(out):
            return p.overwrite(out, result)
        return tuple(p.overwrite(*pair) for pair in zip(out, result, strict=False))

    def _for_writing(self, target: Any, others: Arguments) -> Arguments:
        """The target of an in-place operator must stay itself, so the other operands take its type."""
        target = p.each(p.local, target)
        if not p.is_floating(target):
            return target, *p.each(p.local, others)
        if self.is_weight(target):
            self.copies.clear()
            return target, *p.each_floating(lambda t: p.cast(p.local(t), p.dtype_of(target)), others)

        def operand(tensor: Tensor) -> Tensor:
            tensor = self.working(tensor) if self.models.is_parameter(tensor) else p.local(tensor)
            return p.cast(tensor, p.dtype_of(target))

        return target, *p.each_floating(operand, others)

    def _view(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        result = function(p.viewable(args[0]), *args[1:], **kwargs)
        if not self.is_weight(args[0]) or (name == "__getitem__" and _gathers(args[1])):
            return result
        half = bool(self.marks.of(args[0]))
        return p.each_floating(lambda view: self.marks.put(view, half), result)

    def _cast(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """A model's cast to float32 asks for precision, and gets the carrier. One to a half type rounds."""
        x, wanted = args[0], args[1] if len(args) > 1 else kwargs["dtype"]
        dtype = operators.type_name(wanted)
        if dtype in p.HALF_TYPES:
            result = hookable(rounded(self.widen(x), dtype, self.wide))
        elif dtype == "float32":
            result = p.cast(x, self.wide)
        else:
            return function(*args, **kwargs)
        return self.marks.put(result, bool(self.marks.of(x))) if self.is_weight(x) else result

    def _batch_norm(self, function: Function, args: Arguments) -> Any:
        """The kernel updates running statistics of its input's type in place; the layer's may have another."""
        x, weight, bias = p.each(self.working, (args[0], args[3], args[4]))
        kept = [p.local(statistic) for statistic in args[1:3]]
        moving = [p.cast(statistic, p.dtype_of(x)) for statistic in kept]
        half = self.casting.precision("norm", self.verdict) == "half"
        result = list(function(self._round(x) if half else x, *moving, weight, bias, *args[5:]))
        is_test, _, _, _, use_global_stats, trainable_statistics = args[5:]
        if not use_global_stats and (trainable_statistics or not is_test):
            for statistic, copy, moved in zip(kept, moving, result[1:3], strict=True):
                if copy is not statistic:
                    p.assign(statistic, round_value(p.detach(moved), "float32"))
        return (self._round_result(result[0]) if half else result[0]), *result[1:]


def _results(convert: Callable[[Tensor], Tensor], result: Any) -> Any:
    """An operator's first result converted, and a recurrent one's final states. The rest is scratch."""
    if not isinstance(result, tuple):
        return p.each_floating(convert, result)
    is_recurrent = len(result) == 3 and isinstance(result[2], list) and p.is_tensor(result[1])
    rest = (result[1], p.each_floating(convert, result[2])) if is_recurrent else result[1:]
    return p.each_floating(convert, result[0]), *rest


def _in_float64(name: str, value: Any) -> Any:
    """A Python operand of a tensor's operator, which Paddle would pass through float32."""
    if not isinstance(value, numbers.Real):
        return value
    is_power = name in operations.POWERS or name == "pow"
    if is_power and float(np.float32(float(value))) == value:
        return value
    if name in operations.ARITHMETIC or name in operations.COMPARISONS or name in operations.POWERS:
        return p.full((), float(value), "float64")
    return value


def _gathers(index: object) -> bool:
    """Whether indexing copies rows, as an embedding does, instead of making a view."""
    return any(
        p.is_tensor(i) or isinstance(i, list) for i in (index if isinstance(index, tuple) else (index,))
    )
