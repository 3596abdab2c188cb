"""Loading a checkpoint of a Kahan run after the layer lists have moved weights into or out of float32."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ampbridge.backend import FORMATS, Array
from ampbridge.training.state import RunState


def uncompensated(state: RunState) -> list[str]:
    """The names of the weights that a Kahan run trains in float32."""
    if state.policy.rounding != "kahan":
        return []
    return [weight.name for weight in state.trainable if weight not in state.compensations]


def follow_lists(state: RunState, header: Mapping[str, Any], arrays: dict[str, Array]) -> None:
    """Keep the sum of each weight and its compensation. What does not fit is left for the checks to refuse."""
    for name in uncompensated(state):
        weight, owed = arrays.get(f"weight/{name}"), arrays.get(f"compensation/{name}")
        if (
            weight is not None
            and owed is not None
            and (weight.shape, weight.dtype) == (owed.shape, owed.dtype)
        ):
            arrays[f"weight/{name}"] = np.asarray(weight + arrays.pop(f"compensation/{name}"))
    half, were_float32 = FORMATS[state.policy.dtype].dtype, set(header.get("uncompensated", ()))
    ours = {weight.name for weight in state.compensations}
    were_frozen = ours - set(header.get("trainable", ours))
    for name in (ours & were_float32) | were_frozen:
        if (weight := arrays.get(f"weight/{name}")) is not None and weight.dtype == np.float32:
            with np.errstate(over="ignore", invalid="ignore"):
                lost = (weight - weight.astype(half).astype(np.float32)).astype(half)
            arrays[f"compensation/{name}"] = np.asarray(lost, np.float32)
