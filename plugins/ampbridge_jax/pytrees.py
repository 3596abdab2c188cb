"""Walking pytrees by dotted names, and parting their arrays from what no trace can carry."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from ampbridge.backend import join_names
from ampbridge_jax.state import is_array


def nnx_types(*names: str) -> Any:
    """These classes of Flax NNX, or none if the program has not imported it."""
    nnx = sys.modules.get("flax.nnx")
    return () if nnx is None else tuple(getattr(nnx, name) for name in names)


def path_name(path: Sequence[Any]) -> str:
    return str(jax.tree_util.keystr(tuple(path), simple=True, separator="."))


def children(node: Any) -> list[tuple[str, Any]] | None:
    """A node's children by name, or None for a leaf. The value of an NNX variable has no name of its own."""
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda other: other is not node)
    if len(pairs) == 1 and not pairs[0][0]:
        return None
    return [
        ("" if isinstance(node, nnx_types("Variable")) else path_name(path), child) for path, child in pairs
    ]


def walk(node: Any, name: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Every node with its name and whether it is a leaf. The leaves come in the order of `jax.tree.leaves`."""
    below = children(node)
    yield name, node, below is None
    for key, child in below or ():
        yield from walk(child, join_names(name, key))


class _ByIdentity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


_ARRAY = object()


@jax.tree_util.register_static
class Skeleton:
    """A pytree without its arrays. It can be a static argument or result of `jit`."""

    def __init__(self, structure: Any, rest: Sequence[Any]) -> None:
        self._structure, self._rest = structure, rest
        self._key = structure, *map(_hashable, rest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def filled(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return self._structure.unflatten([next(given) if leaf is _ARRAY else leaf for leaf in self._rest])


def _hashable(leaf: object) -> object:
    return (type(leaf), leaf) if isinstance(leaf, str | bytes | int | float) else _ByIdentity(leaf)


class Parted(NamedTuple):
    arrays: list[Any]
    skeleton: Skeleton

    def joined(self) -> Any:
        return self.skeleton.filled(self.arrays)


def parted(
    tree: Any, is_traced: Callable[[Any], bool] = is_array, is_leaf: Callable[[Any], bool] | None = None
) -> Parted:
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    rest = [_ARRAY if is_traced(leaf) else leaf for leaf in leaves]
    return Parted(
        [leaf for leaf, kept in zip(leaves, rest, strict=True) if kept is _ARRAY], Skeleton(structure, rest)
    )
