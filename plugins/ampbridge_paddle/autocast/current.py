"""Which autocast block a thread is in."""

import threading

from ampbridge_paddle.autocast.context import AutocastContext


class _Thread(threading.local):
    def __init__(self) -> None:
        self.context: AutocastContext | None = None
        """None outside a block, and while autocast is suspended."""
        self.open: tuple[AutocastContext, ...] = ()


thread = _Thread()
