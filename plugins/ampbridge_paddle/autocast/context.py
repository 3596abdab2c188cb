"""What autocast does with each operator, in both arithmetics and in every mode.

No tensor has a half dtype inside an autocast block. Values are rounded to half precision, and held in the
compute dtype, which is float32, or float64 under `exact`.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import paddle

from ampbridge import AmpError, AmpWarning
from ampbridge.backend import HALF_TYPES, Casting, Tensor, Verdict
from ampbridge_paddle.autocast import exact, native, operations, regions
from ampbridge_paddle.autocast.origins import Call, Origins, View
from ampbridge_paddle.autocast.rounding import hookable, round_value, rounded
from ampbridge_paddle.autocast.weights import FrozenProduct, WeightTags, WorkingCopies, take_view
from ampbridge_paddle.devices import has_half_kernels
from ampbridge_paddle.model import Models
from ampbridge_paddle.private import eager, operators
from ampbridge_paddle.private import primitives as p

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Function = Callable[..., Any]
_PRODUCTS = ("linear", "conv", "matmul")
_ROUNDED_SIGMOID = (
    "A sigmoid was rounded to half precision before a cross entropy, which then loses the loss and the gradient "
    "of confident predictions. Give the logits to binary_cross_entropy_with_logits instead."
)


class AutocastContext:
    """The state of one autocast block. `interception` hands it every operator but those that `writes` takes."""

    def __init__(
        self, casting: Casting, models: Models, half_kernels: bool, parent: "AutocastContext | None" = None
    ) -> None:
        self.run_casting, self.models, self.half_kernels = casting, models, half_kernels
        self.compute_dtype = "float64" if casting.exact else "float32"
        self.region: regions.Region = parent.region if parent else regions.Region(casting)
        """The run's casting, or that of the model's innermost `paddle.amp.auto_cast` block."""
        self.layer_override: Verdict = parent.layer_override if parent else None
        """The precision that `allow_layers` or `deny_layers` gives the innermost listed layer now running."""
        self.in_backward = self._has_rounded_sigmoid = False
        self.tags: WeightTags = parent.tags if parent else WeightTags()
        self.origins: Origins = parent.origins if parent else Origins(models.is_parameter)
        self._copies = WorkingCopies(models, self.compute_dtype, self.tags, self.origins)
        self._replacements = exact.REPLACEMENTS if casting.exact else native.REPLACEMENTS

    @property
    def casting(self) -> Casting:
        return self.region.casting

    def fork(self) -> "AutocastContext":
        """Return a context in the same state, with working copies of its own."""
        return AutocastContext(self.run_casting, self.models, self.half_kernels, self)

    def drop_copies(self) -> None:
        """Forget all that was computed from the parameters, which may have changed."""
        self._copies.cache.clear()
        self.origins.forget()

    # Operands

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor if p.dtype_of(tensor) == "float64" else p.cast(tensor, self.compute_dtype)

    def is_weight(self, tensor: Tensor) -> bool:
        return self.tags.of(tensor) is not None or self.models.is_parameter(tensor)

    def operand(self, tensor: Tensor) -> Tensor:
        """Return a tensor in the compute dtype, and rounded if it is a parameter that O2 keeps in half."""
        tensor = p.local(tensor)
        if not p.is_floating(tensor):
            is_narrow = self.casting.exact and p.is_dense(tensor) and p.dtype_of(tensor) == "complex64"
            return p.cast(tensor, "complex128") if is_narrow else tensor
        if self.models.is_parameter(tensor):
            # A recomputed block has a backward pass of its own, which frees the graph of any copy that it uses.
            return self._copies.of(tensor, self.casting, keep=not self.in_backward)
        view = self.origins.view_of(tensor)
        if view is not None and view.stamp != self._stamp(view.parameter):
            return self._current(tensor, view)
        return self.tags.tag(self.widen(tensor), self.tags.of(tensor))

    def _stamp(self, parameter: Tensor) -> object:
        return self._copies.stamp(parameter, self.casting)

    def _current(self, tensor: Tensor, view: View) -> Tensor:
        """Return a view as of what its parameter reads as now. `data` always reads as the master."""
        is_data, is_alias = any(step.call.name == "data" for step in view.steps), view.stamp is None
        if is_data:
            return self.widen(tensor if is_alias else view.taken_of(view.parameter, take_view))
        if is_alias:  # It may have become a leaf with a gradient of its own.
            dtype = self._copies.dtype_of(view.parameter, self.casting)
            is_wide = dtype == "float32" and not self.casting.exact
            return self.tags.tag(tensor if is_wide else rounded(tensor, dtype, self.compute_dtype), dtype)
        copy = self.operand(view.parameter)
        return self.tags.tag(view.taken_of(copy, take_view), self.tags.of(copy) or "float32")

    def _round(self, tensor: Tensor, round_gradient: bool = True) -> Tensor:
        return rounded(tensor, self.casting.dtype, self.compute_dtype, round_gradient)

    def _round_result(self, tensor: Tensor) -> Tensor:
        return hookable(self._round(tensor))

    def _round_operand(self, tensor: Tensor) -> Tensor:
        if self.casting.exact:
            return self._round(tensor, round_gradient=self.is_weight(tensor))
        return tensor if self.tags.of(tensor) == self.casting.dtype else self._round(tensor)

    # Operators

    def call(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Run the operator `function`, which Paddle calls `name`, in the precision that the policy gives it."""
        if name in operations.OPAQUE:
            raise AmpError(
                f"The operator {name!r} holds products that autocast cannot round. Use the plain "
                "layers that it was made from."
            )
        if name in operations.TAKE_PROBABILITIES and self._has_rounded_sigmoid:
            warnings.warn(_ROUNDED_SIGMOID, AmpWarning, stacklevel=1)
        if name in operations.ONLY_FLOAT32 and args:
            operands = p.map_tensors(p.local, (self.operand(args[0]), *args[1:]))
            # A legacy operator is handed its outputs too, which have no values yet.
            operands = p.map_floating(lambda t: p.cast(t, "float32") if eager.is_built(t) else t, operands)
            return function(*operands, **kwargs)
        if name in ("batch_norm", "batch_norm_"):
            return self._batch_norm(function, args)
        if name == "create_array" and operators.type_name(args[0]) == "float32":
            return function(operators.DTYPES[self.compute_dtype])
        if name == "array_write_":
            return function(*p.map_tensors(self.operand, args))
        if (operands := self._frozen_operands(name, args, kwargs)) is not None:
            return self._frozen_product(name, *operands)
        return self._read(Call(name, function, args, kwargs))

    def _read(self, call: Call) -> Any:
        """Run an operator that writes to none of its operands, and note its results' origin."""
        name, function, args, kwargs, _ = call
        if name in operations.ALIASES and p.is_eager(args[0]) and self._alias(call, alias := function(*args)):
            return alias
        if name == "data":
            return function(*args)
        result = self.compute(name, function, *p.map_tensors(self.operand, (args, kwargs)))
        if name in operations.LAYERS:
            return result
        if not paddle.in_dynamic_mode():
            args, kwargs = p.map_tensors(p.local, (args, kwargs))
            call = Call(name, function, args, kwargs)
        if _is_view(name, args) and self.origins.note_views(call, result, self._stamp):
            return result
        if name not in operations.RANDOM and (linked := self.origins.linked(call)):
            self.origins.note(linked, result)
        return result

    def _alias(self, call: Call, alias: Tensor) -> bool:
        """Note `weight.detach()` or `weight.data`. It stays on the master's memory, even after the block."""
        return paddle.in_dynamic_mode() and self.origins.note_views(call, alias, lambda _: None)

    def compute(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Run an operator that writes to none of its operands, which are already in the compute dtype."""
        if name in ("cast", "astype"):
            return self._cast(function, args, kwargs)
        if name in operations.VIEWS and args and p.is_floating(args[0]):
            return self._view(name, function, args, kwargs)
        if name == "embedding":  # A sparse gradient could not be rounded, nor summed with a tied use's.
            return function(*args[:3], False)
        if name in self._replacements and args and p.is_floating(args[0]):
            function = self._replacements[name]
        elif name in native.HIDE_OVERFLOW and self.run_casting.dtype != "float32" and args:
            function = functools.partial(native.showing_overflow, name, function)
        kind = operations.KINDS.get(name)
        half = self._is_half(name, args, kwargs)
        if self.casting.exact and len(args) == 2 and p.is_floating(args[0]):
            number = exact.number_operand(name, args[1])
            if number is not args[1] and name in operations.ARITHMETIC:
                function = functools.partial(exact.saving_copies, function)
            args = args[0], number
        if not half:
            return function(*args, **kwargs)
        self._has_rounded_sigmoid |= name == "sigmoid"
        has_kernel = kind in _PRODUCTS and name not in operations.NO_HALF_KERNEL and self._has_half_kernels()
        return self._in_half(function, args, kwargs, has_kernel)

    def _has_half_kernels(self) -> bool:
        if self.casting.dtype == self.run_casting.dtype:
            return self.half_kernels
        return not self.casting.exact and has_half_kernels(self.casting.dtype)

    def _is_half(self, name: str, args: Arguments, kwargs: Keywords) -> bool:
        kind, listed = operations.KINDS.get(name), self.region.listed_as_half(name)
        if listed is not None and self.layer_override != "deny":
            return listed
        if kind is None:
            return False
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

    def _frozen_operands(self, name: str, args: Arguments, kwargs: Keywords) -> Arguments | None:
        """Return a product's operands if Paddle would keep a wide copy of a frozen half matrix for it."""
        if name not in operations.PLAIN_PRODUCTS or self.half_kernels or not paddle.in_dynamic_mode():
            return None
        given = dict(zip(operations.PLAIN_PRODUCTS[name], args, strict=False)) | kwargs
        x: Any = given.get("x")
        weight: Any = given.get("weight", given.get("y"))
        if not p.is_floating(weight) or p.dtype_of(weight) not in HALF_TYPES or len(weight.shape) != 2:
            return None
        is_frozen = weight.stop_gradient and self.models.is_parameter(weight)
        is_kept = p.is_floating(x) and not x.stop_gradient and paddle.is_grad_enabled()
        is_plain = not given.get("transpose_x") and not given.get("transpose_y")
        return (x, weight, given.get("bias")) if is_frozen and is_kept and is_plain else None

    def _frozen_product(self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x, bias = p.map_tensors(self.operand, (x, bias))
        half = self._is_half(name, (x, weight), {})
        if half:
            x, bias = p.map_floating(self._round_operand, (x, bias))
        dtype, wide = self.casting.dtype, p.dtype_of(x)
        rounds = half and p.dtype_of(weight) != dtype
        product = FrozenProduct.apply(
            x, lambda: round_value(weight, dtype, wide) if rounds else p.cast(weight, wide)
        )
        result = product if bias is None else p.add(product, p.cast(bias, wide))
        return self._round_result(result) if half else hookable(result)

    # Operators with rules of their own

    def _view(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        result = function(p.viewable(args[0]), *args[1:], **kwargs)
        if not self.is_weight(args[0]) or (name == "__getitem__" and _gathers(args[1])):
            return result
        dtype = self.tags.of(args[0]) or "float32"
        return p.map_floating(lambda view: self.tags.tag(view, dtype), result)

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
        if not self.is_weight(x) or self.models.is_parameter(result):
            return result
        return self.tags.tag(result, self.tags.of(x) or "float32")

    def _batch_norm(self, function: Function, args: Arguments) -> Any:
        """Run batch norm, and update the layer's running statistics.

        The kernel updates statistics of its input's dtype in place, and the layer's may have another dtype.
        """
        x, weight, bias = p.map_tensors(self.operand, (args[0], args[3], args[4]))
        kept = [p.local(statistic) for statistic in args[1:3]]
        moving = [p.cast(statistic, p.dtype_of(x)) for statistic in kept]
        half = self._is_half("batch_norm", (), {})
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


def _is_view(name: str, args: Arguments) -> bool:
    is_gather = name == "__getitem__" and _gathers(args[1])
    return name in operations.VIEWS and bool(args) and p.is_floating(args[0]) and not is_gather


def _gathers(index: object) -> bool:
    """Return whether indexing copies rows, as an embedding does, instead of making a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(p.is_tensor(part) or isinstance(part, list) for part in parts)
