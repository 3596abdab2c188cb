"""The step under `jax.jit`, as a pure function of the cells' arrays."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampbridge import SettingError
from ampbridge.backend import StepFunction, StepResult, Tensor
from ampbridge_jax.model import Models
from ampbridge_jax.pytrees import Skeleton, nnx_types, parted
from ampbridge_jax.replicas import home_of, pinned, sharding_of
from ampbridge_jax.state import Box, Slot, holding, is_array


class Cells(NamedTuple):
    """All of a run's cells. A step replaces those that are `moving`, and so can have their memory."""

    moving: Sequence[Slot]
    kept: Sequence[Slot]
    revision: int


def _references(cell: Slot) -> int:
    return sys.getrefcount(cell.get())


_UNSHARED = _references(Box(object()))


def _is_traced(leaf: object) -> bool:
    """Numbers are traced, as `jax.jit` traces them. A flag, a text or any other object is static."""
    return is_array(leaf) or (isinstance(leaf, int | float) and not isinstance(leaf, bool))


class CompiledStep:
    """`cells` lists the state as it is now, and `tracing` is the backend's context for a trace."""

    def __init__(
        self,
        step: StepFunction,
        loss_fn: Callable[..., Any],
        options: Mapping[str, Any],
        models: Models,
        cells: Callable[[], Cells],
        tracing: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._step, self._loss_fn, self._models, self._cells, self._tracing = (
            step,
            loss_fn,
            models,
            cells,
            tracing,
        )
        options = dict(options)
        self._donates = options.pop("donate", True)
        if unknown := options.keys() - {"compiler_options", "keep_unused"}:
            raise SettingError(
                f"The mode jit has the options donate, compiler_options and keep_unused; got {min(unknown)!r}. "
                "Shardings follow those of the model and the batch, and a flag or a text in a batch is static."
            )
        donated = (0,) if self._donates else ()
        self._jitted = jax.jit(self._pure, static_argnums=(5, 6, 7), donate_argnums=donated, **options)
        self._written: dict[int, Slot] = {}
        """The cells beside the moving ones that some trace writes to."""
        self._home: Any = ()

    def _is_own(self, node: object) -> bool:
        return id(node) in self._models.objects

    def _variables(self, batch: Any) -> list[Any]:
        """The NNX variables that come with a batch, such as those of its `Rngs`."""
        leaves = jax.tree.leaves(
            batch, lambda node: self._is_own(node) or isinstance(node, nnx_types("Variable"))
        )
        return [leaf for leaf in leaves if isinstance(leaf, nnx_types("Variable")) and not self._is_own(leaf)]

    def _pure(
        self,
        moving: list[Tensor],
        kept: list[Tensor],
        arrays: list[Tensor],
        weight: Tensor,
        scale: Tensor,
        skeleton: Skeleton,
        settings: Hashable,
        revision: int,
    ) -> tuple[Any, ...]:
        cells, batch = self._cells(), skeleton.filled(arrays)
        shardings = [sharding_of(cell.get()) for cell in cells.moving]
        guests = [(variable, variable.get_raw_value()) for variable in self._variables(batch)]
        with holding([*cells.moving, *cells.kept], [*moving, *kept]), self._tracing() as made:
            fields = parted(
                self._step(self._loss_fn, batch, weight, scale), lambda x: isinstance(x, jax.Array)
            )
            moved = [
                pinned(*pair) for pair in zip((cell.get() for cell in cells.moving), shardings, strict=True)
            ]
            others = [
                cell for cell, old in zip(cells.kept, kept, strict=True) if cell.get() is not old
            ] + made
            self._written |= {id(cell): cell for cell in others}
            written = {id(cell): cell.get() for cell in others}
        changed = {p: v.get_raw_value() for p, (v, old) in enumerate(guests) if v.get_raw_value() is not old}
        return fields, moved, written, changed

    def __call__(self, batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
        cells, (arrays, skeleton) = self._cells(), parted(batch, _is_traced, self._is_own)
        if (home := home_of(arrays)) != self._home:
            _settle([*cells.moving, *cells.kept], home)
            self._home = home
        # Donation would delete an array that the user still holds, as in a clone of the model. That one is copied.
        moving = [
            jnp.copy(cell.get()) if self._donates and _references(cell) > _UNSHARED else cell.get()
            for cell in cells.moving
        ]
        kept, static = [cell.get() for cell in cells.kept], (skeleton, self._models.settings, cells.revision)
        fields, moved, written, changed = self._jitted(moving, kept, arrays, weight, scale, *static)
        for cell, array in zip(cells.moving, moved, strict=True):
            cell.put(array)
        for key, array in written.items():
            self._written[key].put(array)
        for place, variable in enumerate(self._variables(batch) if changed else ()):
            variable.set_raw_value(changed.get(place, variable.get_raw_value()))
        result: StepResult = fields.joined()
        return result


def _settle(cells: Sequence[Slot], batchs_home: Any) -> None:
    """Give the state the types and the devices that it will have after a step, or the next would be compiled again."""
    home = home_of(cell.get() for cell in cells) or batchs_home
    if isinstance(batchs_home, jax.sharding.NamedSharding) and not isinstance(
        home, jax.sharding.NamedSharding
    ):
        home = batchs_home
    for cell in cells:
        array = cell.get()
        array = array.astype(array.dtype) if getattr(array, "weak_type", False) else jnp.asarray(array)
        is_home = home is None or (array.committed and type(array.sharding) is type(home))
        cell.put(array if is_home else jax.device_put(array, home))
