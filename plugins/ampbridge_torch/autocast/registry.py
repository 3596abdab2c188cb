"""Puts the kernels of interception.py into torch's dispatcher.

Most stay there, where only the threads that are in one of our blocks meet them. Those of the `COMMON` operators
come and go, because each call of a kernel costs some microseconds.
"""

import weakref
from typing import Any

from ampbridge.backend import shared_lock
from ampbridge_torch.autocast import interception, operations
from ampbridge_torch.private import dispatcher
from ampbridge_torch.private.dispatcher import Kernel, Operator

_PATIENCE = 8
"""A common operator keeps its kernels for this many blocks that do not need them, as when runs take turns."""


def _made_at_first_call(operator: Operator) -> Kernel:
    """Well over a thousand operators write into a tensor, and a model calls a few."""
    made: list[Kernel] = []

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not made:
            made.append(interception.kernel_of(operator))
        return made[0](*args, **kwargs)

    return kernel


class Registry:
    def __init__(self) -> None:
        self._lock, self._blocks = shared_lock(), 0
        self._open: weakref.WeakSet[object] = weakref.WeakSet()
        """The owner of each open block. One that an interrupt has abandoned drops out."""
        self._key: object = None
        self._lasting: object = None
        self._common: dict[str, dict[str, Kernel]] = {name: {} for name in interception.COMMON}
        """The kernels of each common operator's overloads."""
        self._registered: dict[str, object] = {}
        self._needed_until: dict[str, int] = {}

    def prepare(self) -> bool:
        """Register the kernels that stay. Return False if another library has the dispatch key."""
        with self._lock:
            if self._key is None and dispatcher.is_free():
                self._key = dispatcher.open_key()
            if self._key is not None and self._lasting is None:
                lasting = {}
                for operator in filter(interception.wants, dispatcher.operators()):
                    if interception.is_common(operator):
                        self._common[operator.name][operator.full_name] = interception.kernel_of(operator)
                    elif operator.outs or operations.is_in_place(operator.name):
                        lasting[operator.full_name] = _made_at_first_call(operator)
                    else:
                        lasting[operator.full_name] = interception.kernel_of(operator)
                self._lasting = dispatcher.register(lasting)
            return self._key is not None

    def open(self, owner: object, needed: set[str], for_now: frozenset[str]) -> None:
        """Begin a block that has kernels at the common operators that are `needed`, and at those `for_now`."""
        with self._lock:
            if for_now or self._registered.keys() != needed:
                self._change(needed, for_now)
            self._open.add(owner)

    def _change(self, needed: set[str], for_now: frozenset[str]) -> None:
        self._blocks += 1
        self._needed_until.update(dict.fromkeys(needed, self._blocks + _PATIENCE))
        wanted = for_now.union([name for name, end in self._needed_until.items() if end >= self._blocks])
        if not self._open:  # A kernel must not go while a thread may be in it.
            self._registered = {name: kept for name, kept in self._registered.items() if name in wanted}
        self.add(wanted)

    def add(self, names: frozenset[str]) -> None:
        """Give the open blocks kernels at more of the common operators."""
        with self._lock:
            for name in names - self._registered.keys():
                self._registered[name] = dispatcher.register(self._common[name])

    def close(self, owner: object, had_more: bool) -> None:
        """End a block. `had_more` says that it had kernels only for now."""
        with self._lock:
            self._open.discard(owner)
            if had_more:
                self._change(set(), frozenset())


REGISTRY = Registry()
