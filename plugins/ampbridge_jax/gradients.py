"""The forward pass as a function of the weights, and its pullback."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ampbridge import AmpWarning, SettingError
from ampbridge.backend import Casting, Tensor, Weight
from ampbridge_jax.autocast.blocks import THREAD, Blocks, stored_as
from ampbridge_jax.autocast.context import Block
from ampbridge_jax.autocast.values import FLOAT32, FLOAT64, FLOATS, Parameter, cast
from ampbridge_jax.inventory import Inventory
from ampbridge_jax.model import Models, inventories_of, slot
from ampbridge_jax.private import tracing
from ampbridge_jax.pytrees import nnx_types, parted
from ampbridge_jax.state import Slot, holding
from ampbridge_jax.undo import surely

_FLOAT32_TRACE = (
    "This model cannot be traced in float64 ({}), so under `exact` it is traced in float32 and computed in float64. "
    "Its constants then have only float32's digits, and its last bits may differ from another framework's."
)


class Tape(NamedTuple):
    """`used` is filled by the pullback, with the places among the `weights` of those that the loss depends on."""

    weights: Sequence[Weight]
    pullback: Callable[[Tensor], tuple[list[Tensor]]]
    used: set[int]

    def gradients(self, scale: Tensor) -> dict[Weight, Tensor]:
        (found,) = self.pullback(scale)
        return {self.weights[place]: found[place] for place in self.used}


def _noting_use(arrays: list[Tensor], used: set[int]) -> list[Tensor]:
    """JAX gives an unused weight zeros. Inside the backward pass they are still symbolic."""

    def backward(_: None, gradients: Sequence[Any]) -> tuple[list[Any]]:
        used.update(place for place, g in enumerate(gradients) if type(g) is not SymbolicZero)
        return (list(gradients),)

    identity = jax.custom_vjp(lambda arrays: arrays)
    identity.defvjp(lambda arrays: ([x.value for x in arrays], None), backward, symbolic_zeros=True)
    return list(identity(arrays))


def is_nnx_object(node: object) -> bool:
    return isinstance(node, nnx_types("Pytree", "Variable"))


class ForwardPass:
    """One call of a loss function. What it writes to the models leaves the trace among its results."""

    def __init__(
        self, models: Models, blocks: Blocks, casting: Casting, batch: tuple[Any, ...], *, has_x64: bool
    ) -> None:
        """`has_x64` says whether the user has turned 64-bit types on for themselves."""
        self._models, self._blocks, self._casting, self._has_x64 = models, blocks, casting, has_x64
        # A jitted function that closes over the model must not come from a cache with other weights in it.
        self._cache_key = "an eager step" if tracing.is_eager() else object()
        self._batch = parted(batch, is_leaf=is_nnx_object)
        guests = [leaf for leaf in jax.tree.leaves(batch, is_nnx_object) if is_nnx_object(leaf)]
        self._guests = inventories_of(guests)[0] if guests else Inventory()
        """The NNX objects in the batch, such as its `Rngs`."""
        own = {slot(w.stored).place: slot(w.stored) for w in models.weights}
        own |= {slot(b.cell).place: slot(b.cell) for b in models.buffers}
        others = [*(slot(b.cell) for b in self._guests.buffers), *(p.cell for p in self._guests.parameters)]
        self._cells: list[Slot] = [*own.values(), *(cell for cell in others if cell.place not in own)]

    def run(
        self, loss_fn: Callable[..., tuple[Tensor, Any]], moving: Collection[Weight], *, unrounded: bool
    ) -> tuple[Tensor, Any, Tape]:
        if not self._casting.exact:
            return self._run(loss_fn, moving, unrounded)
        masks = THREAD.masks
        start = None if masks is None else masks.position
        with jax.enable_x64(True):
            try:
                return self._run(loss_fn, moving, unrounded)
            except (
                TypeError
            ) as error:  # A loop or a branch that wants float32 on one side, and is given float64.
                if not self._blocks.shows_float64 or "float64" not in str(error):
                    raise
                cause = str(error).partition("\n")[0]
            if masks is not None and start is not None:
                masks.position = start
            self._blocks.shows_float64 = False
            try:
                result = self._run(loss_fn, moving, unrounded)
            except BaseException:
                self._blocks.shows_float64 = True
                raise
        warnings.warn(_FLOAT32_TRACE.format(cause), AmpWarning, stacklevel=2)
        return result

    def _run(
        self, loss_fn: Callable[..., tuple[Tensor, Any]], moving: Collection[Weight], unrounded: bool
    ) -> tuple[Tensor, Any, Tape]:
        stored = {w: slot(w.stored).read() for w in self._models.weights}
        stored = {w: cast(x, FLOAT32) if unrounded and w.trainable else x for w, x in stored.items()}
        used, skeletons = set[int](), []

        def function(arrays: list[Tensor]) -> tuple[Tensor, Any]:
            given = stored | dict(zip(moving, _noting_use(arrays, used), strict=True))
            (loss, extras), written = self._call(loss_fn, given, unrounded)
            results = parted((loss, extras), lambda leaf: isinstance(leaf, jax.Array))
            skeletons.append(results.skeleton)
            is_loss = isinstance(loss, jax.Array) and loss.size == 1 and loss.dtype in FLOATS
            return cast(loss, FLOAT32).reshape(()) if is_loss else jnp.float32(0), (results.arrays, written)

        _, pullback, (arrays, written) = jax.vjp(function, [stored[w] for w in moving], has_aux=True)
        for place, array in written.items():
            self._require_same_kind(self._cells[place], array)
        for place, array in written.items():
            cell = self._cells[place]
            array = stored_as(array, cell.get().dtype)
            cell.write(array) if array.dtype in FLOATS else cell.put(_like(array, cell.get()))
        loss, extras = skeletons[0].filled(arrays)
        return loss, jax.tree.map(self._for_user, extras), Tape(list(moving), pullback, used)

    def _require_same_kind(self, cell: Slot, array: Tensor) -> None:
        """A cell keeps its type, and an integer would drop the fraction."""
        if array.dtype in FLOATS and not jnp.issubdtype(dtype := cell.get().dtype, jnp.inexact):
            buffers = [*self._models.buffers, *self._guests.buffers]
            name = next(buffer.name for buffer in buffers if slot(buffer.cell).place == cell.place)
            raise SettingError(
                f"The forward pass wrote floating-point numbers to {name!r}, which is {dtype}. A step keeps each "
                "type, so start it as a float, such as jnp.asarray(0.0)."
            )

    def _for_user(self, leaf: Any) -> Any:
        is_wide = (
            isinstance(leaf, jax.Array) and not self._has_x64 and leaf.dtype in (FLOAT64, np.dtype("int64"))
        )
        return leaf.astype(leaf.dtype.name.replace("64", "32")) if is_wide else leaf

    def _input(self, block: Block, array: Any) -> Tensor:
        """A batch holds what JAX would make of it under the user's own settings, and `exact` shows that in float64."""
        array = jnp.asarray(array)
        if array.dtype == FLOAT64 and not self._has_x64 and not array.weak_type:
            array = array.astype(FLOAT32)
        return cast(array, FLOAT64) if block.shows_float64 and array.dtype == FLOAT32 else array

    def _call(
        self, loss_fn: Callable[..., Any], weights: dict[Weight, Tensor], unrounded: bool
    ) -> tuple[Any, dict[int, Tensor]]:
        models, blocks, cells = self._models, self._blocks, self._cells
        with blocks.opened(self._casting, is_step=True) as block, contextlib.ExitStack() as stack:
            with block.aside():
                batch = self._batch.skeleton.filled(
                    [self._input(block, array) for array in self._batch.arrays]
                )
                shown = [
                    block.show(
                        blocks.value_of(block, w, x),
                        FLOAT32 if unrounded and w.trainable else models.own_types[w],
                    )
                    for w, x in weights.items()
                ]
                shown += [self._input(block, cell.get()) for cell in cells[len(shown) :]]
            stack.enter_context(holding(cells, shown))
            blocks.mark_buffers(block)
            stack.enter_context(surely(jax.enable_x64(self._has_x64 or block.shows_float64)))
            with models.forward_pass(), self._guests.forward_pass(), blocks.hooked(block, self._cache_key):
                result = loss_fn(*batch)
            now = [cell.get() for cell in cells]
            tags = [block.behind.get(array).tag for array in now]
        # NNX's transforms put views of a model's parameters back into it.
        views = {
            p for p, w in enumerate(weights) if isinstance(tag := tags[p], Parameter) and tag.name == w.name
        }
        return result, {p: x for p, x in enumerate(now) if x is not shown[p] and p not in views}


def _like(array: Tensor, old: Tensor) -> Tensor:
    """Under `exact`, 64-bit mode may have widened a counter."""
    return array if array.dtype == old.dtype else array.astype(old.dtype)
