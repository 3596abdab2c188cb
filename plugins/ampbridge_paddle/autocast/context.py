"""What autocast does with each operator, in both arithmetics and in every mode.

Here no tensor has a half dtype inside an autocast block. Values are rounded to half precision, and held in the
compute dtype, which is float32, or float64 under `exact`. `half_kernels` has the subclass for real half dtypes.
"""

import functools
import warnings
from contextlib import AbstractContextManager
from typing import Any, Self

import paddle

from ampbridge import AmpError, AmpWarning
from ampbridge.backend import HALF_TYPES, Casting, Tensor, Verdict
from ampbridge_paddle.autocast import exact, kept, native, operations, regions
from ampbridge_paddle.autocast.arguments import (
    Arguments,
    Function,
    Keywords,
    gathers,
    map_arguments,
    map_outputs,
)
from ampbridge_paddle.autocast.fp8 import linear
from ampbridge_paddle.autocast.operands import Operands
from ampbridge_paddle.autocast.origins import Call
from ampbridge_paddle.autocast.products import Product
from ampbridge_paddle.autocast.rounding import hookable, round_quickly, round_value, rounded
from ampbridge_paddle.autocast.weights import FrozenProduct
from ampbridge_paddle.devices import has_half_kernels
from ampbridge_paddle.model import Models
from ampbridge_paddle.private import eager, operators, own_amp
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.scopes import overriding

_PRODUCT_FIELDS = frozenset(Product._fields)
_RULED_IN_HALF = operations.PRODUCTS | frozenset(native.HIDE_OVERFLOW)
_ROUNDED_SIGMOID = (
    "A sigmoid was rounded to half precision before a cross entropy, which then loses the loss and the gradient "
    "of confident predictions. Give the logits to binary_cross_entropy_with_logits instead."
)


class AutocastContext(Operands):
    """The state of one autocast block. `interception` hands it every operator but those that `writes` takes."""

    def __init__(self, casting: Casting, models: Models, parent: Self | None = None) -> None:
        super().__init__(casting, models, parent)
        self.layer_override: Verdict = parent.layer_override if parent else None
        """What the policy's lists say of the innermost listed layer now running."""
        self.in_cell: bool = parent.in_cell if parent else False
        """Whether the innermost layer now running is a built-in recurrent cell, which FP8 leaves out."""
        self.widens_integers = False
        """Whether a number over an integer tensor is in the compute dtype. Otherwise it is float32, as in torch."""
        self._has_rounded_sigmoid = False
        self._replacements = exact.REPLACEMENTS if casting.exact else native.REPLACEMENTS
        self._spares = parent is None and not casting.exact
        """Whether products give up their rounded operands. In a recomputed block, Paddle decides what is kept."""
        self._multiplied: set[int] = set()
        """The ids of the large parameters that a product has rounded for itself."""
        is_plain = not casting.exact and not casting.allow_ops and casting.promote
        self._plain_region: regions.Region | None = (
            parent._plain_region if parent else self.region if is_plain else None
        )
        """The run's own region, unless its policy may change an operator that is not `_ruled`."""
        self.is_in_step = False
        """Whether the backward pass follows at once, with no code of the user's outside the block."""
        self._emulates_simply = self._spares and casting.dtype != "float32" and not casting.deny_ops
        self._emulates_simply &= casting.fp8 is None
        self._ruled = frozenset[str]() if casting.dtype == "float32" else _RULED_IN_HALF

    def fork(self) -> Self:
        """Return a context in the same state, with working copies of its own."""
        return type(self)(self.run_casting, self.models, self)

    def amp_state(self) -> own_amp.State | None:
        """Return the state for Paddle's own AMP in the present region, or None to leave it alone."""
        return None

    def within(self, **changes: Any) -> AbstractContextManager[None]:
        """Change attributes, such as the `region` or the `layer_override`, for the length of a block."""
        return overriding(self, **changes)

    # Operators

    def is_left_alone(self, name: str, args: Arguments, kwargs: Keywords) -> bool:
        """Tell quickly that autocast changes nothing about a call, as with most of them. False decides nothing."""
        if self.region is not self._plain_region or self.layer_override is not None or name in self._ruled:
            return False
        if kwargs.get("out") is not None or not paddle.in_dynamic_mode():
            return False
        parameters = self.models.unrounded if name in operations.LAYERS else ()
        return self._read_as_they_are((*args, *kwargs.values()) if kwargs else args, parameters)

    def call(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Run the operator `function`, which Paddle calls `name`, in the precision that the policy gives it."""
        if name in operations.PLAIN_PRODUCTS and (product := self._simple_product(name, args, kwargs)):
            return product.in_half(self.casting.dtype, self.keeper)
        if name in operations.OPAQUE:
            raise AmpError(
                f"The operator {name!r} holds products that autocast cannot round. Use the plain "
                "layers that it was made from."
            )
        if name in operations.TAKE_PROBABILITIES and self._has_rounded_sigmoid:
            warnings.warn(_ROUNDED_SIGMOID, AmpWarning, stacklevel=1)
        if name in operations.ONLY_FLOAT32 and args:
            operands = p.map_tensors(p.local, (self.wide_operand(args[0]), *args[1:]))
            # A legacy operator is handed its outputs too, which have no values yet.
            operands = p.map_floating(lambda t: p.cast(t, "float32") if eager.is_built(t) else t, operands)
            return self._without_own_amp(function, operands, kwargs)
        if name in ("batch_norm", "batch_norm_"):
            return self._batch_norm(function, args)
        if name == "create_array" and operators.type_name(args[0]) == "float32":
            return function(operators.DTYPES[self.compute_dtype])
        if name == "array_write_":
            return function(*p.map_tensors(self.wide_operand, args))
        if (operands := self._frozen_operands(name, args, kwargs)) is not None:
            return self._frozen_product(name, *operands)
        return self._read(Call(name, function, args, kwargs))

    def _simple_product(self, name: str, args: Arguments, kwargs: Keywords) -> Product | None:
        """Return an eager product that is to be emulated, if its operands need nothing but rounding."""
        is_plain = self._emulates_simply and self.region is self._plain_region and paddle.in_dynamic_mode()
        if not is_plain or (paddle.is_grad_enabled() and not self.is_in_step):
            return None
        given = dict(zip(operations.PLAIN_PRODUCTS[name], args, strict=False), **kwargs)
        given["y"] = given.pop("weight", given.get("y"))
        given.pop("name", None)
        if (
            self.layer_override == "deny"
            or len(args) > len(given)
            or not {"x"} <= given.keys() <= _PRODUCT_FIELDS
        ):
            return None
        product = Product(**given)
        weights = [value for value in product[1:3] if name == "linear" and self.models.owns(value)]
        others = [value for value in product if not any(value is weight for weight in weights)]
        if not self._read_as_they_are(others) or not product.is_simple():
            return None
        return product if self._rounds_for_itself(product.y) else None

    def _rounds_for_itself(self, factor: Tensor) -> bool:
        """Return whether a product may round this factor anew. A large weight gets a copy when it is used again."""
        if not self.models.is_rounded(factor) or not kept.is_large(factor):
            return True
        is_new = id(factor) not in self._multiplied
        self._multiplied.add(id(factor))
        return is_new

    def _without_own_amp(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        return function(*args, **kwargs)

    def _read(self, call: Call) -> Any:
        """Run an operator that writes to none of its operands, and note its results' origin."""
        name, function, args, kwargs, _ = call
        if name in operations.ALIASES and p.is_eager(args[0]):
            alias = function(*args)
            # In Paddle 3.0, `data` is the tensor itself.
            if self._alias(call, alias := p.view(alias) if alias is args[0] else alias):
                return alias
        if name == "data":
            return function(*args)
        is_sparing = self._spares and name in operations.PRODUCTS and self.is_half(name, args, kwargs)
        operands = map_arguments(p.map_tensors, self._factor if is_sparing else self.operand, args, kwargs)
        result = self.compute(name, self.in_fp8(call, *operands) or function, *operands)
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

    def in_fp8(self, call: Call, args: Arguments, kwargs: Keywords) -> Function | None:
        """Return the stand-in for a call that is to be quantized. The arguments are those that `compute` gets."""
        name, recipe = call.name, self.casting.fp8
        if recipe is None or name not in linear.NAMES or self.in_cell or not self.is_half(name, args, kwargs):
            return None
        given, seen = (p.floating_tensors(pair) for pair in ((call.args, call.kwargs), (args, kwargs)))
        weights = [p.local(own) for own, operand in zip(given, seen, strict=True) if self.is_weight(operand)]
        weights = [weight for weight in weights if len(weight.shape) > 1]
        # A product outside a weight's own layer follows that layer's verdict too.
        behind = [view.parameter if (view := self.origins.view_of(w)) else w for w in weights]
        own = list(map(self.models.verdict_on, behind))
        verdict = self.layer_override or next(filter(None, own), None)
        if not weights or not self.casting.quantizes("linear", verdict, own):
            return None
        place = linear.find(name, args, kwargs, self.is_weight)
        if place is None:
            return None
        is_packed = self.models.is_packed(behind[0]) and list(weights[0].shape) == list(behind[0].shape)[::-1]
        function = linear.in_fp8(name, place, recipe, 3 if is_packed else 1)
        return lambda *args, **kwargs: self._without_own_amp(function, args, kwargs)

    def _factor(self, tensor: Tensor) -> Tensor:
        """Return the operand of a half product, which may be a weight that it is to round."""
        is_large = self.models.owns(tensor) and p.dtype_of(tensor) == "float32" and kept.is_large(tensor)
        return tensor if is_large and self._rounds_for_itself(tensor) else self.operand(tensor)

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
        if name == "relu" and self._keeps_result(args[0] if args else None):
            function = lambda x: hookable(kept.Relu.apply(x, self.keeper))  # noqa: E731
        elif name in self._replacements and args and p.is_floating(args[0]):
            function = self._replacements[name]
        elif self.casting.exact and name in exact.MENDED and args and p.is_floating(args[0]) and not kwargs:
            function = functools.partial(exact.MENDED[name], function)
        elif self._hides_overflow(name) and args:
            function = functools.partial(native.showing_overflow, name, function)
        half = self.is_half(name, args, kwargs)
        if self.widens_integers and name == "__rtruediv__":
            args = p.cast(args[0], self.compute_dtype), *args[1:]
        if self.casting.exact and len(args) == 2 and p.is_floating(args[0]):
            number = exact.number_operand(name, *args)
            if number is not args[1] and name in operations.ARITHMETIC:
                function = functools.partial(exact.saving_copies, function)
            args = args[0], number
        self._has_rounded_sigmoid |= half and name == "sigmoid"
        return (self._in_half if half else self._unrounded)(name, function, args, kwargs)

    def _keeps_result(self, x: Any) -> bool:
        """Return whether it pays to run relu in the way that keeps its result, and not its operand."""
        needs_gradient = p.is_floating(x) and not x.stop_gradient and paddle.is_grad_enabled()
        return needs_gradient and not self.casting.exact and kept.is_large(x)

    def _hides_overflow(self, name: str) -> bool:
        return name in native.HIDE_OVERFLOW and self.run_casting.dtype != "float32"

    def _has_half_kernels(self) -> bool:
        return not self.casting.exact and has_half_kernels(self.casting.dtype, self.models.place)

    def is_half(self, name: str, args: Arguments, kwargs: Keywords) -> bool:
        kind, listed = operations.KINDS.get(name), self.region.listed_as_half(name)
        if listed is not None and self.layer_override != "deny":
            return listed
        if kind is None:
            return False
        tells_apart = kind == "matmul" and (self.casting.exact or self.casting.deny_ops)
        if tells_apart and any(map(self.is_weight, p.floating_tensors((args, kwargs)))):
            kind = "linear"
        if self.casting.precision(kind, self.layer_override) != "half":
            return False
        # Arithmetic on scalars is how losses are put together; the lists are about activations.
        return kind != "elementwise" or sum(len(t.shape) > 0 for t in p.floating_tensors((args, kwargs))) > 1

    def _unrounded(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        return function(*args, **kwargs)

    def _in_half(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        if name in operations.PRODUCTS and name not in operations.NO_HALF_KERNEL and self._has_half_kernels():
            # Paddle's own AMP does not reach the legacy IR, and a float32 run does not switch it on.
            args, kwargs = p.map_floating(lambda t: p.cast(t, self.casting.dtype), (args, kwargs))
            return map_outputs(self.widen, function(*args, **kwargs))
        if not self._spares or name not in operations.PRODUCTS or not paddle.is_grad_enabled():
            args, kwargs = p.map_floating(self.round_operand, (args, kwargs))
            return map_outputs(self.round_result, function(*args, **kwargs))
        spared = kept.Spared(self.keeper, functools.partial(round_quickly, dtype=self.casting.dtype))

        def rounding(tensor: Tensor) -> Tensor:
            if (copy := self.round_operand(tensor)) is not tensor:
                spared.add(copy, tensor)
            return copy

        args, kwargs = map_arguments(p.map_floating, rounding, args, kwargs)
        result = map_outputs(lambda t: self.round_result(t, spared.restore), function(*args, **kwargs))
        spared.release()
        return result

    def _frozen_operands(self, name: str, args: Arguments, kwargs: Keywords) -> Arguments | None:
        """Return a product's operands if Paddle would keep a wide copy of a frozen half matrix for it."""
        if name not in operations.PLAIN_PRODUCTS or not paddle.in_dynamic_mode() or self.substitutes:
            return None
        weight: Any = args[1] if len(args) > 1 else kwargs.get("weight", kwargs.get("y"))
        if not p.is_tensor(weight) or p.dtype_of(weight) not in HALF_TYPES or len(weight.shape) != 2:
            return None
        given = dict(zip(operations.PLAIN_PRODUCTS[name], args, strict=False)) | kwargs
        x: Any = given.get("x")
        is_frozen = weight.stop_gradient and self.models.is_parameter(weight)
        is_kept = p.is_floating(x) and not x.stop_gradient and paddle.is_grad_enabled()
        is_plain = not given.get("transpose_x") and not given.get("transpose_y")
        return (x, weight, given.get("bias")) if is_frozen and is_kept and is_plain else None

    def _frozen_product(self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x, bias = p.map_tensors(self.wide_operand, (x, bias))
        half = self.is_half(name, (x, weight), {})
        if half:
            x, bias = p.map_floating(self.round_operand, (x, bias))
        dtype, wide = self.casting.dtype, p.dtype_of(x)
        rounds = half and p.dtype_of(weight) != dtype
        operands = x, weight
        if quantized := self.in_fp8(Call(name, p.matmul, operands, {}), operands, {}):
            product = quantized(x, round_value(weight, dtype) if rounds else weight)
        else:
            product = FrozenProduct.apply(
                x, lambda: round_value(weight, dtype, wide) if rounds else p.cast(weight, wide)
            )
        result = product if bias is None else p.add(product, p.cast(bias, wide))
        return self.round_result(result) if half else hookable(result)

    # Operators with rules of their own

    def _view(self, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        result = function(p.viewable(args[0]), *args[1:], **kwargs)
        if not self.is_weight(args[0]) or gathers(name, args):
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
        half = self.is_half("batch_norm", (), {})
        x, (weight, bias) = self._normalised(args[0], half), p.map_tensors(self.wide_operand, args[3:5])
        own = [p.local(statistic) for statistic in args[1:3]]
        moving = [
            p.cast(statistic, "float64" if p.dtype_of(x) == "float64" else "float32") for statistic in own
        ]
        result = list(function(x, *moving, weight, bias, *args[5:]))
        is_test, _, _, _, use_global_stats, trainable_statistics = args[5:]
        if not use_global_stats and (trainable_statistics or not is_test):
            for statistic, copy, moved in zip(own, moving, result[1:3], strict=True):
                if copy is not statistic:
                    p.assign(statistic, round_value(p.detach(moved), "float32"))
        is_wide = p.dtype_of(result[0]) not in HALF_TYPES
        return (self.round_result(result[0]) if half and is_wide else result[0]), *result[1:]

    def _normalised(self, x: Tensor, half: bool) -> Tensor:
        """Return the input of batch norm as its kernel is to take it."""
        return self._round(self.operand(x)) if half else self.operand(x)


def _is_view(name: str, args: Arguments) -> bool:
    return name in operations.VIEWS and bool(args) and p.is_floating(args[0]) and not gathers(name, args)
