"""Following JAX's own sharding. An array on a mesh is one array, so the step needs no `Replicas`."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ampbridge.backend import Tensor
from ampbridge_jax.undo import surely


def is_on_mesh(array: Any) -> bool:
    return isinstance(array, jax.Array) and not jax.typeof(array).sharding.mesh.empty


def _is_concrete(array: Any) -> bool:
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)


def whole(array: Tensor) -> Tensor:
    """The array with no explicit axis in its type, which joining it to others needs."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else array


def home_of(arrays: Iterable[Any]) -> Any:
    """The sharding that puts a whole copy wherever these arrays are bound to be, or None if they are free to move."""
    home = None
    for array in arrays:
        if _is_concrete(array) and array.committed:
            if isinstance(array.sharding, NamedSharding):
                return NamedSharding(array.sharding.mesh, PartitionSpec())
            home = array.sharding
    return home


def meshed(arrays: Iterable[Any]) -> AbstractContextManager[Any]:
    """A context with the explicit mesh of these arrays set, without which JAX cannot take an eager derivative."""
    mesh = getattr(home_of(arrays), "mesh", None)
    is_needed = mesh is not None and mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
    return surely(jax.set_mesh(mesh)) if is_needed else nullcontext()


def settled(arrays: Sequence[Any], batchs_home: Any = None) -> list[Tensor]:
    """A state with the types and the devices that it will have after a step, or the next would be compiled again."""
    home = home_of(arrays) or batchs_home
    if isinstance(batchs_home, NamedSharding) and not isinstance(home, NamedSharding):
        home = batchs_home

    def one(array: Any) -> Tensor:
        array = array.astype(array.dtype) if getattr(array, "weak_type", False) else jax.numpy.asarray(array)
        if (
            home is None
            or not _is_concrete(array)
            or (array.committed and type(array.sharding) is type(home))
        ):
            return array
        return jax.device_put(array, home)

    return list(map(one, arrays))


def placed_like(new: Any, old: Any) -> Tensor:
    """`new`, which may be a NumPy array, on the devices of `old`. In a trace only explicit axes can be followed."""
    if _is_concrete(old) and not isinstance(new, jax.core.Tracer):
        is_there = isinstance(new, jax.Array) and new.sharding == old.sharding
        return new if is_there and new.committed >= old.committed else _put(new, old)
    wanted = jax.typeof(old).sharding if is_on_mesh(old) else None
    is_typed_so = wanted is None or tuple(jax.typeof(new).sharding.spec) == tuple(wanted.spec)
    return jax.numpy.asarray(new) if is_typed_so else jax.sharding.reshard(new, wanted)


def _put(new: Any, old: Any) -> Tensor:
    return jax.device_put(new, old.sharding if old.committed else None)


def sharding_of(array: Any) -> Any:
    """The sharding of an array on a mesh, if XLA is free to choose another for what is computed from it."""
    sharding = array.sharding if _is_concrete(array) else None
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.auto_axes else None


def pinned(array: Tensor, sharding: Any) -> Tensor:
    """Traced. Shard a step's result as its input was, or the next step would be compiled again."""
    if sharding is None or not isinstance(array, jax.core.Tracer) or not is_on_mesh(array):
        return array
    mesh = sharding.mesh
    kept = [tuple(n for n in jax.tree.leaves(axes) if n in mesh.auto_axes) or None for axes in sharding.spec]
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*kept)))
