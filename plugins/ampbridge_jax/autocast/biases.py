"""Adding a float16 bias on a CPU, so that its gradient is summed in float32 without a float32 copy.

XLA's CPU kernel for a sum needs its operand in the type of the result, so the gradient is a product with ones.
That saves nothing in bfloat16, which a CPU holds as float32 anyway, or on a GPU, which fuses the cast into the sum.
"""

import functools
import itertools

import jax
import jax.numpy as jnp

from ampbridge.backend import Shape, Tensor
from ampbridge_jax.devices import is_cpu


def with_bias(projection: Tensor, bias: Tensor) -> Tensor | None:
    """The sum, or None where a plain one serves as well."""
    if projection.dtype != jnp.float16 or not is_cpu():
        return None
    if jax.device_count() > 1 or not jax.typeof(projection).sharding.mesh.empty:
        return None  # Across devices, a half product would be reduced in half.
    features = tuple(itertools.dropwhile(lambda size: size == 1, bias.shape))
    rows = projection.shape[: projection.ndim - len(features)]
    if not rows or rows + features != projection.shape:
        return None
    return projection + _repeated(rows, bias.astype(jnp.float16).reshape(features))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _repeated(rows: Shape, bias: Tensor) -> Tensor:
    return jax.lax.broadcast(bias, rows)


@_repeated.defjvp
def _tangent(rows: Shape, primals: tuple[Tensor], tangents: tuple[Tensor]) -> tuple[Tensor, Tensor]:
    outer = jax.lax.dot_general(jnp.ones(rows, jnp.float16), tangents[0], (((), ()), ((), ())))
    return _repeated(rows, *primals), outer
