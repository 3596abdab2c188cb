"""The records that pass between the core and a backend. They are dicts, which every tracer can follow."""

from collections.abc import Callable
from typing import Any, NotRequired, TypeAlias, TypedDict

from ampbridge.backend.state import Weight
from ampbridge.spec.ops import Tensor

Fields: TypeAlias = dict[str, Any]
"""Any tensors by name. A backend may treat each of the records below as this."""

Usage: TypeAlias = tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]
"""The positions of the weights that a window surely used, and then sets that it used wholly or not at all."""


class MicroBatch(TypedDict):
    """What a backward pass hands to the rest of the step."""

    gradients: list[Tensor | None]
    """One for each trainable weight, still multiplied by `divisor`. An unused weight has None."""
    divisor: Tensor
    loss: Tensor
    weight: Tensor | None
    """The micro-batch's share of the window's mean, or None for 1."""
    scale: Tensor | None
    """The loss scale, if the user supplied it for this step."""
    found_inf: Tensor | None
    """For each trainable weight, whether its gradient overflowed before the user edited it."""
    ends_window: NotRequired[bool]
    """Eagerly, if the host knows: whether this is the last micro-batch of its accumulation window."""
    counts: NotRequired[bool]
    """Given with `ends_window`: whether `weight` is known to be finite and above 0."""
    usage: NotRequired[Usage]
    """At the end of a window, if the host saw all of it. This replica used no other weight."""
    reduced_in_backward: NotRequired[set[Weight]]
    """Eagerly, if the engine has already averaged the gradients: the weights that this replica used."""
    optimizer: NotRequired[int]
    """The position of the one optimizer to update with, if the user chose one."""
    certain: NotRequired[tuple[int, ...]]
    """If `weight` may be 0: the positions of the gradients that the window has from other micro-batches too."""
    revision: NotRequired[int]
    """It changes when the update does, so that a compiled update is traced again."""


def new_micro_batch(
    gradients: list[Tensor | None], divisor: Tensor, loss: Tensor, weight: Tensor = None, scale: Tensor = None
) -> MicroBatch:
    """Make the record from a dict display, since torch.compile cannot trace a call of the class itself."""
    return {
        "gradients": gradients,
        "divisor": divisor,
        "loss": loss,
        "weight": weight,
        "scale": scale,
        "found_inf": None,
    }


class StepResult(TypedDict):
    """What a step returns. `Report` describes most of the fields."""

    loss: Tensor
    applied: Tensor
    skipped: Tensor
    forward_fault: Tensor
    scale: Tensor
    grad_norm: Tensor
    lr: Tensor
    overflowed: Tensor
    alarms: Tensor
    """The errors and warnings that are recorded on the device."""
    gradients: NotRequired[dict[str, Tensor]]
    """The unscaled gradients by name, while an observer follows the run."""
    extras: NotRequired[Any]


StepFunction: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], Tensor, Tensor], StepResult]
"""The whole step, traceable: (loss_fn, batch, weight or None, the user's loss scale or None)."""

CompiledFunction: TypeAlias = Callable[[tuple[Any, ...], Tensor, Tensor], StepResult]
"""A `StepFunction` bound to one loss function."""
