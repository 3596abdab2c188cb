"""An optax transformation as the run's optimizer, by itself or inside an `nnx.Optimizer`."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ampbridge import AmpWarning, SettingError
from ampbridge.backend import (
    Array,
    Cell,
    Gradients,
    NativeOptimizer,
    Tensor,
    Weight,
    cells_loader,
)
from ampbridge_jax.autocast.values import FLOAT32, cast
from ampbridge_jax.model import Models, slot
from ampbridge_jax.pytrees import nnx_types, parted, walk
from ampbridge_jax.replicas import home_of, placed_like
from ampbridge_jax.state import Box, Slot, is_array
from ampbridge_jax.trees import Tree
from ampbridge_jax.undo import surely

RATE = "hyperparams.learning_rate"
"""How the name of a learning rate ends in the state of `optax.inject_hyperparams`."""


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx_types("Variable"))


def _template(models: Models, roots: Sequence[Any], chosen: Callable[[Weight], bool], wrt: Any = None) -> Any:
    """The chosen weights in the structure that the user's masks and labels are written for, with names as leaves."""
    names, trees = {slot(w.stored).place: w.name for w in models.weights if chosen(w)}, []
    for root in roots:
        if isinstance(root, Tree):
            part = root.parts["params"]
            leaves = [names.get((id(root.parts), "params", name)) for name in part.arrays]
            trees.append(
                jax.tree.map(
                    lambda x: x if isinstance(x, _Name) else None,
                    part.skeleton.filled([leaf and _Name(leaf) for leaf in leaves]),
                )
            )
        else:
            nnx = sys.modules["flax.nnx"]
            state = nnx.state(root, wrt or (lambda _, variable: id(variable) in names))
            own = {path: node for path, node in nnx.iter_graph(root) if _is_variable(node)}
            trees.append(
                nnx.from_flat_state(
                    {path: _Name(names.get(id(own[path]), "")) for path, _ in nnx.to_flat_state(state)}
                )
            )
    return trees[0] if len(trees) == 1 else trees


def _model_of(optimizer: Any, roots: Sequence[Any]) -> Any:
    """An `nnx.Optimizer` keeps no link to its model. Among several, the shapes of its state tell which it is."""
    nnx, graphs = sys.modules["flax.nnx"], [root for root in roots if not isinstance(root, Tree)]
    if not graphs:
        raise SettingError("An nnx.Optimizer serves an NNX model. Pass its optax transformation instead.")

    def shapes(state: Any) -> dict[str, Any]:
        return {name: jnp.shape(leaf) for name, leaf, is_leaf in walk(state) if is_leaf and leaf is not None}

    def fits(root: Any) -> bool:
        params = nnx.state(root, optimizer.wrt)
        try:
            state = jax.eval_shape(optimizer.tx.init, params)
        except (TypeError, ValueError, KeyError, AttributeError):  # Its masks are for another model.
            return False
        return bool(jax.tree.leaves(params)) and shapes(state) == shapes(optimizer.opt_state)

    found = graphs if len(graphs) == 1 else list(filter(fits, graphs))
    if len(found) != 1:
        raise SettingError(
            f"The state of this nnx.Optimizer fits {len(found)} of the models, so it is not clear which it trains. "
            "Put them in one module, and give each optimizer its part of that, as in "
            "nnx.Optimizer(both, tx, wrt=nnx.All(nnx.Param, nnx.PathContains('critic')))."
        )
    return found[0]


class _Name(str):
    """A leaf of a template."""


class OptaxOptimizer(NativeOptimizer):
    """`earlier` is its adapter from before the models changed, and `last_loss` gives the micro-batch's loss."""

    kind = "optax.GradientTransformation"

    def __init__(
        self,
        optimizer: Any,
        models: Models,
        earlier: "OptaxOptimizer | None",
        last_loss: Callable[[], Tensor] | None,
        has_x64: bool,
    ) -> None:
        self._owner = optimizer if isinstance(optimizer, nnx_types("Optimizer")) else None
        self._transformation = optimizer if self._owner is None else optimizer.tx
        self._last_loss, self._has_x64 = last_loss, has_x64
        self._by_name = {weight.name: weight for weight in models.weights}
        if self._owner is None:
            self._template = _template(models, models.roots, lambda weight: weight.trainable)
        else:
            self._root: Any = _model_of(optimizer, models.roots) if earlier is None else earlier._root
            self._template = _template(models, [self._root], lambda weight: True, optimizer.wrt)
        if "" in (names := jax.tree.leaves(self._template)):
            raise SettingError(
                "The optimizer's `wrt` selects a variable that is not a floating-point nnx.Param."
            )
        self._members = [self._by_name[name] for name in names]
        self.weights = [weight for weight in models.weights if weight.trainable and weight.name in set(names)]
        with self._as_user():
            self._start(earlier)
            self._keywords = self._needed_keywords()

    # Set-up

    def _as_user(self) -> contextlib.AbstractContextManager[Any]:
        """64-bit mode would change optax's results."""
        return surely(jax.enable_x64(self._has_x64))

    def _tree(self, value_of: Callable[[Weight], Any]) -> Any:
        return jax.tree.map(lambda name: value_of(self._by_name[name]), self._template)

    def _fresh(self, value_of: Callable[[Weight], Any] = lambda weight: _value(weight)) -> Any:
        try:
            return self._transformation.init(self._tree(value_of))
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise SettingError(
                f"The optax transformation cannot be set up for these weights: {error}"
            ) from error

    def _start(self, earlier: "OptaxOptimizer | None") -> None:
        fresh = self._fresh()
        self._skeleton, arrays = parted(fresh).skeleton, _arrays_by_name(fresh)
        home = home_of(_value(weight) for weight in self._members)
        paths = {path: self._by_name[name] for path, name, is_leaf in walk(self._template) if is_leaf}
        self._holders = {name: _holder(name, paths) for name in arrays}
        """The weight that each array of the state belongs to, if any."""
        self._cells: dict[str, Slot] = {
            name: Box(_at_home(x, home, self._holders[name])) for name, x in arrays.items()
        }
        self._replacement: Any = None
        if earlier is not None:
            for name, old in earlier._cells.items():
                if name in arrays and old.get().shape == arrays[name].shape:
                    self._cells[name] = Box(old.get())
        if self._owner is not None:
            self._share_with_owner(fresh, is_first=earlier is None)

    def _share_with_owner(self, fresh: Any, *, is_first: bool) -> None:
        """The `nnx.Optimizer`'s own variables hold the state, so that the user can read and set it there."""
        from ampbridge_jax.graphs import VariableSlot

        assert self._owner is not None
        state = self._owner.opt_state
        if not is_first:
            variable = sys.modules["flax.nnx"].OptArray
            state = self._replacement = self._skeleton.filled(
                [variable(c.get()) for c in self._cells.values()]
            )
        own = {name: VariableSlot(node) for name, node, _ in walk(state) if _is_variable(node)}
        if {name: cell.get().shape for name, cell in own.items()} != {
            n: c.get().shape for n, c in self._cells.items()
        }:
            raise SettingError("The nnx.Optimizer was made for another model. Make it from this one.")
        self._types = {name: cell.get().dtype for name, cell in self._cells.items()}
        self._cells = {name: own[name] for name in self._cells} | {"step": VariableSlot(self._owner.step)}

    def install(self) -> None:
        if self._owner is not None and self._replacement is not None:
            self._owner.opt_state = sys.modules["flax.nnx"].data(self._replacement)
        for name, dtype in self._types.items() if self._owner is not None else ():
            self._cells[name].put(
                cast(self._cells[name].get(), dtype)
            )  # A half model's moments are float32 too.

    def _state(self) -> Any:
        return self._skeleton.filled([self._cells[name].get() for name in self._holders])

    def _needed_keywords(self) -> tuple[str, ...]:
        """Try an update on shapes alone. Some transformations, such as `reduce_on_plateau`, need the loss."""
        params, errors = self._tree(_value), []
        for keywords in ({}, {"value": jnp.float32(0)}):
            try:
                jax.eval_shape(
                    lambda p, k: parted(self._transformation.update(p, self._state(), p, **k)).arrays,
                    params,
                    keywords,
                )
            except (TypeError, ValueError) as error:
                errors.append(error)
                continue
            if keywords and self._last_loss is None:
                raise SettingError(
                    "This optax transformation needs the loss, so it cannot follow accumulate above 1."
                )
            return tuple(keywords)
        raise SettingError(
            "This optax transformation needs more than the gradients, the weights and the loss, as a line search "
            f"does, and one scaled backward pass a step cannot give it that: {errors[0]}"
        ) from errors[0]

    # The update

    def rate(self) -> Tensor:
        """optax shows its learning rate only under `inject_hyperparams`."""
        cell = next((cell for name, cell in self._cells.items() if name.endswith(RATE)), None)
        return jnp.float32(jnp.nan) if cell is None else cast(cell.read(), FLOAT32).reshape(())

    def apply(
        self, gradients: Gradients, factor: Tensor | None, gate: Tensor | None, used: Mapping[Weight, Tensor]
    ) -> None:
        found = self._tree(lambda w: gradients[w] if w in gradients else jnp.zeros_like(_value(w)))
        keywords = {name: self._last_loss() for name in self._keywords if self._last_loss is not None}

        def write(cell: Slot, new: Tensor, weight: Weight | None) -> None:
            if weight is None or weight in gradients:
                old = cell.get()
                for flag in (gate, used.get(weight) if weight else None):
                    new = new if flag is None else jnp.where(flag, new, old)
                cell.put(
                    placed_like(jnp.asarray(new).astype(old.dtype) if new.dtype != old.dtype else new, old)
                )

        with self._as_user():
            changes, state = self._transformation.update(found, self._state(), self._tree(_value), **keywords)
            for weight, change in zip(self._members, jax.tree.leaves(changes), strict=True):
                new = _value(weight) + (change if factor is None else change * factor)
                write(slot(weight.master or weight.stored), new, weight)
            for (name, holder), array in zip(self._holders.items(), parted(state).arrays, strict=True):
                write(self._cells[name], array, holder)
            if self._owner is not None:
                write(self._cells["step"], self._cells["step"].get() + 1, None)

    # Checkpoints

    def state_cells(self) -> Mapping[str, Cell]:
        return self._cells

    def state(self) -> tuple[dict[str, Array], Any]:
        return {name: cell.numpy() for name, cell in self._cells.items()}, {}

    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        return cells_loader(self._cells, arrays, "optimizer state")

    def first_state(self, weights: Mapping[Weight, Array | None]) -> dict[str, Array]:
        if self._owner is not None or not weights:  # An nnx.Optimizer has state for frozen weights too.
            return {}
        with self._as_user():
            fresh = self._fresh(lambda w: _value(w) if weights.get(w) is None else jnp.asarray(weights[w]))
        return {
            name: Box(x).numpy()
            for name, x in _arrays_by_name(fresh).items()
            if self._holders[name] in weights
        }


def _value(weight: Weight) -> Tensor:
    return cast((weight.master or weight.stored).read(), FLOAT32)


def _arrays_by_name(state: Any) -> dict[str, Tensor]:
    return {name: jnp.asarray(leaf) for name, leaf, is_leaf in walk(state) if is_leaf and is_array(leaf)}


def _at_home(array: Tensor, home: Any, holder: Weight | None) -> Tensor:
    """A copy, since a transformation may keep the very weights in its state, and each array may be donated once."""
    array = jnp.array(array, array.dtype)
    if holder is not None and array.shape == holder.stored.shape:
        return placed_like(array, slot(holder.stored).get())
    return array if home is None or array.committed else jax.device_put(array, home)


def _holder(name: str, paths: Mapping[str, Weight]) -> Weight | None:
    """A state has copies of the weights' tree, so its names end in theirs. The longest such ending counts."""
    steps = name.split(".")
    return next(filter(None, (paths.get(".".join(steps[start:])) for start in range(1, len(steps)))), None)


def warn_of_overlap() -> None:
    warnings.warn(
        "Two of the optimizers each cover the same weights, since a bare optax transformation covers all of them. To "
        "give each its own network, use nnx.Optimizer with `wrt`, or optimizers from ampbridge.optim with `params`.",
        AmpWarning,
        stacklevel=2,
    )


def refuse_scheduler(scheduler: object) -> None:
    if scheduler is not None:
        raise SettingError(
            f"scheduler must be a schedule from ampbridge.optim; got a {type(scheduler).__name__}. Give an optax "
            "schedule to the transformation itself, as its learning_rate."
        )
