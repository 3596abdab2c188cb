"""Numbering the forward passes of a seeded run. That number is all the state that its dropout has."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from ampbridge.backend import Backend, Tensor
from ampbridge.backend.dropout import Masks, Position
from ampbridge.backend.layout import DataLayout
from ampbridge.spec.errors import SettingError
from ampbridge.training.state import RunState

KEY = "counter/dropout"


class Dropout:
    def __init__(self, state: RunState, seed: int) -> None:
        if not state.backend.seeds_dropout:
            raise SettingError("This backend cannot seed dropout. Leave seed out of the policy.")
        self._backend, self._seed, self._layout = state.backend, seed, DataLayout.of(state.backend.pieces())
        self._passes = state.generators[KEY] = state.add(KEY, (), "int32", saved="unless_zero")
        """The number of forward passes that have drawn a mask."""

    def _next_step(self, ahead: int = 0) -> Tensor:
        with self._backend.outside():
            return self._passes.read() + self._backend.ops.constant(1 + ahead, "int32")

    def masks(self, ahead: int = 0) -> Masks:
        """Those of the next pass, or of one further `ahead`. Drawing from them does not move the run on."""
        return Masks(self._passes, self._seed, self._next_step(ahead), self._layout)

    def current(self) -> Masks | None:
        masks = self._backend.current_masks()
        return masks if masks is not None and masks.owner is self._passes else None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """The context of a forward pass. One inside another is part of that one."""
        if self.current() is not None:
            yield
            return
        masks = self.masks()
        with self._backend.dropping(masks):
            yield
        self._count(masks)

    def begin_again(self) -> None:
        """An update has ended the pass, although the user's autocast block goes on."""
        masks = self.current()
        if masks is not None:
            self._count(masks)
            masks.position = Position(self._next_step())
            masks.drawn.clear()

    def _count(self, masks: Masks) -> None:
        if masks.position.site:
            with self._backend.outside():
                self._passes.write(masks.position.step)


def trying(dropout: Dropout | None, backend: Backend, ahead: int = 0) -> AbstractContextManager[None]:
    """The context of a forward pass that trains nothing, and gets the masks that the next step will get."""
    return contextlib.nullcontext() if dropout is None else backend.dropping(dropout.masks(ahead))
