"""The core's tensor operations in JAX."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampbridge.backend import Ops, Shape, Tensor
from ampbridge_jax.autocast.rounding import flushed_to_float32, round_to
from ampbridge_jax.private.tracing import is_eager
from ampbridge_jax.replicas import whole


class JaxOps(Ops):
    """Only `exact` has float64. `native` computes its few scalars in float32, so it needs no 64-bit mode."""

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact

    def _type(self, dtype: str) -> Any:
        return jnp.dtype(dtype if self._exact else dtype.replace("64", "32"))

    def constant(self, value: float | Sequence[float], dtype: str) -> Tensor:
        array = np.asarray(value, self._type(dtype))
        return jax.device_put(array) if is_eager() else jnp.asarray(array)  # Eagerly, asarray would compile.

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == self._type(dtype) else x.astype(self._type(dtype))

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        return round_to(x, dtype)

    def narrow(self, x: Tensor) -> Tensor:
        return _narrow(x) if self._exact else x

    def one_minus_exp(self, x: Tensor) -> Tensor:
        return super().one_minus_exp(x) if self._exact else -jnp.expm1(x)

    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        return jnp.where(condition, yes, no)

    def both(self, a: Tensor, b: Tensor) -> Tensor:
        return a & b

    def either(self, a: Tensor, b: Tensor) -> Tensor:
        return a | b

    def negate(self, a: Tensor) -> Tensor:
        return ~a

    def isfinite(self, x: Tensor) -> Tensor:
        return jnp.isfinite(x)

    def abs(self, x: Tensor) -> Tensor:
        return jnp.abs(x)

    def sqrt(self, x: Tensor) -> Tensor:
        return jnp.sqrt(x)

    def exp(self, x: Tensor) -> Tensor:
        return jnp.exp(x)

    def log(self, x: Tensor) -> Tensor:
        return jnp.log(x)

    def cos(self, x: Tensor) -> Tensor:
        return jnp.cos(x)

    def sum(self, x: Tensor) -> Tensor:
        return jnp.sum(x)

    def max(self, x: Tensor) -> Tensor:
        return jnp.max(x) if x.size else jnp.zeros((), x.dtype)

    def transpose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return jnp.transpose(x, axes)

    def zeros(self, shape: Shape) -> Tensor:
        return jnp.zeros(shape, jnp.float32)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return _pack(list(tensors))

    def unpack(self, vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        return list(_unpack(vector, tuple(shapes)))


@functools.partial(jax.jit, inline=True)
def _narrow(x: Tensor) -> Tensor:
    return flushed_to_float32(x).astype(jnp.float32)


@functools.partial(jax.jit, inline=True)
def _pack(tensors: Sequence[Tensor]) -> Tensor:
    return jnp.concatenate([whole(tensor).ravel() for tensor in tensors])


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _unpack(vector: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    parts = jax.lax.split(vector, [math.prod(shape) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
