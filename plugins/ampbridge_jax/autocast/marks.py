"""Notes that layers leave among the primitives, so that autocast finds them in a jaxpr as it does in a trace."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import jax

from ampbridge.backend import Side, Verdict
from ampbridge_jax.private import primitives

MARK = primitives.marker("ampbridge_mark")
MASK = primitives.mask("ampbridge_mask")


@dataclass(frozen=True, eq=False)
class Enter:
    """A layer is called. A copy of one has no `name`, and is known by its parameter at the path `anchor`."""

    shows_values: ClassVar[bool] = False
    name: str | None = None
    anchor: str = ""
    kind: str | None = None
    verdict: Verdict = None
    layer: object = None
    is_recurrent: bool = False


@dataclass(frozen=True)
class Leave:
    shows_values: ClassVar[bool] = False


@dataclass(frozen=True)
class Show:
    """The operands are the running layer's inputs or outputs."""

    shows_values: ClassVar[bool] = True
    side: Side


Note: TypeAlias = Enter | Leave | Show


def mark_arrays(note: Show, tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree, lambda node: hasattr(node, "get_raw_value") or callable(node))
    # A cell returns one array as its state and as its output, and that array's gradient is rounded once.
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}
    marked = dict(zip(arrays, MARK.bind(*arrays.values(), note=note), strict=True))
    return structure.unflatten([marked.get(id(leaf), leaf) for leaf in leaves])


@contextlib.contextmanager
def entered(note: Enter, *anchor: Any) -> Iterator[None]:
    MARK.bind(*anchor, note=note)
    try:
        yield
    finally:
        MARK.bind(note=Leave())


def float32() -> contextlib.AbstractContextManager[None]:
    """Keep a part of a model or of a loss in float32, as `deny_layers` does for a layer.

    A program sees float32 arrays under autocast, so its own `astype(jnp.float32)` does nothing that autocast could see.

    Returns:
        A context manager. Outside autocast it has no effect.
    """
    return entered(Enter(verdict="deny"))
