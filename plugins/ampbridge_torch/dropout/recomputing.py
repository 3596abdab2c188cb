"""Gives a checkpointed block its masks again when the backward pass computes it again.

torch tells nobody that such a block begins. So each draw looks for the blocks that it is in, and the first to find one
puts a `Replay` in the place of the function that the block will call again.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ampbridge import AmpError
from ampbridge.backend import Masks
from ampbridge_torch.private import frames, modes

_THREAD = threading.local()
"""Its `mode` is the innermost one that was entered eagerly. Compiled code cannot find that on torch's stack."""


class Mode(Protocol):
    """What this file needs of the mode."""

    masks: Masks
    source: Any

    def fork(self) -> "Mode": ...


@contextlib.contextmanager
def entered(mode: Mode, *, alone: bool = False) -> Iterator[None]:
    """Enter a mode eagerly. `alone` puts it in the place of all others of its kind, and beneath autocast's."""
    before, _THREAD.mode = getattr(_THREAD, "mode", None), mode
    try:
        with modes.instead_of_its_kind(mode) if alone else modes.pushed(mode):
            yield
    finally:
        if _THREAD.mode is mode:
            _THREAD.mode = before


class Replay:
    """Calls a block's function with the masks that `mode` is about to draw."""

    def __init__(self, function: Callable[..., Any], mode: Mode) -> None:
        self._function, self.start = function, mode.fork()

    def __call__(self, *args: Any) -> Any:
        with entered(self.start.fork(), alone=True):
            return self._function(*args)


def notice_draw(mode: Mode) -> None:
    """Call this before the mode's masks move on."""
    blocks, has_others = frames.open_checkpoints()
    mode.source.may_be_recomputed |= has_others
    for holder, name in blocks:
        function = getattr(holder, name)
        if not isinstance(function, Replay):
            setattr(holder, name, Replay(function, mode))
        elif function.start.masks.position.step is not mode.masks.position.step:
            raise AmpError(
                "A checkpointed block holds two autocast blocks with seeded dropout, whose masks cannot be drawn "
                "again. Put one autocast block around the checkpoint."
            )


def notice_compiled_draw() -> None:
    """A compiled part of the model may run in an eager checkpoint. The masks move on only once its graph has run."""
    if (mode := getattr(_THREAD, "mode", None)) is not None:
        notice_draw(mode)
