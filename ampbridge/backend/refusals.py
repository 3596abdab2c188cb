"""What every plugin refuses, in the same words. Each function returns the error for the plugin to raise."""

import inspect
from typing import Any

from ampbridge.spec.errors import AmpError, AmpWarning, CheckpointError, SettingError

_START_AGAIN = "Call amp.export() before such a change, and make a new MixedPrecision after it."


class ModelChanged(AmpError):
    """A change that the run follows if the backend has a `successor`. Only otherwise does the user see it."""


class NoBackward(AmpError):
    """The backend has declared that it cannot differentiate values."""


def no_backward(action: str) -> AmpError:
    """Return the error for `action`, a part of a step, in a framework that differentiates only functions."""
    return NoBackward(
        f"amp.{action}() has no meaning in this framework, which differentiates functions and not a loss that has "
        "been computed. Use amp.step(loss_fn, *batch) in place of amp.backward and amp.update, and "
        "edit_gradients= to read or change the gradients."
    )


def not_built(name: str, cure: str = "Run one batch through it first.") -> SettingError:
    """The parameter `name` has no values yet."""
    return SettingError(f"The model is not built: {name!r} has no values. {cure}")


def model_changed(name: str | None = None) -> AmpError:
    """The models no longer have the weights that set-up saw. `name` is one that differs, if it is known."""
    what = "a weight or layer" if name is None else repr(name)
    return ModelChanged(
        f"The model changed after set-up: {what} was added, replaced, converted or moved. {_START_AGAIN}"
    )


def unfrozen(name: str) -> AmpError:
    """The weight `name` was frozen at set-up, and is not now."""
    return ModelChanged(f"The weight {name!r} was unfrozen after set-up. {_START_AGAIN}")


def cannot_follow(name: str, change: str) -> AmpError:
    """The weight `name` has undergone a `change` that no successor can serve, such as "moved to cuda"."""
    return AmpError(f"The weight {name!r} was {change} after set-up. {_START_AGAIN}")


def cannot_diagnose(what: str) -> AmpError:
    """Return the error for `amp.diagnose` on `what`, such as a model whose passes need all its replicas."""
    return AmpError(
        f"amp.diagnose cannot run {what}. Save a checkpoint, and load it into a run on one device."
    )


def wrapped_late() -> AmpError:
    """A data-parallel wrapper that set-up did not see would reduce gradients behind the step's back."""
    return AmpError("The model was wrapped for replicas after set-up. Wrap it first, and pass the wrapper.")


def not_a_scalar(what: str, framework: str, value: Any, *, is_tensor: bool) -> SettingError:
    """`value`, which the user gave as `what`, is not a one-element tensor of `framework`."""
    got = f"shape {tuple(value.shape)}" if is_tensor else f"a {type(value).__name__}"
    return SettingError(f"{what} must be a {framework} tensor of one element, such as a mean; got {got}.")


def foreign_gradient(name: str) -> AmpError:
    """The user's own backward pass left a gradient on the weight `name`. Clear all gradients first."""
    return AmpError(
        f"{name!r} has a gradient from a loss that was never scaled. Use amp.backward(loss) in place of "
        "loss.backward(). The gradients have been cleared."
    )


def changed_gradient(name: str) -> AmpError:
    """The user changed or cleared the scaled gradient that `backward` left on the weight `name`."""
    return AmpError(
        f"The scaled gradient of {name!r} was changed after amp.backward, so this micro-batch is dropped. "
        "Add losses with amp.backward, clip with Policy(clip_norm=...), edit amp.gradients(), and leave the "
        "clearing to amp.update."
    )


def early_optimizer_step() -> AmpError:
    """The user stepped or cleared a framework's optimizer while the weights held scaled gradients."""
    return AmpError(
        "An optimizer was called between amp.backward and amp.update, when the gradients are still scaled. "
        "amp.update steps the optimizer and clears the gradients, so remove your own call."
    )


def scaled_hook(name: str) -> AmpWarning:
    """The weight `name` has a gradient hook, and the loss is scaled. This one is a warning."""
    return AmpWarning(
        f"A gradient hook on {name!r} will see the gradient multiplied by the loss scale. To read or change "
        "unscaled gradients, use amp.gradients() or edit_gradients=."
    )


def scaled_stranger(parameter: Any) -> AmpWarning:
    """The scaled loss depends on `parameter`, which no run trains. This one is a warning."""
    return AmpWarning(
        f"The loss depends on a parameter of shape {tuple(parameter.shape)} that is not in the model, so its "
        "gradient stays multiplied by the loss scale. Freeze it, or pass the layer that holds it: [model, other]."
    )


def update_missing(action: str) -> AmpError:
    """`action` was asked for between `amp.backward` and `amp.update`."""
    return AmpError(f"amp.backward() was not followed by amp.update(). Call that before {action}.")


def foreign_parameter(parameter: Any) -> SettingError:
    """A framework's optimizer holds `parameter`, and none of the run's models does."""
    return SettingError(
        f"The optimizer holds a parameter of shape {tuple(parameter.shape)} that is not in the model. Make "
        "it from this model's parameters, or pass every model: [model, other]."
    )


def optimizer_changed() -> AmpError:
    """A framework's optimizer no longer has the parameters that set-up saw."""
    return ModelChanged(f"Parameters were added to the optimizer after set-up. {_START_AGAIN}")


def requires_closure(optimizer: Any) -> bool:
    """Whether `optimizer.step` cannot be called without a closure."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def closure_optimizer(optimizer: object) -> SettingError:
    """`optimizer` evaluates the loss several times in one step, as L-BFGS does."""
    return SettingError(
        f"{type(optimizer).__name__} needs a closure that recomputes the loss, which one scaled backward "
        "pass a step cannot give it. Use an optimizer that needs only the gradients."
    )


def metric_scheduler(scheduler: object) -> SettingError:
    """`scheduler` lowers the learning rate on a plateau, so the run cannot step it."""
    name = type(scheduler).__name__
    return SettingError(f"{name} follows a metric, not updates. Leave it out and step it yourself.")


def not_a_scheduler(framework: str, scheduler: object) -> SettingError:
    """`scheduler` is neither `framework`'s nor neutral."""
    return SettingError(
        f"scheduler must be a {framework} LRScheduler or a schedule from ampbridge.optim; got a "
        f"{type(scheduler).__name__}."
    )


def other_scheduler(saved: str, ours: str) -> CheckpointError:
    """A checkpoint was `saved` with another kind of scheduler than `ours`."""
    return CheckpointError(f"it was saved with the scheduler {saved}, and this run has {ours}")


def unfit_optimizer_state(cause: Exception) -> CheckpointError:
    """Reading a framework optimizer's saved state failed with `cause`."""
    return CheckpointError(f"its optimizer state does not fit this optimizer ({cause!r})")
