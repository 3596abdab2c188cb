"""Locks that runs in several threads share. A step that fails at any line lets go of them."""

import contextlib
import threading

_SHARED: "list[threading.RLock]" = []


def shared_lock() -> "threading.RLock":
    """Make a lock for state that all runs share. Hold it briefly, and never around a call of a run.

    Returns:
        A re-entrant lock, which the core releases if an interrupt strikes the very line that would have.
    """
    _SHARED.append(lock := threading.RLock())
    return lock


def release_locks() -> None:
    for lock in _SHARED:
        with contextlib.suppress(RuntimeError):  # This thread does not hold it, or no longer.
            while True:
                lock.release()
