"""What an autocast region does with an operation.

Every floating tensor in a region is *wide*: float32 under `native`, float64 under `exact`. Half values are
carried in that type. TensorFlow never promotes mixed operands, its loops need one type throughout, and its
half sums stall, so a model that was written for float32 could not run unmodified on real half tensors.

These methods run with the region suspended: the operations that they call are TensorFlow's own.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ampbridge import AmpError
from ampbridge.backend import Casting, Verdict
from ampbridge_tensorflow import operations, private, strategies
from ampbridge_tensorflow.copies import Copies
from ampbridge_tensorflow.private import Function, Signature
from ampbridge_tensorflow.products import as_one_product, has_kernel, shares_a_matrix, sizes_of
from ampbridge_tensorflow.rounding import quickly_rounded, round_values, rounded, widened
from ampbridge_tensorflow.tensors import HALF_TYPES

_MARK = "_ampbridge_role"
_NUMPY_TYPES = {np.dtype(t.as_numpy_dtype): t for t in (*HALF_TYPES, tf.float32)}


class Role(NamedTuple):
    """What a region knows of a weight. Its working copy, and views of that, carry it as a mark."""

    half: bool = False
    verdict: Verdict = None
    """That of a module which is never called, so that only its weights tell where it is used."""


class Projection(NamedTuple):
    """The latest projection, in case a bias follows: its output is rounded once, after the bias."""

    output: tf.Tensor
    unrounded: Callable[[], tf.Tensor]


def is_floating(value: object) -> bool:
    return isinstance(value, tf.Tensor) and bool(value.dtype.is_floating)


def role_of(value: object) -> Role | None:
    return getattr(value, _MARK, None)


def marked(value: Any, role: Role | None) -> Any:
    if role is not None:
        for tensor in value if isinstance(value, list) else [value]:
            setattr(tensor, _MARK, role)
    return value


def each(convert: Callable[[tf.Tensor], tf.Tensor], value: Any) -> Any:
    """`value` with every floating tensor in it converted."""
    return tf.nest.map_structure(lambda x: convert(x) if is_floating(x) else x, value)


@dataclasses.dataclass
class Region:
    casting: Casting
    roles: Mapping[int, Role | None]
    """By the id of a variable; None for a buffer."""
    verdicts: Mapping[int, Verdict]
    """By the id of a layer."""
    kernels: bool
    """Whether products use the device's half kernels."""
    copies: Copies = dataclasses.field(default_factory=Copies)

    # Where in the model the thread is
    verdict: Verdict = None
    within: Literal["projection", "composite"] | None = None
    """A stock layer that adds a bias to a product; or a norm, activation or loss made of parts."""
    jit: bool = False
    """In a function that asked for XLA. Keras does so for the convolutions that have no other kernel."""

    def __post_init__(self) -> None:
        self.half = tf.as_dtype(self.casting.dtype)
        self.wide = tf.float64 if self.casting.exact else tf.float32
        self.narrow_types = (*HALF_TYPES, tf.float32) if self.casting.exact else HALF_TYPES
        self._latest: Projection | None = None

    # Operands

    def widen(self, value: Any) -> Any:
        """An operation's input as the region sees it."""
        if isinstance(value, tf.Tensor):
            if value.dtype not in self.narrow_types:
                return value
            return marked(tf.cast(value, self.wide), role_of(value))
        if isinstance(value, keras.Variable):
            return self.widen(value.value)
        if isinstance(value, private.Variable):
            return self.working(value)
        if isinstance(value, private.DistributedVariable) and strategies.is_read_locally(value):
            return self.working(strategies.local(value))
        if isinstance(value, np.ndarray | np.generic) and _NUMPY_TYPES.get(value.dtype) in self.narrow_types:
            return tf.cast(tf.constant(value), self.wide)
        if type(value) in (list, tuple):
            return type(value)(self.widen(item) for item in value)
        return value

    def working(self, variable: tf.Variable) -> tf.Tensor:
        role = self.roles.get(id(variable), Role() if variable.trainable else None)
        if role is None or not variable.dtype.is_floating:
            return self.widen(private.read_directly(variable))
        if role.half and not self.casting.half_weights:
            role = role._replace(half=False)
        if not role.half and not self.casting.exact:
            return marked(self.widen(private.read_directly(variable)), role)

        def make() -> tf.Tensor:
            wide = self.widen(private.read_directly(variable))
            return marked(rounded(wide, self.half if role.half else tf.float32, is_weight=True), role)

        return self.copies.get(variable, make)

    def convert(self, original: Function, value: Any, dtype: Any, preferred: Any) -> Any:
        """`tf.convert_to_tensor`, with the wide type for a narrower one. `original` takes the same."""
        value = self.widen(value)
        dtype, preferred = (None if t is None else tf.as_dtype(t) for t in (dtype, preferred))
        if isinstance(value, tf.Tensor):
            wanted = self.wide if dtype in self.narrow_types else dtype
            return marked(original(value, wanted, None), role_of(value))
        if type(value) in (list, tuple) and any(map(is_floating, tf.nest.flatten(value))):
            return original(value, self.wide if dtype in self.narrow_types else dtype, None)
        result = original(value, dtype, preferred)
        if self.casting.exact and result.dtype == tf.float32 and isinstance(value, int | float):
            # Constants such as gelu's would otherwise pass through float32.
            return original(value, tf.float64, None)
        return self.widen(result)

    def to_half(self, tensor: tf.Tensor) -> tf.Tensor:
        """Round a tensor and its gradient."""
        return quickly_rounded(tensor, self.half)

    def _operand(self, tensor: tf.Tensor) -> tf.Tensor:
        role = role_of(tensor)
        if self.casting.exact:
            return rounded(tensor, self.half, role is not None, is_weight=role is not None)
        return tensor if role is not None and role.half else self.to_half(tensor)

    def is_half(self, kind: str) -> bool:
        return self.casting.precision(kind, self.verdict) == "half"

    # Operations

    def handle(
        self, signature: Signature, inputs: list[Any], attributes: dict[str, Any], run: Function
    ) -> Any:
        """The region's `private.Handler`."""
        name = signature.name
        if name == "Fill" and isinstance(inputs[1], tf.Tensor):
            return run(inputs, attributes)  # tf.zeros asserts its result's type. It is widened when used.
        if name == "Bitcast":
            return run([self._bits_of(inputs[0], tf.as_dtype(attributes["type"]))], attributes)
        inputs = [
            self.widen(x) if generic else x for x, generic in zip(inputs, signature.generic, strict=True)
        ]
        if self.casting.exact and name in operations.POOLS_3D:
            return _pool_in_two_steps(operations.POOLS_3D[name], inputs[0], **attributes)
        if self.casting.exact and any(signature.single):
            inputs = _for_float32_inputs(signature, inputs)
        if attributes.get("element_dtype") in self.narrow_types:
            attributes["element_dtype"] = self.wide

        if name in operations.PRODUCTS and not (name == "Einsum" and len(inputs[0]) == 1):
            return self._product(name, inputs, attributes, run)
        if self._latest is not None and (biased := self._add_bias(name, inputs, attributes, run)) is not None:
            return biased
        if self.casting.has_lists and self._is_listed(name, inputs):
            return each(self.to_half, run(each(self.to_half, inputs), attributes))
        result = self._cast(inputs[0], attributes, run) if name == "Cast" else run(inputs, attributes)
        if name in operations.VIEWS:
            marked(result, role_of(inputs[1 if name == "Split" else 0]))
        if name in operations.AFTER_PRODUCT and self._latest is not None and inputs[0] is self._latest.output:
            before = self._latest.unrounded
            self._latest = Projection(result, lambda: run([before(), *inputs[1:]], attributes))
        return result

    def _cast(self, x: Any, attributes: dict[str, Any], run: Function) -> tf.Tensor:
        """A cast to float32 asks for precision, and gets the wide type. One to a half type rounds."""
        dtype = tf.as_dtype(attributes["DstT"])
        if dtype not in self.narrow_types:
            return run([x], attributes)
        wide = tf.cast(x, self.wide)
        return wide if dtype == tf.float32 else rounded(wide, dtype)

    def _bits_of(self, x: Any, target: tf.DType) -> Any:
        """Code that reads a float32's bits, as Keras's argmax does, must find 32 of them."""
        widened = self.casting.exact and is_floating(x) and target.size == tf.float32.size
        return tf.cast(x, tf.float32) if widened else x

    def _is_listed(self, name: str, inputs: list[Any]) -> bool:
        kind = operations.LISTABLE.get(name)
        if kind is None or not self.is_half(kind):
            return False
        if kind in ("activation", "elementwise") and self.within == "composite":
            return False
        # Arithmetic with scalars is how losses are put together; the lists are about activations.
        return kind != "elementwise" or all(is_floating(x) and x.shape.rank != 0 for x in inputs)

    def _product(self, name: str, inputs: list[Any], attributes: dict[str, Any], run: Function) -> Any:
        self._latest = None
        inputs = _as_tensors(inputs, self.wide, nested=name == "Einsum")
        floating = [x for x in tf.nest.flatten(inputs) if is_floating(x)]
        roles = [role for role in map(role_of, floating) if role is not None]
        kind = "linear" if roles and operations.PRODUCTS[name] == "matmul" else operations.PRODUCTS[name]
        verdict = next((role.verdict for role in roles if role.verdict), self.verdict)
        if attributes.get("Tout") in self.narrow_types:
            attributes["Tout"] = self.wide
        in_xla = private.in_xla()
        if self.jit and kind == "conv" and not in_xla:
            run, in_xla = functools.partial(_convolve_in_xla, name), True
        if not floating or self.casting.precision(kind, verdict) != "half":
            return run(inputs, attributes)
        direct = self.kernels and not self.casting.exact and floating[0].dtype == tf.float32
        direct = direct and has_kernel(name, inputs, attributes, in_xla=in_xla)
        if shares_a_matrix(name, inputs, attributes):
            run = as_one_product
        if direct:
            output = run(each(lambda x: tf.cast(x, self.half), inputs), attributes)
            unrounded = each(widened, output)
            result = each(self.to_half, unrounded) if in_xla else unrounded
        else:
            unrounded = run(each(self._operand, inputs), attributes)
            result = each(self.to_half, unrounded)
        if kind != "matmul" and is_floating(result):
            self._latest = Projection(result, lambda: unrounded)
        return result

    def _add_bias(self, name: str, inputs: list[Any], attributes: dict[str, Any], run: Function) -> Any:
        """As in the other frameworks, a plain `x @ w + b` is a projection and then a sum."""
        in_layer = name in operations.ADDITIONS and self.within == "projection"
        if not (name == "BiasAdd" or (in_layer and role_of(inputs[1]) is not None)):
            return None
        if self._latest is None or inputs[0] is not self._latest.output:
            return None
        unrounded, self._latest = self._latest.unrounded(), None
        unrounded.set_shape(inputs[0].shape)
        bias = self._operand(tf.convert_to_tensor(inputs[1], unrounded.dtype))
        return self.to_half(run([unrounded, bias], attributes))

    def for_variable(self, variable: tf.Variable, value: Any) -> Any:
        """A value that is about to be written, in the variable's own type."""
        if not isinstance(value, tf.Tensor | tf.IndexedSlices) or value.dtype != self.wide:
            return value
        if variable.dtype not in self.narrow_types:
            return value
        kept = round_values(value, variable.dtype) if isinstance(value, tf.Tensor) else value
        return tf.cast(kept, variable.dtype)


def _as_tensors(inputs: list[Any], wide: tf.DType, *, nested: bool) -> list[Any]:
    """Arrays and lists of numbers are operands too."""
    if nested:
        return [_as_tensors(inputs[0], wide, nested=False)]
    dtype = next((x.dtype for x in inputs if is_floating(x)), wide)

    def convert(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        return tf.cast(tensor, dtype) if is_floating(tensor) else tensor

    return [x if isinstance(x, tf.Tensor) else convert(x) for x in inputs]


def _for_float32_inputs(signature: Signature, inputs: list[Any]) -> list[Any]:
    """An input of a fixed type is a setting, such as a box to crop. The others must not lose precision."""
    for index, value in enumerate(inputs):
        if signature.single[index] and is_floating(value):
            if signature.generic[index]:
                raise AmpError(
                    f"TensorFlow's {signature.name} has no float64 form, which exact arithmetic needs. "
                    "Use arithmetic='native', or run that operation outside the region."
                )
            inputs[index] = tf.cast(value, tf.float32)
    return inputs


def _pool_in_two_steps(
    name: str, x: tf.Tensor, ksize: list[int], strides: list[int], padding: str, data_format: str | None
) -> tf.Tensor:
    """Pool each plane, and then across the planes."""
    if tf.compat.as_str(data_format or "") == "NCDHW":  # In a graph it comes as bytes.
        last = [0, 2, 3, 4, 1]
        sizes, steps = [ksize[i] for i in last], [strides[i] for i in last]
        pooled = _pool_in_two_steps(name, tf.transpose(x, last), sizes, steps, padding, None)
        return tf.transpose(pooled, [0, 4, 1, 2, 3])
    pool = tf.nn.max_pool2d if name == "MaxPool" else tf.nn.avg_pool2d
    batch, depth, height, width, channels = sizes_of(x)
    x = pool(tf.reshape(x, [-1, height, width, channels]), ksize[2:4], strides[2:4], padding)
    _, height, width, _ = sizes_of(x)
    x = pool(tf.reshape(x, [batch, depth, height * width, channels]), [ksize[1], 1], [strides[1], 1], padding)
    return tf.reshape(x, [batch, sizes_of(x)[1], height, width, channels])


def _convolve_in_xla(name: str, inputs: list[tf.Tensor], attributes: dict[str, Any]) -> tf.Tensor:
    # A dilated convolution's strides are NumPy integers, which `tf.function` would turn into tensors.
    plain = tf.nest.map_structure(lambda v: v.tolist() if isinstance(v, np.generic) else v, attributes)
    return _run_in_xla(name, inputs, plain)


@tf.function(jit_compile=True, autograph=False)
def _run_in_xla(name: str, inputs: list[tf.Tensor], attributes: dict[str, Any]) -> tf.Tensor:
    signature = private.signature_of(name)
    operands = dict(zip(signature.parameters if signature else (), inputs, strict=True))
    return getattr(tf.raw_ops, name)(**operands, **attributes)
