"""What autocast does with each operator, in both arithmetics and in every mode.

No tensor has a half dtype inside an autocast block. Values are rounded to half precision, and held in the
compute dtype, which is float32, or float64 under `exact`.
"""

from collections.abc import Callable
from typing import Any

import paddle

from ampbridge import AmpError
from ampbridge.backend import HALF_TYPES, Casting, Tensor, Verdict
from ampbridge_paddle.autocast import exact, native, operations
from ampbridge_paddle.autocast.rounding import hookable, round_value, rounded
from ampbridge_paddle.model import Models, identity
from ampbridge_paddle.private import ir, operators, tracing
from ampbridge_paddle.private import primitives as p

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Function = Callable[..., Any]
_PRODUCTS = ("linear", "conv", "matmul")
_TAG = "_ampbridge_weight"


class _WeightTags:
    """Records which tensors are copies or views of parameters, and whether those were rounded to half."""

    def __init__(self) -> None:
        self._values: dict[object, bool] = {}
        """The tags of PIR values, which take no attributes."""

    def of(self, tensor: Tensor) -> bool | None:
        """Return whether the tensor is a rounded weight, or None if it does not come from a parameter."""
        return self._values.get(tensor.id) if type(tensor) is paddle.pir.Value else vars(tensor).get(_TAG)

    def tag(self, tensor: Tensor, half: bool | None) -> Tensor:
        if half is not None and type(tensor) is paddle.pir.Value:
            self._values[tensor.id] = half
        elif half is not None:
            setattr(tensor, _TAG, half)
        return tensor


class AutocastContext:
    """The state of one autocast block. `interception` hands it every operator through `call`."""

    def __init__(self, casting: Casting, models: Models, half_kernels: bool) -> None:
        self.casting, self.models, self.half_kernels = casting, models, half_kernels
        self.compute_dtype = "float64" if casting.exact else "float32"
        self.layer_override: Verdict = None
        """The precision that `allow_layers` or `deny_layers` gives the innermost listed layer now running."""
        self.in_backward = False
        self.tags = _WeightTags()
        self.weight_cache: dict[object, tuple[Tensor, Tensor]] = {}
        self._replacements = exact.REPLACEMENTS if casting.exact else native.REPLACEMENTS

    def fork(self) -> "AutocastContext":
        """Return a context in the same state, with a weight cache of its own."""
        other = AutocastContext(self.casting, self.models, self.half_kernels)
        other.layer_override, other.tags = self.layer_override, self.tags
        return other

    # Operands

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor if p.dtype_of(tensor) == "float64" else p.cast(tensor, self.compute_dtype)

    def is_weight(self, tensor: Tensor) -> bool:
        return self.tags.of(tensor) is not None or self.models.is_parameter(tensor)

    def operand(self, tensor: Tensor) -> Tensor:
        """Return a tensor in the compute dtype, and rounded if it is a parameter that O2 keeps in half.

        A parameter has one copy for the whole block, so that its gradient is summed before it is rounded.
        """
        tensor = p.local(tensor)
        if not p.is_floating(tensor):
            return tensor
        if not self.models.is_parameter(tensor):
            return self.tags.tag(self.widen(tensor), self.tags.of(tensor))
        half = self.casting.half_weights and self.models.is_rounded(tensor)
        unchanged = not half and p.dtype_of(tensor) in (self.compute_dtype, "float64")
        # to_static refuses a program that takes a view of a parameter and later updates it.
        if unchanged and not tracing.in_to_static():
            return tensor
        program = None if p.is_eager(tensor) else ir.program_of(tensor)
        key = identity(tensor), paddle.is_grad_enabled(), program
        if key in self.weight_cache:
            return self.weight_cache[key][1]
        dtype = self.casting.dtype if half else "float32"
        copy = p.copy(tensor) if unchanged else rounded(tensor, dtype, self.compute_dtype)
        self.tags.tag(copy, half)
        # A recomputed block has a backward pass of its own, which frees the graph of any copy that it uses.
        if not self.in_backward and ir.is_at_top_level(copy):
            self.weight_cache[key] = tensor, copy
        return copy

    def _round(self, tensor: Tensor, round_gradient: bool = True) -> Tensor:
        return rounded(tensor, self.casting.dtype, self.compute_dtype, round_gradient)

    def _round_result(self, tensor: Tensor) -> Tensor:
        return hookable(self._round(tensor))

    def _round_operand(self, tensor: Tensor) -> Tensor:
        if self.casting.exact:
            return self._round(tensor, round_gradient=self.is_weight(tensor))
        return tensor if self.tags.of(tensor) else self._round(tensor)

    # Operators

    def call(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Run the operator `function`, which Paddle calls `name`, in the precision that the policy gives it."""
        if "out" in kwargs:
            out, kwargs = kwargs["out"], {key: value for key, value in kwargs.items() if key != "out"}
            if out is not None:
                return self._write_out(out, self.call(name, function, args, kwargs))
        if name in operations.OPAQUE:
            raise AmpError(
                f"The operator {name!r} holds products that autocast cannot round. Use the plain "
                "layers that it was made from."
            )
        if name in ("batch_norm", "batch_norm_"):
            return self._batch_norm(function, args)
        if name == "assign_out_":
            return function(*reversed(self._in_place_operands(args[1], args[:1])))
        if name == "create_array" and operators.type_name(args[0]) == "float32":
            return function(operators.DTYPES[self.compute_dtype])
        if name == "array_write_":
            return function(*p.map_tensors(self.operand, args))
        if name == "relu_":
            return native.relu_(args[0])
        if name in operations.IN_PLACE_METHODS or (name.endswith("_") and name not in operations.METHODS):
            if not args or name == "share_data_":
                return function(*p.map_tensors(p.local, args), **kwargs)
            target, args, kwargs = self._in_place_operands(args[0], (args[1:], kwargs))
            return function(target, *args, **kwargs)
        if name == "detach" and not paddle.is_grad_enabled():  # The caller may write through the result.
            self.weight_cache.clear()
            return self.tags.tag(function(p.local(args[0])), False if self.is_weight(args[0]) else None)
        return self._compute(name, function, *p.map_tensors(self.operand, (args, kwargs)))

    def _compute(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Run an operator that writes to none of its operands, which are already in the compute dtype."""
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
            args = args[0], exact.number_operand(name, args[1])
        if not half:
            return function(*args, **kwargs)
        return self._in_half(function, args, kwargs, self.half_kernels and kind in _PRODUCTS)

    def _is_half(self, kind: str, args: Arguments, kwargs: Keywords) -> bool:
        if kind == "matmul" and any(map(self.is_weight, p.floating_tensors((args, kwargs)))):
            kind = "linear"
        if self.casting.precision(kind, self.layer_override) != "half":
            return False
        # Arithmetic on scalars is how losses are put together; the lists are about activations.
        return kind != "elementwise" or sum(len(t.shape) > 0 for t in p.floating_tensors((args, kwargs))) > 1

    def _in_half(self, function: Function, args: Arguments, kwargs: Keywords, half_kernels: bool) -> Any:
        if half_kernels:
            args, kwargs = p.map_floating(lambda t: p.cast(t, self.casting.dtype), (args, kwargs))
            return _map_outputs(self.widen, function(*args, **kwargs))
        args, kwargs = p.map_floating(self._round_operand, (args, kwargs))
        return _map_outputs(self._round_result, function(*args, **kwargs))

    def _write_out(self, out: Any, result: Any) -> Any:
        if p.is_tensor(out):
            return p.overwrite(out, result)
        return tuple(p.overwrite(*pair) for pair in zip(out, result, strict=False))

    def _in_place_operands(self, target: Any, others: Arguments) -> Arguments:
        """Return the target of an in-place operator as it is, and the other operands cast to its dtype."""
        target = p.map_tensors(p.local, target)
        if not p.is_floating(target):
            return target, *p.map_tensors(p.local, others)
        if self.is_weight(target):
            self.weight_cache.clear()
            return target, *p.map_floating(lambda t: p.cast(p.local(t), p.dtype_of(target)), others)

        def converted(tensor: Tensor) -> Tensor:
            tensor = self.operand(tensor) if self.models.is_parameter(tensor) else p.local(tensor)
            return p.cast(tensor, p.dtype_of(target))

        return target, *p.map_floating(converted, others)

    def _view(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        result = function(p.viewable(args[0]), *args[1:], **kwargs)
        if not self.is_weight(args[0]) or (name == "__getitem__" and _gathers(args[1])):
            return result
        half = bool(self.tags.of(args[0]))
        return p.map_floating(lambda view: self.tags.tag(view, half), result)

    def _cast(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Apply a model's own cast: one to float32 gives the compute dtype, and one to a half dtype rounds."""
        x, wanted = args[0], args[1] if len(args) > 1 else kwargs["dtype"]
        dtype = operators.type_name(wanted)
        if dtype in HALF_TYPES:
            result = hookable(rounded(self.widen(x), dtype, self.compute_dtype))
        elif dtype == "float32":
            result = p.cast(x, self.compute_dtype)
        else:
            return function(*args, **kwargs)
        return self.tags.tag(result, bool(self.tags.of(x))) if self.is_weight(x) else result

    def _batch_norm(self, function: Function, args: Arguments) -> Any:
        """Run batch norm, and update the layer's running statistics.

        The kernel updates statistics of its input's dtype in place, and the layer's may have another dtype.
        """
        x, weight, bias = p.map_tensors(self.operand, (args[0], args[3], args[4]))
        kept = [p.local(statistic) for statistic in args[1:3]]
        moving = [p.cast(statistic, p.dtype_of(x)) for statistic in kept]
        half = self.casting.precision("norm", self.layer_override) == "half"
        result = list(function(self._round(x) if half else x, *moving, weight, bias, *args[5:]))
        is_test, _, _, _, use_global_stats, trainable_statistics = args[5:]
        if not use_global_stats and (trainable_statistics or not is_test):
            for statistic, copy, moved in zip(kept, moving, result[1:3], strict=True):
                if copy is not statistic:
                    p.assign(statistic, round_value(p.detach(moved), "float32"))
        return (self._round_result(result[0]) if half else result[0]), *result[1:]


def _map_outputs(convert: Callable[[Tensor], Tensor], result: Any) -> Any:
    """Convert an operator's first output, and a recurrent operator's final states. The rest is scratch."""
    if not isinstance(result, tuple):
        return p.map_floating(convert, result)
    is_recurrent = len(result) == 3 and isinstance(result[2], list) and p.is_tensor(result[1])
    rest = (result[1], p.map_floating(convert, result[2])) if is_recurrent else result[1:]
    return p.map_floating(convert, result[0]), *rest


def _gathers(index: object) -> bool:
    """Return whether indexing copies rows, as an embedding does, instead of making a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(p.is_tensor(part) or isinstance(part, list) for part in parts)
