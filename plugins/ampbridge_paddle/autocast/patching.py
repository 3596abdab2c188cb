"""Putting wrappers in place of Paddle's entry points, and taking them off again.

They are in place only while some thread needs them. A module's own name for an entry point, as after
`from paddle.linalg import matmul`, is wrapped too.
"""

import contextlib
import operator
import sys
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ampbridge_paddle.scopes import Scope

Function = Callable[..., Any]
_MANY = 200


def _wrapping_module(wrappers: Mapping[int, Function]) -> type[types.ModuleType]:
    """Return a class of module that gives the wrapper in place of each function whose id is among these."""
    look_up = types.ModuleType.__getattribute__

    class WrappingModule(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = look_up(self, name)
            return wrappers.get(id(value), value)

    return WrappingModule


class Attribute(NamedTuple):
    """An attribute of a class or a function, with its stand-in."""

    owner: Any
    name: str
    original: Any
    wrapper: Any

    def current(self) -> Any:
        owner = self.owner
        return vars(owner).get(self.name) if isinstance(owner, type) else getattr(owner, self.name)


class Patches:
    """The wrappers, which the first thread to need them installs and the last one removes.

    Args:
        functions: Each function that modules refer to by name, with its wrapper.
        attributes: Lists the attributes to replace, as they are now.
    """

    def __init__(
        self, functions: Mapping[Function, Function], attributes: Callable[[], list[Attribute]]
    ) -> None:
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._is_on: bool | None = False
        """None while they are being swapped, and after a swap that was interrupted."""
        self._functions = {id(pair[0]): pair for pair in functions.items()}
        self._list_attributes = attributes
        self._attributes = attributes()
        for attribute in self._attributes:
            if attribute.name == "__getitem__" and isinstance(attribute.original, types.FunctionType):
                # Python 3.13 loses track of a class after a thousand changes, and would go on calling this
                # function in place of its wrapper. It never takes that shortcut to one that has been written to.
                attribute.original.__defaults__ = attribute.original.__defaults__
        self._modules: dict[int, tuple[dict[str, Any], dict[str, Function], dict[str, Function]]] = {}
        """Each namespace that holds entry points, with their originals and their wrappers by name."""
        self._searched: dict[str, object] = {}
        self._disguised: dict[int, types.ModuleType] = {}
        """The modules of operators. Each has a thousand, so one change of its class stands in for them all."""
        self._disguise = _wrapping_module({id(function): wrapper for function, wrapper in functions.items()})

    def search(self) -> None:
        """Find the modules' names for the entry points. Paddle's own modules are searched only once."""
        with Scope(self._lock.acquire, self._unlock):
            if self._is_on is False:
                self._attributes = self._list_attributes()
            for title, module in list(sys.modules.items()) if self._functions else ():
                if isinstance(module, types.ModuleType) and self._searched.get(title) is not module:
                    self._search(title, module)
            if self._is_on:  # Another thread is inside a block.
                self._swap(on=True)

    def _search(self, title: str, module: types.ModuleType) -> None:
        if title.startswith(("ampbridge_paddle", "paddle.base.libpaddle")):
            return
        names = object.__getattribute__(module, "__dict__")  # `vars` would wake a lazy module.
        found = {name: value for name, value in names.copy().items() if id(value) in self._functions}
        is_paddles = title.partition(".")[0] == "paddle"
        if is_paddles and title.endswith("_ops") and len(found) > _MANY and type(module) is types.ModuleType:
            self._disguised[id(module)], found = module, {}
        for name, value in found.items():
            _, originals, wrappers = self._modules.setdefault(id(names), (names, {}, {}))
            originals[name], wrappers[name] = self._functions[id(value)]
        if is_paddles:
            self._searched[title] = module

    def applied(self) -> Scope:
        user = object()
        return Scope(lambda: self.need(user, True), lambda: self.need(user, False))

    def need(self, user: object, needed: bool) -> None:
        """Say whether `user` needs the wrappers, and install or remove them accordingly."""
        try:
            self._lock.acquire()
            (self._users.add if needed else self._users.discard)(user)
            if self._is_on is not bool(self._users):
                self._swap(on=bool(self._users))
        finally:
            self._unlock()

    def _unlock(self) -> None:
        """Let go of the lock, however often an interrupt has left this thread holding it."""
        with contextlib.suppress(RuntimeError):
            while True:
                self._lock.release()

    def _swap(self, on: bool) -> None:
        """Install or remove the wrappers. An entry point that someone else has replaced is left alone."""
        self._is_on = None
        for module in self._disguised.values():
            module.__class__ = self._disguise if on else types.ModuleType
        for names, originals, wrappers in self._modules.values():
            old, new = (originals, wrappers) if on else (wrappers, originals)
            # Every step swaps hundreds of names, so the usual case has no loop in Python.
            untouched = all(map(operator.is_, map(names.get, old), old.values()))
            names.update(new if untouched else {key: new[key] for key in old if names.get(key) is old[key]})
        for attribute in self._attributes if on else reversed(self._attributes):
            if attribute.current() is (attribute.original if on else attribute.wrapper):
                setattr(attribute.owner, attribute.name, attribute.wrapper if on else attribute.original)
        self._is_on = on
