"""A linear layer's product in emulated FP8. It is a primitive, whose transposes are the two backward products."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import ml_dtypes
from jax import lax

from ampbridge.backend import Arithmetic, Casting, ExactArithmetic, Quantizer, Tensor
from ampbridge_jax.autocast.operations import Operation
from ampbridge_jax.autocast.rounding import round_to
from ampbridge_jax.autocast.rules import Scope, verdict_on
from ampbridge_jax.autocast.values import FLOAT64, Parameter, Value
from ampbridge_jax.ops import JaxOps
from ampbridge_jax.private import primitives
from ampbridge_jax.undo import surely


class _Ops:
    def largest(self, x: Tensor, axis: int | None, block: int | None) -> Tensor:
        if axis is None or block is None:
            return jnp.max(x, axis, keepdims=axis is not None, initial=0)
        padded = jnp.pad(x, [(0, -size % block * (own == axis)) for own, size in enumerate(x.shape)])
        shape = (*x.shape[:axis], padded.shape[axis] // block, block, *x.shape[axis + 1 :])
        return padded.reshape(shape).max(axis + 1)

    def spread(self, scales: Tensor, like: Tensor, axis: int, block: int) -> Tensor:
        return lax.slice_in_dim(jnp.repeat(scales, block, axis), 0, like.shape[axis], axis=axis)

    def power_below(self, x: Tensor) -> Tensor:
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & 0x7F800000, jnp.float32)

    def round_fp8(self, x: Tensor, dtype: str) -> Tensor:
        """XLA would drop a conversion to FP8 and back."""
        info = ml_dtypes.finfo(getattr(ml_dtypes, dtype))
        unit = float(info.smallest_subnormal)
        subnormal = lax.round(x * (1 / unit), lax.RoundingMethod.TO_NEAREST_EVEN) * unit
        return jnp.where(
            jnp.abs(x) < float(info.smallest_normal), subnormal, lax.reduce_precision(x, 8, info.nmant)
        )


def _product(a: Tensor, b: Tensor, *, axes: tuple[int, int], gradient: int | None, recipe: str) -> Tensor:
    """It sums over these `axes`. `gradient` is the place of the operand that is one."""
    is_exact = a.dtype == FLOAT64
    quantizer = Quantizer(
        recipe, (ExactArithmetic if is_exact else Arithmetic)(JaxOps(exact=is_exact)), _Ops()
    )
    operands = [
        quantizer.emulated(x.astype(jnp.float32), axes[place], is_gradient=place == gradient)
        for place, x in enumerate((a, b))
    ]
    if is_exact:
        return jnp.tensordot(*(x.astype(FLOAT64) for x in operands), axes=axes)
    return round_to(jnp.tensordot(*operands, axes=axes), a.dtype.name).astype(a.dtype)


_PRODUCT = primitives.matrix_product("ampbridge_fp8_product", _product)


def is_quantized(casting: Casting, operation: Operation, values: Sequence[Value], scope: Scope) -> bool:
    """A linear layer multiplies an activation by one matrix. A product with batch axes has a stack of them."""
    is_plain = operation.name == "dot_general" and not operation.params["dimension_numbers"][1][0]
    is_plain &= [value.array.ndim > 1 for value in values if isinstance(value.tag, Parameter)] == [True]
    own = [value.tag.verdict for value in values if isinstance(value.tag, Parameter)]
    return (
        is_plain
        and not scope.cells
        and casting.quantizes(operation.product_kind(values), verdict_on(values, scope), own)
    )


def fp8_product(operation: Operation, operands: Sequence[Tensor], casting: Casting) -> Tensor:
    """The operands are rounded already, and half, or float64 under `exact`."""

    def product(*operands: Tensor) -> Tensor:
        return _as_matrices(operation, operands, casting)

    meshes = [mesh for x in operands if (mesh := jax.typeof(x).sharding.mesh).explicit_axes]
    if not meshes:
        return product(*operands)
    # JAX's types cannot follow blocks or a backward product across a sharded axis, so XLA shards the inside.
    plain = jax.make_jaxpr(lambda *both: operation.bind(both))(*operands).out_avals[0]
    with surely(jax.sharding.use_abstract_mesh(meshes[0])):
        inside = jax.sharding.auto_axes(product, axes=meshes[0].explicit_axes, out_sharding=plain.sharding)
        return inside(*operands)


def _as_matrices(operation: Operation, operands: Sequence[Tensor], casting: Casting) -> Tensor:
    matrices, shape = [], list[int]()
    for x, summed in zip(operands, operation.params["dimension_numbers"][0], strict=True):
        kept = [axis for axis in range(x.ndim) if axis not in summed]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (kept, summed)]
        is_first = list(summed) == list(range(len(summed))) and bool(kept)
        order = [*summed, *kept] if is_first else [*kept, *summed]
        matrices.append((x.transpose(order).reshape(sizes[::-1] if is_first else sizes), int(not is_first)))
        shape += [x.shape[axis] for axis in kept]
    (a, first), (b, second) = matrices
    return _PRODUCT.bind(a, b, axes=(first, second), gradient=None, recipe=casting.fp8).reshape(shape)
