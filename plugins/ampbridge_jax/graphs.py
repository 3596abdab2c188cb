"""Listing a Flax NNX model."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ampbridge import AmpError, SettingError
from ampbridge.backend import Buffer, LayerRecord, join_names, refusals
from ampbridge_jax.inventory import Found, Inventory
from ampbridge_jax.private import nnx as private
from ampbridge_jax.pytrees import children
from ampbridge_jax.state import Slot, is_array, is_key
from ampbridge_jax.undo import undone_by


class VariableSlot(Slot):
    def __init__(self, variable: Any) -> None:
        self.variable = variable

    def get(self) -> Any:
        value = self.variable.get_raw_value()
        return value if hasattr(value, "dtype") else jnp.asarray(value)

    def put(self, array: Any) -> None:
        private.put(self.variable, array)

    @property
    def place(self) -> Hashable:
        return id(self.variable)


class _AttributeSlot(Slot):
    """An array that a module holds without a variable around it."""

    def __init__(self, module: Any, name: str) -> None:
        self._attributes, self._name = vars(module), name

    def get(self) -> Any:
        return self._attributes[self._name]

    def put(self, array: Any) -> None:
        self._attributes[self._name] = array

    @property
    def place(self) -> Hashable:
        return id(self._attributes), self._name


class _Graph:
    """A walk in the order in which the attributes were set. NNX's own sorts them."""

    def __init__(self, roots: Sequence[tuple[str, Any]]) -> None:
        self.roots, self.found = roots, Inventory()
        self.modules: dict[int, tuple[Any, list[str]]] = {}
        self.variables: dict[int, Any] = {}
        self.containers: list[Any] = []
        self.arrays: set[Hashable] = set()
        for name, root in roots:
            self._visit(root, name, LayerRecord([name], type(root)))

    def _visit(self, node: Any, name: str, layer: LayerRecord) -> None:
        if isinstance(node, nnx.Variable):
            if id(node) not in self.variables:
                self.variables[id(node)] = node
                self._add_variable(node, name, layer)
        elif isinstance(node, nnx.Pytree):
            self._visit_module(node, name, layer)
        else:
            self.containers += [node] if isinstance(node, list | dict) else []
            for key, child in children(node) or ():
                self._visit(child, join_names(name, key), layer)

    def _visit_module(self, module: Any, name: str, layer: LayerRecord) -> None:
        if id(module) in self.modules:
            self.modules[id(module)][1].append(name)
            return
        self.modules[id(module)] = module, (paths := [name])
        if isinstance(module, nnx.Module):
            self.found.layers.append(layer := LayerRecord(paths, type(module), layer=module))
        for key, value in vars(module).items():
            if isinstance(value, jax.Array):
                cell = _AttributeSlot(module, key)
                self.arrays.add(cell.place)
                self.found.buffers.append(Buffer(join_names(name, key), cell, undo=False))
            elif key not in private.BOOKKEEPING:
                self._visit(value, join_names(name, key), layer)

    def _add_variable(self, variable: Any, name: str, layer: LayerRecord) -> None:
        value, cell = variable.get_raw_value(), VariableSlot(variable)
        if isinstance(variable, nnx.Intermediate) or value is None:
            return
        if isinstance(value, jax.ShapeDtypeStruct):
            raise refusals.not_built(
                name, "It comes from nnx.eval_shape; load or initialise its state first."
            )
        if not (is_array(value) or isinstance(value, int | float)) or isinstance(value, jax.Ref):
            raise SettingError(
                f"The variable {name!r} holds a {type(value).__name__}. Give each array a variable of its own, "
                "made without ref=True or hijax=True."
            )
        dtype = cell.get().dtype
        if isinstance(variable, nnx.Param) and jnp.issubdtype(dtype, jnp.inexact):
            trainable = bool(private.metadata(variable).get("trainable", True))
            self.found.parameters.append(Found(name, cell, layer, trainable))
        else:
            is_random, is_frozen = (
                isinstance(variable, nnx.RngState) or is_key(dtype),
                isinstance(variable, nnx.Param),
            )
            self.found.buffers.append(Buffer(name, cell, not (is_random or is_frozen), is_random, is_frozen))


def inventory(*roots: tuple[str, Any]) -> Inventory:
    """List NNX objects, each of which comes after its name."""
    graph = _Graph(roots)
    found, modules = graph.found, [module for module, _ in graph.modules.values()]
    found.layer_objects = lambda: {record.paths[0]: record.layer for record in found.layers}
    found.objects = {*graph.modules, *graph.variables}
    found.forward_pass = functools.partial(_forward_pass, graph)
    is_copied = graph.arrays  # A step replaces these, so they are compared by their keys alone.
    holders = [*map(vars, modules), *map(private.metadata, graph.variables.values()), *graph.containers]
    views = [
        _Without(holder, is_copied) if is_copied and isinstance(holder, dict) else _items(holder)
        for holder in holders
    ]
    before = list(itertools.chain.from_iterable(views))

    def is_current() -> bool:
        now = list(itertools.chain.from_iterable(views))
        return len(now) == len(before) and all(map(operator.is_, now, before))

    found.is_current, found.settings = is_current, tuple(_settings(root) for _, root in roots)
    return found


def _items(holder: Any) -> Any:
    return holder.values() if isinstance(holder, dict) else holder


class _Without:
    def __init__(self, attributes: dict[str, Any], places: set[Hashable]) -> None:
        self._attributes = attributes
        self._skipped = {key for key in attributes if (id(attributes), key) in places}

    def __iter__(self) -> Iterator[Any]:
        return (value for key, value in self._attributes.items() if key not in self._skipped)


def _settings(root: Any) -> Hashable:
    definition: Hashable = nnx.graphdef(root)
    try:
        hash(definition)
    except TypeError:  # An attribute such as a list of sizes. Any change then counts as one to new settings.
        return object()
    return definition


@contextlib.contextmanager
def _forward_pass(graph: _Graph) -> Iterator[None]:
    """What the pass sows is dropped after it. Any other array that it leaves on a module would be a dead tracer."""
    modules = {paths[0]: module for module, paths in graph.modules.values()}
    attributes = {name: dict(vars(module)) for name, module in modules.items()}
    held = {b.cell.place for b in graph.found.buffers if isinstance(b.cell, Slot)}
    held |= {found.cell.place for found in graph.found.parameters}
    others = [
        (variable, variable.get_raw_value()) for key, variable in graph.variables.items() if key not in held
    ]

    contents = [(container, container.copy()) for container in graph.containers]

    def put_back() -> None:
        for container, content in contents:
            if _changes(container, content) or len(container) != len(content):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(content)
        for variable, value in others:
            private.put(variable, value)
        for name, module in modules.items():
            own, before = vars(module), attributes[name]
            own.update(
                before | {key: value for key, value in own.items() if _outlives(module, key, value, graph)}
            )
            for key in [
                key for key in own if key not in before and not _outlives(module, key, own[key], graph)
            ]:
                del own[key]

    with undone_by(put_back), private.writable([*modules.values(), *graph.variables.values()]):
        yield
        for name, module in modules.items():
            for key, value in vars(module).items():
                if attributes[name].get(key) is None:
                    _refuse_new(join_names(name, key), value)
        if any(isinstance(item, jax.Array) for pair in contents for item in _changes(*pair)):
            raise AmpError(
                "The forward pass put an array in a plain list or dict of the model's, which a step cannot carry. "
                "Keep it in an nnx.Variable, or return it from the loss function among the extras."
            )
        if not graph.found.is_current() or any(v.get_raw_value() is not value for v, value in others):
            _carry_replacements(graph, held)


def _changes(container: Any, content: Any) -> list[Any]:
    """The items of a list or a dict that are not those of its earlier `content`."""
    pairs = itertools.zip_longest(_items(container), _items(content))
    return [item for item, old in pairs if item is not old]


def _cells(graph: _Graph) -> dict[str, Any]:
    return {p.name: p.cell for p in graph.found.parameters} | {b.name: b.cell for b in graph.found.buffers}


def _carry_replacements(graph: _Graph, held: set[Hashable]) -> None:
    """A new variable in the place of an old one, as `nnx.bridge.ToNNX` makes, counts as a write to the old one."""
    own = _cells(graph)
    for name, cell in _cells(_Graph(graph.roots)).items():
        if cell.place not in held:
            if name not in own or own[name].get().shape != cell.get().shape:
                _refuse_new(name, cell.get())
            else:
                own[name].put(cell.get())


def _has_arrays(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def _outlives(module: Any, key: str, value: Any, graph: _Graph) -> bool:
    """A plain setting that the loss function changes, as `model.train()` does, stays changed."""
    return (id(vars(module)), key) in graph.arrays or isinstance(value, bool | int | float | str)


def _refuse_new(name: str, value: Any) -> None:
    if _has_arrays(value) and not isinstance(value, nnx.Intermediate):
        raise AmpError(
            f"The forward pass gave the model {name!r}, which a step cannot carry. Make it before set-up, as by "
            "running one batch through the model, or return it from the loss function among the extras."
        )
