"""The step under `jax.jit`, as a pure function of the cells' arrays."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from ampbridge import SettingError
from ampbridge.backend import StepFunction, StepResult, Tensor
from ampbridge_jax.model import Models
from ampbridge_jax.pytrees import Skeleton, nnx_types, parted
from ampbridge_jax.replicas import home_of, pinned, settled, sharding_of
from ampbridge_jax.state import Box, Slot, holding, is_array


class Cells(NamedTuple):
    """All of a run's cells. A step replaces those that are `moving`, and so can have their memory."""

    moving: Sequence[Slot]
    kept: Sequence[Slot]
    revision: int


def _with_references(cells: Sequence[Slot]) -> tuple[list[Tensor], list[int]]:
    arrays = [cell.get() for cell in cells]
    return arrays, list(map(sys.getrefcount, arrays))


(_UNSHARED,) = _with_references([Box(object())])[1]


def _copy(array: Tensor) -> Tensor:
    return jax.device_put(array, array.sharding if array.committed else None, may_alias=False)


def _donatable(cells: Sequence[Slot]) -> list[Tensor]:
    """Donation would delete an array that the user still holds, as in a clone of the model. That one is copied."""
    arrays, counts = _with_references(cells)
    if max(counts) <= _UNSHARED:
        return arrays
    return [_copy(x) if count > _UNSHARED else x for x, count in zip(arrays, counts, strict=True)]


def _is_traced(leaf: object) -> bool:
    """Numbers are traced, as `jax.jit` traces them. A flag, a text or any other object is static."""
    return is_array(leaf) or (isinstance(leaf, int | float) and not isinstance(leaf, bool))


def _settle(cells: Sequence[Slot], batchs_home: Any) -> None:
    for cell, array in zip(cells, settled([cell.get() for cell in cells], batchs_home), strict=True):
        cell.put(array)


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
        self._one: Tensor = None
        """It stands for no `weight`, so that one program serves all."""
        self._shardings: list[Any] = []
        self._layouts, self._may_be_sharded = 0, jax.device_count() > 1
        self._variants: dict[Hashable, int] = {}
        self._latest: tuple[Hashable, int] = None, 0

    def _variant(self) -> int:
        """A number for the models' settings. To hash those on each call would take longer than a small step."""
        if (settings := self._models.settings) is not self._latest[0]:
            self._latest = settings, self._variants.setdefault(settings, len(self._variants))
        return self._latest[1]

    def _layout(self, moving: Sequence[Tensor]) -> int:
        """How often the state has been sharded anew. A trace pins the shardings, and JAX does not know that."""
        now, before = [array.sharding for array in moving if self._may_be_sharded], self._shardings
        if now != before:
            rows = zip(now, before, moving, strict=False)
            self._layouts += not all(new.is_equivalent_to(old, array.ndim) for new, old, array in rows)
            self._shardings = now
        return self._layouts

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
        variant: tuple[int, int],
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

    def _arguments(
        self, cells: Cells, batch: tuple[Any, ...], weight: Tensor, scale: Tensor
    ) -> tuple[Any, ...]:
        arrays, skeleton = parted(batch, _is_traced, self._is_own)
        if (home := home_of(arrays)) != self._home:
            _settle([*cells.moving, *cells.kept], home)
            self._home, self._one = home, jax.device_put(np.float32(1))
            # What came from `jax.device_put` may share its memory with an array of the user's, and no count shows that.
            for cell in cells.moving if self._donates else ():
                cell.put(_copy(cell.get()))
        moving = _donatable(cells.moving) if self._donates else [cell.get() for cell in cells.moving]
        kept = [cell.get() for cell in cells.kept]
        static = skeleton, (self._variant(), self._layout(moving)), cells.revision
        return moving, kept, arrays, self._one if weight is None else weight, scale, *static

    def lower(self, batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> Any:
        """The program that a call would run, as JAX's `Lowered`."""
        return self._jitted.lower(*self._arguments(self._cells(), batch, weight, scale))

    def __call__(self, batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
        cells = self._cells()
        fields, moved, written, changed = self._jitted(*self._arguments(cells, batch, weight, scale))
        for cell, array in zip(cells.moving, moved, strict=True):
            cell.put(array)
        for key, array in written.items():
            self._written[key].put(array)
        for place, variable in enumerate(self._variables(batch) if changed else ()):
            variable.set_raw_value(changed.get(place, variable.get_raw_value()))
        result: StepResult = fields.joined()
        return result
