"""Describing a run's models, each with the module of its library."""

import contextlib
import functools
import importlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ampbridge.backend import Array, Description, Shape, join_names
from ampbridge_jax.layout import linen
from ampbridge_jax.layout.sheet import Sheet
from ampbridge_jax.layout.stacks import Stacks
from ampbridge_jax.model import Models, slot
from ampbridge_jax.pytrees import children, nnx_types
from ampbridge_jax.trees import Part, Tree


class _Node(NamedTuple):
    name: str
    describe: Callable[[Sheet], None]
    usual_rank: tuple[str | None, int] | None = None
    """A tensor of a stock layer, and how many axes it has unless the layer is stacked."""


def library(name: str) -> Any:
    """Its module is imported only if the program uses that library."""
    return importlib.import_module(f"ampbridge_jax.layout.{name}")


def is_equinox(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))


class Layout:
    """The `pieces` of some models, and what is captured of their layers' outputs."""

    def __init__(self, models: Models) -> None:
        shapes = {
            p.source: p.view for p in Description(models.weights, models.buffers, lambda _: None).pieces()
        }
        nodes = list(_nodes(models))
        depths = {node.name: _depth(shapes, *node.usual_rank) for node in nodes if node.usual_rank}
        self._stacks, self._calls = Stacks(shapes, depths), Counter[str]()
        sheet = Sheet(self._stacks.sliced_shapes())
        for node in nodes:
            sheet.found.visit(node.name)
            is_usual = not node.usual_rank or len(sheet.shape(node.usual_rank[0])) in (0, node.usual_rank[1])
            if is_usual and not sheet.is_inner(node.name):
                # If a subclass lacks its stock parent's attributes, its tensors stay undescribed.
                with contextlib.suppress(AttributeError):
                    node.describe(sheet)
        self.pieces, self._outputs = self._stacks.expanded(sheet.pieces()), sheet.outputs

    def captured(self, name: str, value: Array) -> Iterator[tuple[str, Array]]:
        """The `Piece.layer` of a stock layer, and its output with the channels first. A stack's slices take turns."""
        if (output := self._outputs.get(name)) is not None:
            layer, turn = output.layer, self._calls[name]
            self._calls[name] += 1
            if depth := self._stacks.depths.get(name):
                layer = self._stacks.name(name, layer, turn % depth)
            yield layer, output.in_common_layout(value)


def _depth(shapes: Mapping[str, Shape], tensor: str | None, rank: int) -> int | None:
    shape = shapes.get(tensor or "", ())
    return shape[0] if len(shape) == rank + 1 else None


def _nodes(models: Models) -> Iterator[_Node]:
    for place, root in enumerate(models.roots):
        if isinstance(root, Tree):
            prefix = str(place) if len(models.roots) > 1 else ""
            state = _named(root.parts["model_state"], join_names(prefix, "model_state"))
            yield from _tree_nodes(_named(root.parts["params"], prefix), prefix, prefix, state)
    if any(not isinstance(root, Tree) for root in models.roots):
        yield from _nnx_nodes(models)


def _nnx_nodes(models: Models) -> Iterator[_Node]:
    names = {slot(w.stored).place: w.name for w in models.weights}
    names |= {slot(b.cell).place: b.name for b in models.buffers}
    nnx, cells = library("nnx"), set[str]()

    def name_of(variable: Any) -> str | None:
        return names.get(id(variable))

    for name, layer in models.layer_objects().items():
        if isinstance(layer, nnx_types("Module")):
            cells |= {name} if nnx.is_cell(layer) else set()
            usual = None
            with contextlib.suppress(AttributeError):
                usual = None if name.rpartition(".")[0] in cells else nnx.usual_rank(layer)
            describe = functools.partial(nnx.describe, name=name, layer=layer, name_of=name_of)
            yield _Node(
                name, describe, (name_of(usual[0]), usual[1]) if usual and name_of(usual[0]) else None
            )


def _named(part: Part, prefix: str) -> Any:
    """The pytree with the run's name of each array in its place."""
    return part.skeleton.filled([join_names(prefix, name) for name in part.arrays])


def _tree_nodes(node: Any, name: str, prefix: str, state: Any) -> Iterator[_Node]:
    below = children(node) or []
    if is_equinox(node):
        equinox = library("equinox")
        usual = equinox.usual_rank(node)
        describe = functools.partial(equinox.describe, name=name, layer=node, model_state=state)
        yield _Node(name, describe, usual if usual and usual[0] else None)
    elif isinstance(node, Mapping):
        yield _Node(name, functools.partial(linen.describe, name=name, node=node, prefix=prefix))
        # JAX sorts a dict by its keys, which puts Dense_10 before Dense_2.
        below.sort(
            key=lambda child: [
                part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", child[0])
            ]
        )
    for key, child in below:
        yield from _tree_nodes(child, join_names(name, key), prefix, state)
