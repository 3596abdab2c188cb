"""Running one forward pass that changes nothing, and noting each call of a layer."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampbridge.backend import Array, Backend, Piece, Tensor, nested_items
from ampbridge.backend.dropout import Masks
from ampbridge.backend.layout import DataLayout
from ampbridge.backend.probing import Side
from ampbridge.porting.profiles import Profile, profile
from ampbridge.spec.errors import SettingError
from ampbridge.spec.policy import Policy
from ampbridge.training.generators import put_back, save_generators


@dataclass(eq=False)
class Call:
    name: str
    layer: object
    index: int
    """Its place among all calls, in the order in which they began."""
    parent: "Call | None"
    is_leaf: bool = True
    inputs: list[Profile] = field(default_factory=list)
    outputs: list[Profile] = field(default_factory=list)
    """The first is the one before a fused activation, as in a Keras layer."""
    sites: int = 0
    """How many dropout masks had been drawn when it returned."""


class Watched:
    """The `Probe` of one pass, and then its record.

    Attributes:
        rounds: Whether the pass is in half precision.
        calls: In the order in which they began.
        results: The tensors that the pass returned. `result_keys` has the subscripts that lead to them.
        updated: The names of the buffers that it wrote to.
        kept: The whole first output of the call whose index is `keep`.
    """

    def __init__(self, backend: Backend, masks: Masks | None, keep: int | None, rounds: bool) -> None:
        self.backend, self.is_open, self._keep, self.rounds = backend, True, keep, rounds
        self.drawn = [] if masks is None else masks.drawn
        self.calls: list[Call] = []
        self.results: list[Array] = []
        self.result_keys: list[str] = []
        self.updated: set[str] = set()
        self.kept: Array | None = None
        self._running: Call | None = None
        self._by_name: dict[str, list[Call]] = {}
        self._by_layer: dict[str, list[Call]] = {}

    def enter(self, name: str, layer: object, denied: bool) -> None:
        if self._running is not None:
            self._running.is_leaf = False
        self._running = Call(name, layer, len(self.calls), self._running)
        self.calls.append(self._running)
        self._by_name.setdefault(name, []).append(self._running)

    def see(self, side: Side, value: Array) -> Callable[[Array], None]:
        if self._running is not None and value.size:
            (self._running.inputs if side == "input" else self._running.outputs).append(profile(value))
            if side == "output" and self._running.index == self._keep and self.kept is None:
                self.kept = np.array(value, np.float64)
        return lambda gradient: None

    def leave(self, name: str) -> None:
        while (call := self._running) is not None:
            self._running, call.sites = call.parent, len(self.drawn)
            if call.name == name:  # Otherwise the model has caught an inner layer's error.
                break

    def captured(self, layer: str, output: Array) -> None:
        """Take a built-in layer's output. It has the name that its pieces have, which its call may not."""
        if is_alone := self._running is None:  # The backend shows no calls.
            self.enter(layer, None, False)
        assert self._running is not None
        self._by_layer.setdefault(layer, []).append(self._running)
        self.see("output", output)
        if is_alone:
            self.leave(layer)

    def calls_of(self, layer: str) -> list[Call]:
        """The calls that give the output of a `Piece.layer`."""
        return self._by_layer.get(layer) or self._by_name.get(layer, [])

    def place_of(self, piece: Piece) -> int | None:
        """The index of the first call that uses the piece, or None if none is known to."""
        holder = piece.layer
        while holder and not self.calls_of(holder):
            holder = holder.rpartition(".")[0]
        first = next(iter(self.calls_of(holder)), None)
        is_used = first is not None and (holder == piece.layer or first.is_leaf or piece.kind == "other")
        return first.index if first is not None and is_used else None

    def in_order(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The pieces in the order in which they ran, and then those that did not."""
        return sorted(pieces, key=lambda p: len(self.calls) if (place := self.place_of(p)) is None else place)


def _capturing(backend: Backend, watched: Watched) -> contextlib.AbstractContextManager[None]:
    """A backend that shows no outputs is still compared by its results."""
    try:
        return backend.capture(watched.captured)
    except SettingError:
        return contextlib.nullcontext()


def watch(
    backend: Backend,
    forward: Callable[..., Tensor],
    batch: tuple[Any, ...],
    policy: Policy,
    *,
    step: int = 1,
    keep: int | None = None,
) -> Watched:
    """The `policy` is float32, or that of the backend's run. With a seed, dropout gets the masks of that `step`."""
    masks = None
    if policy.seed is not None:
        masks = Masks(None, policy.seed, backend.ops.constant(step, "int32"), DataLayout.of(backend.pieces()))
    watched, restore_generators = (
        Watched(backend, masks, keep, policy.dtype != "float32"),
        save_generators(backend),
    )
    buffers = {b.cell: b.name for b in backend.buffers() if not (b.random or b.frozen)}
    values, restore_modes = {cell: cell.numpy() for cell in buffers}, backend.save_modes()
    try:
        with (
            backend.unrounded() if policy.dtype == "float32" else contextlib.nullcontext(),
            _capturing(backend, watched),
            backend.trial(None, watched) as trying,
            contextlib.nullcontext() if masks is None else trying.dropping(masks),
        ):
            result: Any = trying.run_forward(lambda *given: (forward(*given), None), batch, policy.casting)[0]
            watched.is_open = False
            watched.updated = {buffers[cell] for cell in put_back(values)}
        for key, leaf in nested_items(result):
            if (array := backend.values_of(leaf)) is not None and array.size:
                watched.results.append(np.array(array, np.float64))
                watched.result_keys.append(key)
        return watched
    finally:
        restore_modes()
        put_back(values)
        restore_generators()
