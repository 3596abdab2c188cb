"""What users pass to a run, and what their loss functions return."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ampbridge.backend import Tensor
from ampbridge.spec.errors import SettingError


def with_extras(loss_fn: Callable[..., Any]) -> Callable[..., tuple[Tensor, Any]]:
    """The user's loss function, as one that always returns the loss and the extras."""

    def forward(*batch: Any) -> tuple[Tensor, Any]:
        result = loss_fn(*batch)
        if isinstance(result, Mapping):
            return _named_loss(result.get("loss")), result
        if not isinstance(result, tuple | list):
            return (_named_loss(result.loss), _fields(result)) if hasattr(result, "loss") else (result, None)
        if len(result) == 2 and getattr(result, "loss", result[0]) is result[0]:
            return result[0], result[1]
        if hasattr(result, "loss"):
            return _named_loss(result.loss), result
        raise SettingError(
            f"The loss function must return a loss or (loss, extras), not {len(result)} values."
        )

    return forward


def _named_loss(loss: Tensor | None) -> Tensor:
    if loss is None:
        raise SettingError(
            "The result of the loss function has no `loss`. A Hugging Face model computes one only if the "
            "batch has `labels`."
        )
    return loss


def _fields(result: object) -> dict[str, Any]:
    """A graph cannot return an object of any class, so its attributes go into a dict."""
    return {name: value for name, value in getattr(result, "__dict__", {}).items() if name[0] != "_"}


def with_keywords(loss_fn: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    """`loss_fn` as a function of one flat batch, whose last values are the keywords of these `names`."""

    def forward(*batch: Any) -> Any:
        count = len(batch) - len(names)
        return loss_fn(*batch[:count], **{names[i]: batch[count + i] for i in range(len(names))})

    return forward if names else loss_fn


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


def _is_named_functions(value: Any) -> bool:
    """An optimizer may be a named tuple of these two functions, as optax's are."""
    return getattr(value, "_fields", None) == ("init", "update")


def several(name: str, value: Any) -> list[Any]:
    is_list = isinstance(value, list | tuple) and not _is_named_functions(value)
    items = list(value) if is_list else [value]
    if not items or len({id(item) for item in items}) < len(items):
        raise SettingError(f"The {name} list must hold at least one {name}, and none twice.")
    return items
