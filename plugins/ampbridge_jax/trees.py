"""A pytree of parameters as a model."""

import re
import sys
import warnings
from collections.abc import Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp

from ampbridge import AmpWarning, SettingError
from ampbridge.backend import Buffer, LayerRecord, join_names
from ampbridge_jax.inventory import Found, Inventory
from ampbridge_jax.pytrees import Skeleton, nnx_types, parted, walk
from ampbridge_jax.state import Slot, is_array, is_key

_NORM_NAME = re.compile(r"norm|^(ln|bn)([_\d]|$)", re.IGNORECASE)


class _Norm:
    """Stands for the class of a dict that holds a norm's parameters, as its key or their names say."""


class Part:
    """One pytree, with its arrays by name."""

    def __init__(self, tree: Any, what: str) -> None:
        leaves = [(name, leaf) for name, leaf, is_leaf in walk(tree) if is_leaf and is_array(leaf)]
        self.arrays: dict[str, Any] = {name or what: jnp.asarray(leaf) for name, leaf in leaves}
        if len(self.arrays) < len(leaves):
            raise SettingError(
                f"Two arrays in {what} have the same dotted name. Rename a key that has a dot in it."
            )
        self.skeleton: Skeleton = parted(tree).skeleton
        self._whole: list[Any] = []

    def whole(self) -> Any:
        """It is the same object until an array changes, so that autocast can know its layers."""
        self._whole = self._whole or [self.skeleton.filled(list(self.arrays.values()))]
        return self._whole[0]

    def put(self, name: str, array: Any) -> None:
        self.arrays[name], self._whole = array, []

    def fits(self, other: "Part") -> bool:
        return self.skeleton == other.skeleton


class _LeafSlot(Slot):
    def __init__(self, tree: "Tree", part: str, name: str) -> None:
        self._parts, self._part, self._name = tree.parts, part, name

    def get(self) -> Any:
        return self._parts[self._part].arrays[self._name]

    def put(self, array: Any) -> None:
        self._parts[self._part].put(self._name, array)

    @property
    def place(self) -> Hashable:
        return id(self._parts), self._part, self._name


class Tree:
    """Holds an Equinox model, Linen's parameters or any other pytree, so that a run can change it in place.

    `MixedPrecision`, `copy_weights` and `check_port` take it as a model. The loss function reads `tree.params`, and
    assigns to `tree.model_state`. To train with a pure function instead, use `Functional`.

    Args:
        params: A pytree. Its floating-point arrays are the weights, named by their dotted paths.
        model_state: A pytree of the arrays that the forward pass changes, such as batch statistics.
        frozen: Names or shell patterns of weights not to train. A name covers all that is below it.

    Example:
        >>> import jax.numpy as jnp
        >>> from ampbridge import MixedPrecision, Policy, optim
        >>> tree = Tree({"w": jnp.ones((4, 1))})
        >>> amp = MixedPrecision(tree, optim.SGD(0.5), Policy("bfloat16"))
        >>> _ = amp.step(lambda x: (x @ tree.params["w"]).mean(), jnp.ones((8, 4)))
        >>> tree.params["w"].ravel().tolist()
        [0.5, 0.5, 0.5, 0.5]
    """

    def __init__(self, params: Any, model_state: Any = None, *, frozen: str | Sequence[str] = ()) -> None:
        _refuse_other_state(params)
        _warn_of_numbers(params)
        self.parts = {"params": Part(params, "params"), "model_state": Part(model_state, "model_state")}
        self.frozen = (frozen,) if isinstance(frozen, str) else tuple(frozen)
        for pattern in self.frozen:
            if not any(_covers(pattern, name) for name in self.parts["params"].arrays):
                known = ", ".join(map(repr, list(self.parts["params"].arrays)[:5]))
                raise SettingError(
                    f"frozen names {pattern!r}, which matches no weight. They are named like {known}."
                )

    @property
    def params(self) -> Any:
        """The pytree, with its present arrays. You can assign another."""
        return self.parts["params"].whole()

    @params.setter
    def params(self, params: Any) -> None:
        self.parts["params"] = Part(params, "params")

    @property
    def model_state(self) -> Any:
        """The model's other state. A forward pass may assign one of the same structure."""
        return self.parts["model_state"].whole()

    @model_state.setter
    def model_state(self, model_state: Any) -> None:
        new, old = Part(model_state, "model_state"), self.parts["model_state"]
        if not new.fits(old):
            raise SettingError(
                f"The new model_state must have the structure of the old one, which is "
                f"{jax.tree.structure(old.whole())}; got {jax.tree.structure(model_state)}. Only arrays may "
                "change, so start a counter as jnp.asarray(0) and not as a Python number."
            )
        self.parts["model_state"] = new


def _covers(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _refuse_other_state(params: Any) -> None:
    """Statistics among the parameters would be trained as weights are."""
    if isinstance(params, Mapping) and "params" in params and "batch_stats" in params:
        raise SettingError(
            "These are all of Linen's variables. Pass their 'params', and the rest as model_state."
        )
    if isinstance(params, getattr(sys.modules.get("flax.training.train_state"), "TrainState", ())):
        raise SettingError(
            "This is a whole TrainState. Pass its params, and any statistics as model_state. Its tx is the optimizer."
        )
    for name, node, _ in walk(params):
        if isinstance(node, nnx_types("Variable")) and not isinstance(node, nnx_types("Param")):
            raise SettingError(
                f"{name!r} is a {type(node).__name__}, not a parameter. Pass an NNX model to MixedPrecision, or "
                "split it with nnx.split(model, nnx.Param, ...) and pass the rest as model_state."
            )


def _warn_of_numbers(params: Any) -> None:
    """`jax.grad` trains a Python float in a dict. One in a module is a setting, such as a dropout rate."""
    for name, node, is_leaf in walk(params):
        for key, value in node.items() if isinstance(node, Mapping) and not is_leaf else ():
            if type(value) is float:
                warnings.warn(
                    f"{join_names(name, str(key))!r} is a Python number, so it is not trained. Make it an array with "
                    "jnp.asarray, and name it in frozen= if it is a constant.",
                    AmpWarning,
                    stacklevel=3,
                )


def inventory(prefix: str, tree: Tree) -> Inventory:
    found, layers = Inventory(), dict[str, LayerRecord]()
    for name, node, is_leaf in walk(tree.params):
        if not (is_leaf or node is None or isinstance(node, nnx_types("Variable"))) or not name:
            is_norm = isinstance(node, Mapping) and (
                _NORM_NAME.search(name.rpartition(".")[2]) or node.keys() in ({"scale"}, {"scale", "bias"})
            )
            layers[name] = LayerRecord([join_names(prefix, name)], _Norm if is_norm else type(node))
    found.layers = list(layers.values())
    for name, array in tree.parts["params"].arrays.items():
        cell, holder = _LeafSlot(tree, "params", name), name.rpartition(".")[0]
        while holder not in layers:
            holder = holder.rpartition(".")[0]
        if not is_key(array.dtype) and jnp.issubdtype(array.dtype, jnp.inexact):
            trainable = not any(_covers(pattern, name) for pattern in tree.frozen)
            found.parameters.append(Found(join_names(prefix, name), cell, layers[holder], trainable))
        else:
            found.buffers.append(Buffer(join_names(prefix, name), cell, undo=False, frozen=True))
    for name, array in tree.parts["model_state"].arrays.items():
        cell, is_random = (
            _LeafSlot(tree, "model_state", name),
            is_key(array.dtype) or (array.dtype, array.shape) == (jnp.uint32, (2,)),
        )
        found.buffers.append(Buffer(join_names(prefix, "model_state", name), cell, not is_random, is_random))
    skeleton, frozen = tree.parts["params"].skeleton, tree.frozen
    found.settings = skeleton, tree.parts["model_state"].skeleton
    found.is_current = lambda: tree.parts["params"].skeleton is skeleton and tree.frozen is frozen
    found.layer_objects = lambda: {
        join_names(prefix, name): node
        for name, node, is_leaf in walk(tree.params)
        if not is_leaf and callable(node)
    }
    return found
