"""The switch behind `paddle.amp.auto_cast`.

The function itself will not do. It looks at the default place and not the model's, and as it ends it takes its
lists of operators away from every thread. Only the level and the dtype belong to one thread.
"""

from typing import Any

import paddle
from paddle.base import core

from ampbridge.backend import shared_lock
from ampbridge_paddle.scopes import Scope

State = tuple[Any, str]
OFF: State = core.AmpLevel.O0, "float32"


def casting_to(dtype: str) -> State:
    return core.AmpLevel.O1, dtype


def current() -> State:
    attributes = core._get_amp_attrs()
    return attributes._amp_level, attributes._amp_dtype


def switch(state: State) -> None:
    attributes = core._get_amp_attrs()
    attributes._amp_level, attributes._amp_dtype = state


def switched(state: State) -> Scope:
    """Put this thread's AMP in a state for the length of a block."""
    before = current()
    return Scope(lambda: switch(state), lambda: switch(before))


def lists() -> tuple[set[str], set[str]]:
    """Return the process's white and black lists."""
    white, black = core._get_amp_op_list()
    return set(white), set(black)


WHITE_LIST = frozenset(paddle.amp.white_list()["bfloat16"]["O1"])
BLACK_LIST = frozenset(paddle.amp.black_list()["bfloat16"]["O1"])
"""Paddle's own lists. Those for float16 add only operators that autocast refuses or keeps in float32."""

_lock = shared_lock()
_users: set[object] = set()
_found: list[tuple[set[str], set[str]]] = []


def listing() -> Scope:
    """Keep Paddle's own lists in force until the last thread that is in such a block has left it."""
    user = object()

    def begin() -> None:
        with _lock:
            _users.add(user)
            if not _found:
                _found.append(lists())
            core._set_amp_op_list(set(WHITE_LIST), set(BLACK_LIST))

    def end() -> None:
        with _lock:
            _users.discard(user)
            if _found and not _users:
                core._set_amp_op_list(*_found[0])
                _found.clear()

    return Scope(begin, end)
