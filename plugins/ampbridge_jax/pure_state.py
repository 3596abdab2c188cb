"""The state of a `Functional` as a pytree, and the run whose cells borrow its arrays."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ampbridge import MixedPrecision, SettingError
from ampbridge.backend import Tensor
from ampbridge_jax.backend import JaxBackend
from ampbridge_jax.replicas import sharding_of
from ampbridge_jax.state import holding, is_key
from ampbridge_jax.trees import Tree
from ampbridge_jax.undo import surely


class Run:
    """A `MixedPrecision` whose cells are empty between calls. Each call lends it the arrays of one state."""

    def __init__(self, owner: object, tree: Tree, amp: MixedPrecision, optimizers: Sequence[Any]) -> None:
        self.owner, self.tree, self.amp, self.optimizers = owner, tree, amp, optimizers
        backend = amp.model_state.backend
        assert isinstance(backend, JaxBackend)
        self.backend, self.cells, self._lock = backend, backend.all_cells(), threading.RLock()
        self.types = {key: (cell.get().shape, cell.get().dtype) for key, cell in self.cells.items()}
        self.has_model_state = tree.model_state is not None
        backend.may_change = False
        self._identity = owner, tuple(self.types.items()), backend.models.settings

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Run) and other._identity == self._identity)

    def __hash__(self) -> int:
        return hash(self.owner)

    def arrays(self) -> dict[str, Tensor]:
        return {key: cell.get() for key, cell in self.cells.items()}

    def empty(self) -> None:
        for cell, (shape, dtype) in zip(self.cells.values(), self.types.values(), strict=True):
            cell.put(
                jax.ShapeDtypeStruct(shape, dtype)
                if is_key(dtype)
                else np.broadcast_to(np.zeros((), dtype), shape)
            )

    @contextlib.contextmanager
    def lent(self, arrays: Mapping[str, Tensor]) -> Iterator[None]:
        for key, (shape, dtype) in self.types.items():
            if (found := (np.shape(arrays[key]), getattr(arrays[key], "dtype", None))) != (shape, dtype):
                raise SettingError(
                    f"The state's {key!r} is {found[1]} of shape {found[0]}, and init made it {dtype} of shape "
                    f"{shape}. To train a changed model, call init again. For a stack of states, use jax.vmap."
                )
        with (
            surely(self._lock),
            holding(list(self.cells.values()), [jnp.asarray(arrays[key]) for key in self.cells]),
        ):
            yield


@dataclass(frozen=True)
class Static:
    run: Run
    shardings: Mapping[str, Any] = field(compare=False)
    """Those that the arrays had when they were last concrete. A tracer does not tell its own."""


@jax.tree_util.register_pytree_with_keys_class
class State:
    """All that a `Functional` carries from step to step, as a pytree of arrays. `Functional.init` makes the first.

    Args:
        arrays: The weights, the model's state, the optimizer's state, the loss scale and the counters, by name.
        static: What the arrays mean.
    """

    def __init__(self, arrays: Mapping[str, Tensor], static: Static) -> None:
        self.arrays, self._static = arrays, static

    def _shardings(self) -> Mapping[str, Any]:
        first = next(iter(self.arrays.values()))
        if isinstance(first, jax.core.Tracer):
            return self._static.shardings
        return {key: sharding_of(array) for key, array in self.arrays.items()} if sharding_of(first) else {}

    def tree_flatten(self) -> tuple[list[Tensor], Static]:
        """Return the arrays, and the static rest."""
        run, shardings = self._static.run, self._shardings()
        static = Static(run, shardings) if shardings else self._static
        return list(map(self.arrays.__getitem__, run.cells)), static

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Tensor]], Static]:
        """Return the arrays after their names, and the static rest."""
        arrays, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.DictKey, static.run.cells), arrays, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Static, arrays: Sequence[Tensor]) -> "State":
        """Return the state that has these `arrays` and this `static` rest."""
        return cls(dict(zip(static.run.cells, arrays, strict=True)), static)

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        return State(copy.deepcopy(dict(self.arrays), memo), self._static)

    def __copy__(self) -> "State":
        return State(dict(self.arrays), self._static)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A State belongs to its Functional, so it cannot be pickled. Use amp.save(state, path), or pickle "
            "jax.tree.leaves(state), and unflatten them into the structure of a state from init."
        )

    def __repr__(self) -> str:
        return f"State({len(self._static.run.backend.weights)} weights, {len(self.arrays)} arrays)"
