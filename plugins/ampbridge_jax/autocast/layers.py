"""Hooks on the calls of layers. A `native` step without layer lists or a seed needs none."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from ampbridge.backend import is_norm
from ampbridge_jax.autocast import marks
from ampbridge_jax.autocast.patching import patched

_LIBRARIES = {"flax.nnx": "nnx", "flax.linen": "linen", "equinox": "equinox"}


class _Thread(threading.local):
    hooks: "Hooks | None" = None
    cache_key: object = None


THREAD = _Thread()
CACHE_KEY = jax.make_user_context()
"""It is part of the key of JAX's caches, so a function that was traced without the layers' marks is traced again.

Only the program's own code runs under `THREAD.cache_key`. A primitive would be compiled again for each key.
"""


def libraries() -> list[Any]:
    """The module of `integrations` for each layer library that the program has imported."""
    names = [name for module, name in _LIBRARIES.items() if sys.modules.get(module)]
    return [importlib.import_module(f"ampbridge_jax.integrations.{name}") for name in names]


@dataclass(eq=False)
class Hooks:
    """What one block needs of the layers. `adopt` is shown each layer that is not among `layers`."""

    layers: Mapping[str, Any]
    exact: bool
    seeded: bool
    observed: bool
    adopt: Callable[[Any], Mapping[str, Any]]
    sequence: tuple[int, ...] | None = None
    """The length and the batch size that a time-first layer was last given."""
    _names: dict[int, tuple[str, Any]] = field(default_factory=dict)
    _running: list[Any] = field(default_factory=list)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._know(self.layers)
        with contextlib.ExitStack() as stack:
            for library in libraries():
                kinds = {type(layer) for layer in self.layers.values() if library.owns(layer)}
                for kind in kinds | set(library.ALWAYS_HOOKED):
                    if owner := next((base for base in kind.__mro__ if "__call__" in vars(base)), None):
                        stack.enter_context(patched(owner, "__call__", functools.partial(_hooked, library)))
                stack.enter_context(library.patches(self))
            yield

    @property
    def depth(self) -> int:
        """How many layers are running."""
        return len(self._running)

    def is_inside(self, kind: type) -> bool:
        """Whether a layer of this class is running."""
        return any(isinstance(layer, kind) for layer in self._running)

    def _know(self, layers: Mapping[str, Any]) -> None:
        for name, layer in layers.items():
            self._names.setdefault(id(layer), (name, layer))

    def call(self, library: Any, layer: Any, method: Callable[..., Any], args: Any, keywords: Any) -> Any:
        """Run `method`, which is the layer's own `__call__`, between marks."""
        if self._running and self._running[-1] is layer:  # It has called that of its base class.
            return library.run(self, layer, method, args, keywords)
        if id(layer) not in self._names:
            self._know(self.adopt(layer))
        name = self._names.get(id(layer), (None,))[0]
        anchor, arrays = library.anchor(layer) if name is None else ("", ())
        # `exact` rounds the epsilon of the stock norms alone, which it knows by their functions.
        kind = "norm" if is_norm(type(layer)) and not self.exact else None
        is_recurrent = library.is_recurrent(layer)
        note = marks.Enter(
            name, anchor, kind, layer=layer if self.observed else None, is_recurrent=is_recurrent
        )
        is_shown = self.observed or (self.exact and is_recurrent)
        self._running.append(layer)
        try:
            with marks.entered(note, *arrays):
                if is_shown:
                    args, keywords = marks.mark_arrays(marks.Show("input"), (args, keywords))
                result = library.run(self, layer, method, args, keywords)
                return marks.mark_arrays(marks.Show("output"), result) if is_shown else result
        finally:
            self._running.pop()


def _hooked(library: Any, original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(layer: Any, /, *args: Any, **keywords: Any) -> Any:
        method, hooks = original.__get__(layer, type(layer)), THREAD.hooks
        return (
            method(*args, **keywords) if hooks is None else hooks.call(library, layer, method, args, keywords)
        )

    return call
