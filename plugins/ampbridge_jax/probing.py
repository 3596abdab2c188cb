"""Showing the layers of an eager pass to `amp.diagnose`, `record` and `check_port`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ampbridge.backend import Array, Probe, Side, Tensor
from ampbridge_jax.autocast.rules import Scope
from ampbridge_jax.autocast.values import FLOATS
from ampbridge_jax.layout.describing import Layout
from ampbridge_jax.state import is_key, to_numpy


def values_of(value: object) -> Array | None:
    return to_numpy(value) if isinstance(value, jax.Array) and not is_key(value.dtype) else None


class Watcher:
    """`keep` takes the outputs of the layers that the `layout` knows, as in `Backend.capture`."""

    def __init__(self, layers: Mapping[str, Any]) -> None:
        self.probe: Probe | None = None
        self.keep: Callable[[str, Array], None] | None = None
        self.layout: Layout | None = None
        self._layers = layers

    def enter(self, scope: Scope) -> None:
        if self.probe is not None and self.probe.is_open:
            self.probe.enter(scope.name or "", self._layer(scope), scope.verdict == "deny")

    def leave(self, scope: Scope) -> None:
        if self.probe is not None and self.probe.is_open:
            self.probe.leave(scope.name or "")

    def _layer(self, scope: Scope) -> Any:
        """The model's own layer rather than a copy, if it has one that is called."""
        return self._layers.get(scope.name or "", scope.layer)

    def see(self, scope: Scope, side: Side, arrays: Sequence[Tensor]) -> list[Tensor]:
        shown = list(arrays)
        for place, value in enumerate(map(values_of, arrays)):
            if value is None or value.dtype.kind == "c":
                continue
            if self.keep is not None and self.layout is not None and side == "output" and not place:
                for name, output in self.layout.captured(scope.name or "", value):
                    self.keep(name, output)
            if self.probe is not None and self.probe.is_open:
                see_gradient = self.probe.see(side, value)
                if arrays[place].dtype in FLOATS and isinstance(arrays[place], jax.core.Tracer):
                    shown[place] = _showing_gradient(arrays[place], see_gradient)
        return shown


def _showing_gradient(array: Tensor, see: Callable[[Array], None]) -> Tensor:
    def backward(_: None, gradient: Tensor) -> tuple[Tensor]:
        if (value := values_of(gradient)) is not None:
            see(value)
        return (gradient,)

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    return identity(array)
