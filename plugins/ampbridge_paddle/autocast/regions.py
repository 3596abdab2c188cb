"""What a model's own `paddle.amp.auto_cast` block asks for, inside a run's autocast."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ampbridge import SettingError
from ampbridge.backend import HALF_TYPES, Casting
from ampbridge_paddle.autocast import operations
from ampbridge_paddle.private import operators


@dataclasses.dataclass(frozen=True)
class Region:
    """The casting of a block of code, with the operators that its own lists put in half and in float32."""

    casting: Casting
    white: frozenset[str] = frozenset()
    black: frozenset[str] = frozenset()

    def listed_as_half(self, name: str) -> bool | None:
        """Return what the lists say of an operator, or None if they do not name it."""
        if not self.white and not self.black:
            return None
        name = operations.LISTED_NAMES.get(name, name)
        return False if name in self.black else True if name in self.white else None


def island(casting: Casting) -> Region:
    """Return the region in which nothing is rounded, and weights read as their masters."""
    return Region(dataclasses.replace(casting, dtype="float32", half_weights=False))


def asked_for(casting: Casting, settings: Mapping[str, Any]) -> Region:
    """Return the region for the `settings` of an `auto_cast`, in a run that follows `casting`."""
    level = settings["level"].upper()
    if level not in ("O0", "OD", "O1", "O2"):
        raise SettingError(f"auto_cast's level must be O0, OD, O1 or O2; got {level!r}.")
    if not settings["enable"] or level == "O0":
        return island(casting)
    dtype = settings["dtype"]
    dtype = dtype.lower() if isinstance(dtype, str) else operators.type_name(dtype)
    if dtype not in HALF_TYPES:
        raise SettingError(f"auto_cast's dtype must be float16 or bfloat16; got {dtype!r}.")
    promote = casting.promote and (level != "O2" or bool(settings["use_promote"]))
    white, black = (_names(settings[f"custom_{colour}_list"]) for colour in ("white", "black"))
    return Region(dataclasses.replace(casting, dtype=dtype, promote=promote), white, black)


def restores_paddles_state(settings: Mapping[str, Any]) -> bool:
    """Return whether a block looks like the one that a hand-written `recompute` opens in its backward pass.

    It repeats what Paddle's tracer held in the forward pass: lists of operators, and casting switched off.
    """
    return not settings["enable"] and settings["custom_white_list"] is not None


def _names(listed: Iterable[str] | None) -> frozenset[str]:
    names = (operations.LEGACY_NAMES.get(name, name) for name in listed or ())
    return frozenset(operations.LISTED_NAMES.get(name, name) for name in names)
