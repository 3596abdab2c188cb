"""What users pass to a run, and what their loss functions return."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from ampbridge.backend import Tensor
from ampbridge.spec.errors import SettingError


def with_extras(loss_fn: Callable[..., Any]) -> Callable[..., tuple[Tensor, Any]]:
    """The user's loss function, as one that always returns the loss and the extras."""

    def forward(*batch: Any) -> tuple[Tensor, Any]:
        result = loss_fn(*batch)
        if not isinstance(result, tuple | list):
            return result, None
        if len(result) != 2:
            raise SettingError(
                f"The loss function must return a loss or (loss, extras), not {len(result)} values."
            )
        return result[0], result[1]

    return forward


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, numbers.Number | np.ndarray | str)


def plain(value: object) -> object:
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def require_function(loss_fn: object) -> None:
    if not callable(loss_fn):
        raise SettingError(
            f"The first argument must be the loss function; got a {type(loss_fn).__name__}. "
            "For a loss that is already computed, use amp.backward(loss) and amp.update()."
        )


def several(name: str, value: Any) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items or len({id(item) for item in items}) < len(items):
        raise SettingError(f"The {name} list must hold at least one {name}, and none twice.")
    return items
