"""What autocast does with each operation.

Inside an autocast block, every floating-point tensor that the user's code sees has one *wide* dtype: float32
under `native`, and float64 under `exact`. A model that was written for float32 could not run unmodified on half
tensors, because TensorFlow never promotes mixed operands and its loops need one dtype throughout. Under `exact`,
half-precision values are rounded but stored in the wide dtype. Under `native`, a wide tensor stands for a real
half one, as `halves.py` describes.

The methods here run with the context suspended, so the operations that they call are not intercepted again.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import tensorflow as tf

from ampbridge.backend import HALF_TYPES, Casting, Verdict
from ampbridge_tensorflow.autocast import (
    exact,
    following,
    fp8,
    frozen,
    halves,
    lineage,
    native,
    operations,
    products,
    rounding,
)
from ampbridge_tensorflow.autocast.emulation import Rounded
from ampbridge_tensorflow.autocast.rounding import is_floating, map_floating
from ampbridge_tensorflow.autocast.weight_cache import WeightCache
from ampbridge_tensorflow.private import Function, callers, compilers, keras_models, legacy_keras, tapes
from ampbridge_tensorflow.private.dispatch import Signature
from ampbridge_tensorflow.private.variables import (
    DistributedVariable,
    KerasVariable,
    ResourceVariable,
    read_directly,
)
from ampbridge_tensorflow.state import strategies

_TAG = "_ampbridge_tag"
_HALF_DTYPES = tuple(map(tf.as_dtype, HALF_TYPES))
_NUMPY_TYPES = {np.dtype(t.as_numpy_dtype): t for t in (*_HALF_DTYPES, tf.float32, tf.complex64)}


class WeightTag(NamedTuple):
    """What autocast knows about a weight. The weight's working copy and views of it carry this tag."""

    half: bool = False
    """Whether the forward pass sees the weight rounded."""
    verdict: Verdict = None
    """What the layer lists say about the weight's module, if that module is never called as a layer."""
    frozen_half: bool = False
    """Whether it is stored in a half type and does not train, as the base under adapters is."""
    spared: bool = False
    """Whether the layer lists keep its layer out of FP8, and so every product with it."""


def _tag_of(value: object) -> WeightTag | None:
    return getattr(value, _TAG, None)


def _tagged(value: Any, tag: WeightTag | None) -> Any:
    if tag is not None:
        for tensor in value if isinstance(value, list) else [value]:
            setattr(tensor, _TAG, tag)
    return value


@dataclasses.dataclass
class AutocastContext:
    """The casting rules of one autocast block, and the place in the model that its thread has reached."""

    casting: Casting
    tags: Mapping[int, WeightTag | None]
    """The tag of each of the model's variables, by its id. A buffer has None."""
    verdicts: Mapping[int, Verdict]
    """What the layer lists say about each layer, by its id."""
    islands: Collection[int] = ()
    """The ids of the layers that the model itself keeps in float32."""
    cache: WeightCache = dataclasses.field(default_factory=WeightCache)

    # Entering a layer makes a copy of the context, in which these fields describe that layer.
    verdict: Verdict = None
    in_island: bool = False
    """Whether it is one of `islands`, or inside one. There every weight reads as its master."""
    in_layer: bool = False
    """Whether any layer or module is running. Outside them is the loss, whose arithmetic stays in float32."""
    connects: bool = False
    """Whether it only connects other layers, and so can carry half tensors between them."""
    within: Literal["projection", "composite", "lookup"] | None = None
    """A projection is a built-in layer that adds a bias to a product. A composite is a norm, an activation
    or a loss that is made of smaller operations. A lookup is a built-in embedding."""
    is_recurrent: bool = False
    """Whether it is a built-in recurrent layer or cell, whose products stay out of FP8."""
    jit: bool = False
    """Whether the enclosing `tf.function` asked for XLA, as Keras does for convolutions that need it."""
    reader: Callable[[tf.Variable], tf.Tensor] | None = None
    """Inside a layer that is one projection as a whole, what reads each floating-point variable."""

    def __post_init__(self) -> None:
        self.half = tf.as_dtype(self.casting.dtype)
        self.wide = tf.float64 if self.casting.exact else tf.float32
        self.narrow_types: tuple[tf.DType, ...] = (
            (*_HALF_DTYPES, tf.float32) if self.casting.exact else _HALF_DTYPES
        )
        self.keeps_halves = halves.are_kept(self.casting)
        """Whether half-precision values are held in half tensors."""
        self._latest: Rounded | None = None
        """The latest product with a weight."""

    def entered(self, **fields: Any) -> Self:
        """Return the context for a layer or a function that begins now, under the same casting rules."""
        inner = object.__new__(type(self))
        vars(inner).update(vars(self), _latest=None, **fields)
        return inner

    # Operands

    def wider(self, dtype: Any) -> Any:
        """Return the dtype that stands for this one under autocast. Most stand for themselves."""
        if dtype in self.narrow_types:
            return self.wide
        return tf.complex128 if self.casting.exact and dtype == tf.complex64 else dtype

    def widen(self, value: Any) -> Any:
        """Convert an operation's input to the wide dtype. A weight is replaced by its working copy."""
        if isinstance(value, tf.Tensor):
            if self.wider(value.dtype) is value.dtype:
                return value
            return _tagged(self._to_wide(value), _tag_of(value))
        if isinstance(value, KerasVariable):
            return self.widen(keras_models.uncast_value(value))
        if isinstance(value, ResourceVariable):
            return self.working_copy(value)
        if isinstance(value, DistributedVariable) and value.synchronization.name != "ON_READ":
            return self.working_copy(strategies.local(value))  # A metric's variable sums its copies instead.
        if isinstance(value, tf.Variable) and (stored := legacy_keras.stored_variable(value)) is not value:
            return self.widen(stored)
        if isinstance(value, np.ndarray | np.generic):
            dtype = _NUMPY_TYPES.get(value.dtype)
            return value if self.wider(dtype) is dtype else self._to_wide(tf.constant(value))
        if type(value) in (list, tuple):
            return type(value)(self.widen(item) for item in value)
        return value

    def _to_wide(self, tensor: tf.Tensor) -> tf.Tensor:
        if self.keeps_halves and tensor.dtype is self.half:
            return halves.standing_for(tensor)
        wide = tf.cast(tensor, self.wider(tensor.dtype))
        exact.mark_widened(wide)
        return wide

    def _tag(self, variable: tf.Variable) -> WeightTag | None:
        return self.tags.get(id(variable), WeightTag() if variable.trainable else None)

    def working_copy(self, variable: tf.Variable) -> tf.Tensor:
        """Read a variable as the forward pass should see it: in the wide dtype, and rounded at O2."""
        tag = self._tag(variable)
        if not variable.dtype.is_floating:
            return self.widen(read_directly(variable))
        if self.reader is not None:
            return self.reader(variable)
        if tag is not None and tag.frozen_half:
            with tapes.not_recording():
                stored = read_directly(variable)
                return _tagged(frozen.widened(stored, self._frozen_to_wide), tag)
        as_master = self.in_island or self.within == "lookup"  # A lookup rounds the rows that it finds.
        if tag is not None and tag.half and (as_master or not self.casting.half_weights):
            tag = tag._replace(half=False)

        def read(dtype: tf.DType | None) -> tf.Tensor:
            wide = self.widen(read_directly(variable))
            copy = wide if dtype is None else self._rounded(wide, dtype, is_weight=True)
            exact.mark_widened(copy if variable.dtype != tf.float64 else None)
            return self.cache.with_lineage(_tagged(copy, tag), wide)

        if tag is None or not (tag.half or self.casting.exact):
            return read(None)
        make = functools.partial(read, self.half if tag.half else tf.float32)
        return make() if self.in_island else self.cache.get(variable, make)

    def _frozen_to_wide(self, stored: tf.Tensor) -> tf.Tensor:
        """At O1 only a product takes a weight in half precision, whichever type it is stored in."""
        if self.keeps_halves and not self.casting.half_weights:
            return tf.cast(stored, self.wide)
        wide = self._to_wide(stored)
        return halves.offered(wide, self.half) if self.keeps_halves else wide

    def convert(self, original: Function, value: Any, dtype: Any, preferred: Any) -> Any:
        """Stand in for `tf.convert_to_tensor`, giving the wide dtype where a narrower one is asked for."""
        value = self.widen(value)
        dtype, preferred = (None if t is None else tf.as_dtype(t) for t in (dtype, preferred))
        if isinstance(value, tf.Tensor):
            return _tagged(original(value, self.wider(dtype), None), _tag_of(value))
        if type(value) in (list, tuple) and any(map(is_floating, tf.nest.flatten(value))):
            return original(value, self.wider(dtype), None)
        result = original(value, dtype, preferred)
        if self.casting.exact and result.dtype == tf.float32 and isinstance(value, int | float):
            # Constants such as gelu's would otherwise pass through float32.
            return original(value, tf.float64, None)
        result = self.widen(result)
        if self.keeps_halves and self.in_layer:
            following.note_number(result, value)
        return result

    def _rounded(self, tensor: tf.Tensor, dtype: tf.DType, *, is_weight: bool = False) -> tf.Tensor:
        if self.keeps_halves and tensor.dtype is tf.float32 and dtype is self.half:
            return halves.rounded(tensor, dtype)
        return rounding.rounded(tensor, dtype, is_weight=is_weight)

    def to_half(self, tensor: tf.Tensor) -> tf.Tensor:
        """Round a wide tensor and its gradient to the half type."""
        return self._rounded(tensor, self.half)

    def take(self, tensor: tf.Tensor) -> tf.Tensor:
        """Under `native`, return a float32 operand as a half tensor."""
        if (stored := frozen.stored(tensor)) is not tensor:
            return tf.cast(stored, self.half)
        # The gradients of a weight's uses, which a loop may have thousands of, are summed in float32.
        return halves.take(tensor, self.half, self.cache.epoch if _tag_of(tensor) is None else None)

    def operand(self, tensor: tf.Tensor) -> tf.Tensor:
        """Round a wide tensor as a projection takes it."""
        tag = _tag_of(tensor)
        if self.casting.exact:
            return rounding.rounded(tensor, self.half, tag is not None, is_weight=tag is not None)
        return tensor if tag is not None and tag.half else self.to_half(tensor)

    def is_half(self, kind: str) -> bool:
        """Whether operations of this kind run in half precision in the current layer."""
        return self.casting.precision(kind, self.verdict) == "half"

    # Operations

    def handle(
        self, signature: Signature, inputs: list[Any], attributes: dict[str, Any], run: Function
    ) -> Any:
        """Run one intercepted operation under autocast. This is a `dispatch.Handler`."""
        name = signature.name
        if name == "Fill" and isinstance(inputs[1], tf.Tensor):
            return run(inputs, attributes)  # tf.zeros asserts its result's type. It is widened when used.
        if name == "Bitcast":
            return run([self._bits_of(inputs[0], tf.as_dtype(attributes["type"]))], attributes)
        inputs = [
            self.widen(x) if generic else x for x, generic in zip(inputs, signature.generic, strict=True)
        ]
        result = self._compute(signature, list(inputs), attributes, run)
        if self.keeps_halves and is_floating(result) and halves.twin_of(result, self.half) is None:
            for operand in inputs:
                for tensor in operand if type(operand) is list else (operand,):
                    halves.note_float32_use(tensor)
        if self.casting.exact:
            exact.mark_widened(result)
        if not signature.is_stateful:
            lineage.extend(
                result,
                inputs,
                lambda unrounded: self.uncast()._compute(signature, unrounded, attributes, run),
                is_product=name in operations.PRODUCTS,
                selects=name in operations.GATHERS,
            )
        return result

    def uncast(self) -> "AutocastContext":
        """Return a context of the same arithmetic in which no product rounds."""
        return dataclasses.replace(self, casting=Casting("float32", self.casting.exact))

    def _compute(
        self, signature: Signature, inputs: list[Any], attributes: dict[str, Any], run: Function
    ) -> Any:
        name = signature.name
        if self.casting.exact and name in exact.REPLACEMENTS:
            return exact.REPLACEMENTS[name](run, inputs, attributes)
        if self.casting.exact and any(signature.lacks_float64):
            inputs = exact.with_float32_settings(signature, inputs)
        for key in operations.RESULT_TYPES.get(name, ("element_dtype",)):
            if attributes.get(key) is not None:
                attributes[key] = self.wider(attributes[key])

        if operations.is_product(name, inputs):
            return self._product(signature, inputs, attributes, run)
        if self._latest is not None and (biased := self._add_bias(name, inputs, attributes, run)) is not None:
            return biased
        if self.casting.has_lists and self._is_listed(name, inputs):
            inputs = map_floating(self.to_half, inputs)
            result = map_floating(self.to_half, run(inputs, attributes))
            return keras_models.with_logits(result, inputs[0]) if name in ("Sigmoid", "Softmax") else result
        if name in operations.GATHERS and is_floating(inputs[0]) and _tag_of(inputs[0]) is None:
            inputs[0] = rounding.with_dense_gradient(inputs[0])
        if name == "Cast":
            result = self._cast(inputs[0], attributes, run)
        elif self.keeps_halves and name in following.OPERATIONS:
            may_round = self.follows(operations.LISTABLE.get(name, "elementwise"))
            result = following.compute(
                name, inputs, attributes, run, self.half, self.take, may_round=may_round
            )
        else:
            result = run(inputs, attributes)
        if self.keeps_halves and self.in_layer:
            following.follow_number(name, inputs, result)
        if name in operations.VIEWS:
            _tagged(result, _tag_of(inputs[1 if name == "Split" else 0]))
        elif self.casting.fp8 and name == "AddV2" and _tag_of(inputs[0]) and callers.is_delaying_an_input():
            _tagged(result, _tag_of(inputs[0]))
        if name in operations.AFTER_PRODUCT and self._latest is not None and inputs[0] is self._latest.output:
            self._latest = self._latest.rearranged(result, run, inputs, attributes)
        return result

    def follows(self, kind: str) -> bool:
        """Whether an operation of this kind may round here, if its operands are half."""
        if not (self.keeps_halves and self.in_layer) or self.within == "composite":
            return False
        return self.casting.precision(kind, self.verdict) != "full"

    def _cast(self, x: Any, attributes: dict[str, Any], run: Function) -> tf.Tensor:
        """A cast to float32 asks for precision, so it gives the wide dtype. A cast to a half type rounds."""
        dtype = tf.as_dtype(attributes["DstT"])
        if dtype not in self.narrow_types:
            return run([x], {**attributes, "DstT": self.wider(dtype)})
        wide = tf.cast(x, self.wide)
        return wide if dtype == tf.float32 else self._rounded(wide, dtype)

    def _bits_of(self, x: Any, target: tf.DType) -> Any:
        """Give a real float32 to code that reads a float32's bits, as Keras's argmax does."""
        widened = self.casting.exact and is_floating(x) and target.size == tf.float32.size
        return tf.cast(x, tf.float32) if widened else x

    def _is_listed(self, name: str, inputs: list[Any]) -> bool:
        kind = operations.LISTABLE.get(name)
        if kind is None or not self.is_half(kind):
            return False
        if kind in ("activation", "elementwise") and self.within == "composite":
            return False
        # The lists are meant for activations. Arithmetic on scalars usually combines losses, so it is exempt.
        return kind != "elementwise" or all(is_floating(x) and x.shape.rank != 0 for x in inputs)

    def _product(
        self, signature: Signature, inputs: list[Any], attributes: dict[str, Any], run: Function
    ) -> Any:
        self._latest, name = None, signature.name
        inputs = products.as_tensors(signature, inputs, self.wide)
        floating = [x for x in (inputs[0] if name == "Einsum" else inputs) if is_floating(x)]
        tags = [tag for tag in map(_tag_of, floating) if tag is not None]
        kind = "linear" if tags and operations.PRODUCTS[name] == "matmul" else operations.PRODUCTS[name]
        verdict = next((tag.verdict for tag in tags if tag.verdict), self.verdict)
        if attributes.get("Tout") in self.narrow_types:
            attributes["Tout"] = self.wide
        jit = self.jit and kind == "conv" and not compilers.in_xla()
        if jit:
            run = functools.partial(products.convolve_in_xla, name)
        in_fp8 = self._in_fp8(name, inputs, attributes, verdict) if self.casting.fp8 and floating else None
        if in_fp8 is not None:
            kind, run = "linear", in_fp8
        if not floating or self.casting.precision(kind, verdict) != "half" or callers.is_numerical_routine():
            return frozen.unkept(run, inputs)(inputs, attributes)
        takes_halves = self.keeps_halves and all(x.dtype is tf.float32 for x in floating)
        if takes_halves and in_fp8 is not None:
            summed = run(map_floating(self.take, inputs), attributes)
            product = Rounded(halves.standing_for(halves.narrowed(summed, self.half)), lambda: summed)
        elif takes_halves:
            operands = map_floating(self.take, inputs)
            product = native.multiply(name, operands, attributes, run, self.half, jit=jit)
            product = product._replace(output=map_floating(halves.standing_for, product.output))
        else:
            if in_fp8 is None and products.shares_a_matrix(name, inputs, attributes):
                run = products.as_one_product
            unrounded = frozen.unkept(run, inputs, self.half)(map_floating(self.operand, inputs), attributes)
            product = Rounded(map_floating(self.to_half, unrounded), lambda: unrounded)
        if kind != "matmul" and is_floating(product.output):
            self._latest = product
        return product.output

    def _in_fp8(
        self, name: str, inputs: list[Any], attributes: dict[str, Any], verdict: Verdict
    ) -> Function | None:
        """Return what runs a product in FP8, if it is a linear layer's and the lists allow that."""
        if operations.PRODUCTS[name] != "matmul" or self.is_recurrent:
            return None
        if not self.casting.quantizes("linear", verdict) or callers.is_numerical_routine():
            return None
        operands = fp8.operands_of(name, inputs)
        tags = list(map(_tag_of, operands))
        if any(tag and tag.spared for tag in tags) or all(tags):
            return None  # Two weights, such as an adapter's factors, make no linear layer.
        # A dense layer may compute its kernel from its weights, as it does to add adapters or to prune.
        is_kernel = self.within == "projection" and lineage.origin_of(operands[1]) is not None
        if not (any(tags) or is_kernel):
            return None
        assert self.casting.fp8 is not None
        return fp8.runner(
            name, inputs, attributes, int(tags[1] is not None or tags[0] is None), self.casting.fp8
        )

    def _add_bias(self, name: str, inputs: list[Any], attributes: dict[str, Any], run: Function) -> Any:
        """If this operation adds a bias to the latest projection, round their sum once. Otherwise return None.

        As in the other frameworks, a plain `x @ w + b` outside a layer is a projection and then a sum.
        """
        in_layer = name in operations.ADDITIONS and self.within == "projection"
        if not (name == "BiasAdd" or (in_layer and _tag_of(inputs[1]) is not None)):
            return None
        if self._latest is None or inputs[0] is not self._latest.output:
            return None
        unrounded, self._latest = self._latest.unrounded, None
        bias = tf.convert_to_tensor(inputs[1], inputs[0].dtype)
        if unrounded is None or halves.twin_of(inputs[0], self.half) is not None:
            operands = [self.take(inputs[0]), self.take(bias)]
            return halves.standing_for(native.compute(name, operands, attributes, run, self.half, unrounded))
        product = unrounded()
        product.set_shape(inputs[0].shape)
        return self.to_half(run([product, self.operand(bias)], attributes))

    def to_write(self, variable: tf.Variable, value: Any) -> Any:
        """Return what an assignment should write: the value as the master weights give it, in the variable's dtype.

        A buffer that follows activations, such as a running mean, gets what the forward pass computed.
        """
        if isinstance(value, tf.IndexedSlices):
            return tf.IndexedSlices(self.to_write(variable, value.values), value.indices, value.dense_shape)
        origin = lineage.origin_of(value)
        if origin is not None and not (origin.has_data and self._tag(variable) is None):
            with tapes.not_recording():
                value = lineage.unrounded(value)
        return self.for_variable(variable, value)

    def for_variable(self, variable: tf.Variable, value: Any) -> Any:
        """Convert a variable's new value, or its gradient, to that variable's dtype."""
        if not isinstance(value, tf.Tensor | tf.IndexedSlices) or value.dtype == variable.dtype:
            return value
        if value.dtype != self.wider(variable.dtype):
            return value
        kept = rounding.round_values(value, variable.dtype) if is_floating(value) else value
        return tf.cast(kept, variable.dtype)
