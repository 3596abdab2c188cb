"""Making a step all or nothing, without a copy of the state.

Until the update starts, a failure undoes the step. From then on Ctrl-C waits, and an error leaves the run
broken until a checkpoint is loaded.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, TypeAlias, TypeVar

from ampbridge.backend import Backend
from ampbridge.backend.locks import release_locks
from ampbridge.spec.errors import AmpError

T = TypeVar("T")

Phase: TypeAlias = Literal["checks", "passes", "compiled", "writing", "held"]
"""How far a call has come.

checks: nothing has changed yet.
passes: the forward pass may have moved buffers, and the backward pass may have left gradients.
compiled: a compiled step is running, and the host cannot see how far it is.
writing: the state is being changed.
held: the state is whole, and Ctrl-C waits for the call to end.
"""

Undo: TypeAlias = Callable[[Phase, BaseException], None]


class Guard:
    """Runs the calls that change a run. They set `phase` as they go."""

    def __init__(self) -> None:
        self.phase: Phase = "held"
        self.active = False
        self.broken_by: str | None = None
        """The error that left the state half changed."""
        self._interrupts: _Interrupts | None = None

    def let_interrupt_through(self) -> None:
        """Raise a Ctrl-C that has had to wait, in a call that may stop again now."""
        if self._interrupts is not None:
            self._interrupts.deliver()

    def require_whole(self, action: str) -> None:
        if self.broken_by is not None:
            raise AmpError(
                f"An error inside an update ({self.broken_by}) may have left this run half updated, so "
                f"{action} is refused. Call amp.load with your last checkpoint."
            )

    def run(self, backend: Backend, work: Callable[[], T], phase: Phase, undo: Undo | None = None) -> T:
        """Run `work` outside autocast, starting in this `phase`. If it fails, `undo` is told in which one."""
        if self.active:
            before, self.phase = self.phase, phase
            try:
                return work()
            finally:
                self.phase = before
        return backend.untraced(lambda: self._run(backend, work, phase, undo))

    def _run(self, backend: Backend, work: Callable[[], T], phase: Phase, undo: Undo | None) -> T:
        restore_modes, is_traced = backend.save_modes(), backend.tracing()
        interrupts = _Interrupts(lambda: self._may_stop(backend))
        try:
            try:
                self.phase, self.active, self._interrupts = phase, True, interrupts
                interrupts.hold()
                with backend.outside():
                    return work()
            except BaseException as error:
                failed_in, self.phase = self.phase, "held"
                is_memory = failed_in == "compiled" and isinstance(error, backend.memory_errors)
                if (failed_in == "writing" or is_memory) and not is_traced:
                    self.broken_by = type(error).__name__
                release_locks()
                restore_modes()
                if undo is not None and not is_traced:
                    with backend.outside():
                        undo(failed_in, error)
                raise
            finally:
                self.active, self._interrupts = False, None
                interrupts.release()
        except BaseException:  # Once more, in case the failure struck the lines above.
            self.active = False
            interrupts.release()
            raise

    def _may_stop(self, backend: Backend) -> bool:
        return self.phase in ("checks", "passes") or (self.phase == "compiled" and backend.tracing())


class _Interrupts:
    """Passes Ctrl-C on to the program's own handler, at once if the work `may_stop`, and otherwise after it."""

    def __init__(self, may_stop: Callable[[], bool]) -> None:
        self._may_stop = may_stop
        self._handler: Any = None
        self._waiting: list[FrameType | None] = []

    def hold(self) -> None:
        # Python runs handlers in the main thread only. One that is not a function cannot be put off.
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._may_stop():
            self._handler(number, frame)
        else:
            self._waiting = [frame]

    def release(self) -> None:
        handler = self._handler
        if handler is not None and signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, handler)
        self.deliver()

    def deliver(self) -> None:
        if self._waiting:
            self._handler(signal.SIGINT, self._waiting.pop())
