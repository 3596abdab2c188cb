"""Running models for `copy_weights` and `check_port`, and showing their layers in messages."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ampbridge import SettingError
from ampbridge_jax.layout.describing import is_equinox, library
from ampbridge_jax.model import Models
from ampbridge_jax.pytrees import nnx_types, walk
from ampbridge_jax.trees import Tree

_MODES = ("deterministic", "use_running_average")
_BOOKKEEPING = ("name", "rng_collection")


def _modes(models: Models) -> list[tuple[dict[str, Any], str]]:
    layers = [record.layer for record in models.layers if isinstance(record.layer, nnx_types("Module"))]
    return [(vars(layer), key) for layer in layers for key in _MODES if key in vars(layer)]


def save_training_modes(models: Models) -> Callable[[], None]:
    """Return a function that takes back what `train()` and `eval()` do to NNX models."""
    before = [(attributes, key, attributes[key]) for attributes, key in _modes(models)]

    def restore() -> None:
        for attributes, key, value in before:
            attributes[key] = value

    return restore


@contextlib.contextmanager
def evaluating(models: Models) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(save_training_modes(models))
        for attributes, key in _modes(models):
            attributes[key] = True
        for root in models.roots:
            if isinstance(root, Tree) and any(is_equinox(node) for _, node, _ in walk(root.params)):
                stack.callback(root.parts.update, params=root.parts["params"])
                root.params = library("equinox").for_inference(root.params)
        yield


def call_model(model: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if callable(model) or not isinstance(model, Tree):
        return model(*args, **keywords)
    if is_equinox(model.params) and callable(model.params):
        return library("equinox").call(model.params, model.model_state, args, keywords)
    raise SettingError(
        "example= calls the model, and these parameters cannot be called. Give a subclass of Tree a __call__ that "
        "applies self.params. Nothing was copied."
    )


def layer_text(layer: Any) -> str:
    """A layer's class, with those of its attributes that can change its result."""
    shown = [
        f"{key}={value!r}"
        for key, value in getattr(layer, "__dict__", {}).items()
        if _is_plain(value) and not key.startswith("_") and key not in _BOOKKEEPING
    ]
    return f"{type(layer).__name__}({', '.join(shown)})"


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, float | int | str)
