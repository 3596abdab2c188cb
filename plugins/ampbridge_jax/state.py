"""Cells. Each is a Python place that holds an array, or a tracer while a step is traced."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampbridge.backend import Array, Cell, Shape, Tensor
from ampbridge_jax.autocast.values import HALVES
from ampbridge_jax.private.tracing import concrete
from ampbridge_jax.replicas import placed_like
from ampbridge_jax.undo import undone_by


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


@functools.cache
def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


@functools.cache
def _name(dtype: Any) -> str:
    return "uint32" if is_key(dtype) else str(dtype.name)


def to_numpy(tensor: Any) -> Array | None:
    value = concrete(tensor)
    if value is None:
        return None
    array = np.asarray(jax.random.key_data(value) if is_key(getattr(value, "dtype", bool)) else value)
    return array.astype(np.float32 if array.dtype in HALVES else array.dtype)


class Slot(Cell):
    """The core sees a random key as its uint32 words. `get` and `put` deal in the array as the model has it."""

    @abstractmethod
    def get(self) -> Any: ...

    @abstractmethod
    def put(self, array: Any) -> None: ...

    @property
    def place(self) -> Hashable:
        """The same for two cells of one variable."""
        return id(self)

    @property
    def shape(self) -> Shape:
        array = self.get()
        return tuple((jax.eval_shape(jax.random.key_data, array) if is_key(array.dtype) else array).shape)

    @property
    def dtype(self) -> str:
        return _name(self.get().dtype)

    def read(self) -> Tensor:
        array = self.get()
        return jax.random.key_data(array) if is_key(array.dtype) else jnp.asarray(array)

    def write(self, value: Tensor) -> None:
        old = self.get()
        if is_key(old.dtype):
            value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(old))
        elif value.dtype != old.dtype or getattr(value, "weak_type", False):
            value = value.astype(old.dtype)
        self.put(placed_like(value, old))

    def numpy(self) -> Array:
        array = to_numpy(self.get())
        assert array is not None
        return array

    def load(self, value: Array) -> None:
        old = self.get()
        with np.errstate(over="ignore"):  # A copy, since on a CPU JAX would share the caller's memory.
            self.write(np.array(value, np.uint32 if is_key(old.dtype) else old.dtype))


class Box(Slot):
    """State of the run's own."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def get(self) -> Any:
        return self._array

    def put(self, array: Any) -> None:
        self._array = array


@contextlib.contextmanager
def holding(cells: Sequence[Slot], arrays: Sequence[Any]) -> Iterator[None]:
    """A context in which the cells hold these arrays. Whatever happens, they get their own back."""
    before = [cell.get() for cell in cells]

    def give(given: Sequence[Any]) -> None:
        for cell, array in zip(cells, given, strict=True):
            cell.put(array)

    with undone_by(lambda: give(before)):
        give(arrays)
        yield
