"""What autocast does with each operation.

Inside an autocast block every floating-point tensor has one *wide* dtype: float32 under `native`, and float64
under `exact`. Half-precision values are rounded, but stored in that dtype. A model that was written for
float32 could not run unmodified on real half tensors, because TensorFlow never promotes mixed operands, its
loops need one dtype throughout, and its half-precision sums stop growing.

The methods here run with the context suspended, so the operations that they call are not intercepted again.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ampbridge.backend import HALF_TYPES, Casting, Verdict
from ampbridge_tensorflow.autocast import exact, frozen, lineage, native, operations, products, rounding
from ampbridge_tensorflow.autocast.rounding import is_floating, map_floating
from ampbridge_tensorflow.autocast.weight_cache import WeightCache
from ampbridge_tensorflow.private import Function, callers, compilers, keras_models, legacy_keras, tapes
from ampbridge_tensorflow.private.dispatch import Signature
from ampbridge_tensorflow.private.variables import DistributedVariable, ResourceVariable, read_directly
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


class _Projection(NamedTuple):
    """The latest product with a weight. If a bias follows, the sum is rounded instead of the product."""

    output: tf.Tensor
    unrounded: Callable[[], tf.Tensor]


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
    has_half_kernels: bool
    """Whether the device has half kernels. Without them, half-precision products are emulated."""
    islands: Collection[int] = ()
    """The ids of the layers that the model itself keeps in float32."""
    cache: WeightCache = dataclasses.field(default_factory=WeightCache)

    # Entering a layer makes a copy of the context, in which these fields describe that layer.
    verdict: Verdict = None
    in_island: bool = False
    """Whether it is one of `islands`, or inside one. There every weight reads as its master."""
    within: Literal["projection", "composite"] | None = None
    """A projection is a built-in layer that adds a bias to a product. A composite is a norm, an activation
    or a loss that is made of smaller operations."""
    jit: bool = False
    """Whether the enclosing `tf.function` asked for XLA, as Keras does for convolutions that need it."""

    def __post_init__(self) -> None:
        self.half = tf.as_dtype(self.casting.dtype)
        self.wide = tf.float64 if self.casting.exact else tf.float32
        self.narrow_types: tuple[tf.DType, ...] = (
            (*_HALF_DTYPES, tf.float32) if self.casting.exact else _HALF_DTYPES
        )
        self._latest: _Projection | None = None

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
        if isinstance(value, keras.Variable):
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
        if tag is not None and tag.frozen_half:
            with tapes.not_recording():
                stored = read_directly(variable)
                return _tagged(frozen.widened(stored, self._to_wide), tag)
        if tag is not None and tag.half and (self.in_island or not self.casting.half_weights):
            tag = tag._replace(half=False)

        def read(dtype: tf.DType | None) -> tf.Tensor:
            wide = self.widen(read_directly(variable))
            copy = wide if dtype is None else rounding.rounded(wide, dtype, is_weight=True)
            exact.mark_widened(copy if variable.dtype != tf.float64 else None)
            return self.cache.with_lineage(_tagged(copy, tag), wide)

        if tag is None or not (tag.half or self.casting.exact):
            return read(None)
        make = functools.partial(read, self.half if tag.half else tf.float32)
        return make() if self.in_island else self.cache.get(variable, make)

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
        return self.widen(result)

    def to_half(self, tensor: tf.Tensor) -> tf.Tensor:
        """Round a tensor and its gradient to the half type. The gradient must be dense."""
        if tensor.dtype != tf.float32 or compilers.in_xla():
            return rounding.rounded(tensor, self.half)
        return tf.cast(
            tf.cast(tensor, self.half), tf.float32
        )  # Here two plain casts are enough, and quicker.

    def _operand(self, tensor: tf.Tensor) -> tf.Tensor:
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
        if self.casting.exact:
            exact.mark_widened(result)
        if not signature.is_stateful:
            lineage.extend(
                result,
                inputs,
                lambda unrounded: self._uncast()._compute(signature, unrounded, attributes, run),
                is_product=name in operations.PRODUCTS,
                selects=name in operations.GATHERS,
            )
        return result

    def _uncast(self) -> "AutocastContext":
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

        if name in operations.PRODUCTS and not (name == "Einsum" and len(inputs[0]) == 1):
            return self._product(name, inputs, attributes, run)
        if self._latest is not None and (biased := self._add_bias(name, inputs, attributes, run)) is not None:
            return biased
        if self.casting.has_lists and self._is_listed(name, inputs):
            inputs = map_floating(self.to_half, inputs)
            result = map_floating(self.to_half, run(inputs, attributes))
            return keras_models.with_logits(result, inputs[0]) if name in ("Sigmoid", "Softmax") else result
        if name in operations.GATHERS and is_floating(inputs[0]) and _tag_of(inputs[0]) is None:
            inputs[0] = rounding.with_dense_gradient(inputs[0])
        result = self._cast(inputs[0], attributes, run) if name == "Cast" else run(inputs, attributes)
        if name in operations.VIEWS:
            _tagged(result, _tag_of(inputs[1 if name == "Split" else 0]))
        if name in operations.AFTER_PRODUCT and self._latest is not None and inputs[0] is self._latest.output:
            before = self._latest.unrounded
            self._latest = _Projection(result, lambda: run([before(), *inputs[1:]], attributes))
        return result

    def _cast(self, x: Any, attributes: dict[str, Any], run: Function) -> tf.Tensor:
        """A cast to float32 asks for precision, so it gives the wide dtype. A cast to a half type rounds."""
        dtype = tf.as_dtype(attributes["DstT"])
        if dtype not in self.narrow_types:
            return run([x], {**attributes, "DstT": self.wider(dtype)})
        wide = tf.cast(x, self.wide)
        return wide if dtype == tf.float32 else rounding.rounded(wide, dtype)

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

    def _product(self, name: str, inputs: list[Any], attributes: dict[str, Any], run: Function) -> Any:
        self._latest = None
        if name == "Einsum":  # Its one input is the list of operands.
            inputs = [products.as_tensors(inputs[0], self.wide)]
        else:
            inputs = products.as_tensors(inputs, self.wide)
        floating = [x for x in tf.nest.flatten(inputs) if is_floating(x)]
        tags = [tag for tag in map(_tag_of, floating) if tag is not None]
        kind = "linear" if tags and operations.PRODUCTS[name] == "matmul" else operations.PRODUCTS[name]
        verdict = next((tag.verdict for tag in tags if tag.verdict), self.verdict)
        if attributes.get("Tout") in self.narrow_types:
            attributes["Tout"] = self.wide
        in_xla = compilers.in_xla()
        if self.jit and kind == "conv" and not in_xla:
            run, in_xla = functools.partial(products.convolve_in_xla, name), True
        if not floating or self.casting.precision(kind, verdict) != "half" or callers.is_numerical_routine():
            return frozen.unkept(run, inputs)(inputs, attributes)
        direct = self.has_half_kernels and not self.casting.exact and floating[0].dtype == tf.float32
        direct = direct and native.has_kernel(name, inputs, attributes, in_xla=in_xla)
        if products.shares_a_matrix(name, inputs, attributes):
            run = products.as_one_product
        if not direct:
            run = frozen.unkept(run, inputs, self.half)
        if direct:
            output = run(map_floating(lambda x: tf.cast(frozen.stored(x), self.half), inputs), attributes)
            unrounded = map_floating(rounding.widened, output)
            result = map_floating(self.to_half, unrounded) if in_xla else unrounded
        else:
            unrounded = run(map_floating(self._operand, inputs), attributes)
            result = map_floating(self.to_half, unrounded)
        if kind != "matmul" and is_floating(result):
            self._latest = _Projection(result, lambda: unrounded)
        return result

    def _add_bias(self, name: str, inputs: list[Any], attributes: dict[str, Any], run: Function) -> Any:
        """If this operation adds a bias to the latest projection, round their sum once. Otherwise return None.

        As in the other frameworks, a plain `x @ w + b` outside a layer is a projection and then a sum.
        """
        in_layer = name in operations.ADDITIONS and self.within == "projection"
        if not (name == "BiasAdd" or (in_layer and _tag_of(inputs[1]) is not None)):
            return None
        if self._latest is None or inputs[0] is not self._latest.output:
            return None
        unrounded, self._latest = self._latest.unrounded(), None
        unrounded.set_shape(inputs[0].shape)
        bias = self._operand(tf.convert_to_tensor(inputs[1], unrounded.dtype))
        return self.to_half(run([unrounded, bias], attributes))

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
