"""Letting a loss function reach a Flax NNX model through a closure.

Private: `Variable._raw_value` and `_var_metadata`, the `_trace_state` by which NNX refuses a write from under another
trace, and the function that names the current one. `nnx.split` and `nnx.merge` are public, but they make copies,
which a closure does not see.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx
from flax.nnx import tracers

from ampbridge_jax.undo import undone_by

BOOKKEEPING = ("_pytree__state", "_pytree__nodes")
"""The attributes that NNX keeps on each object for itself."""

TRACE_NAMER = tracers, "current_jax_trace"


def put(variable: Any, array: Any) -> None:
    object.__setattr__(variable, "_raw_value", array)


def metadata(variable: Any) -> dict[str, Any]:
    """The variable's own dict, not a copy."""
    found: dict[str, Any] = variable._var_metadata
    return found


def current_trace_name() -> Any:
    return tracers.current_jax_trace()


@contextlib.contextmanager
def writable(objects: Sequence[Any]) -> Iterator[None]:
    """A context in which these variables and modules may be written under the current trace."""
    holders = [item if isinstance(item, nnx.Variable) else item._pytree__state for item in objects]
    before, now = [holder._trace_state for holder in holders], tracers.TraceState()

    def give(states: Sequence[Any]) -> None:
        for holder, state in zip(holders, states, strict=True):
            object.__setattr__(holder, "_trace_state", state)

    with undone_by(lambda: give(before)):
        give([now] * len(holders))
        yield


def twin(layer: Any, **attributes: Any) -> Any:
    """A layer that shares this one's variables, and has other `attributes`."""
    other = object.__new__(type(layer))
    vars(other).update(vars(layer), **attributes)
    return other
