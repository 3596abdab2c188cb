"""The settings that a backend must declare. One that knows nothing of them would ignore them in silence."""

from collections.abc import Sequence

from ampbridge.backend import Framework
from ampbridge.spec.errors import SettingError
from ampbridge.spec.optim import Optimizer
from ampbridge.spec.policy import Policy


class NotDeclared(SettingError):
    """The backend's `Framework.features` lacks a setting that was asked for."""


def needed(policy: Policy, optimizers: Sequence[object]) -> dict[str, str]:
    """The features that a run needs, each with the setting that asks for it."""
    found = {} if policy.rounding == "nearest" else {policy.rounding: f"rounding={policy.rounding!r}"}
    found |= {} if policy.fp8 is None else {"fp8": f"fp8={policy.fp8!r}"}
    small = [o.moments for o in optimizers if isinstance(o, Optimizer) and o.moments != "float32"]
    return found | ({"moments": f"moments={small[0]!r}"} if small else {})


def require_features(framework: Framework, policy: Policy, optimizers: Sequence[object]) -> None:
    for feature, setting in needed(policy, optimizers).items():
        if feature not in framework.features:
            raise NotDeclared(
                f"The backend {framework.name!r} does not support {setting}. Leave that setting out, or upgrade "
                "its plugin."
            )
    for optimizer in optimizers if policy.rounding != "nearest" else ():
        if not isinstance(optimizer, Optimizer) and framework.is_optimizer(optimizer):
            raise SettingError(
                f"rounding={policy.rounding!r} needs each update before it is rounded, which {framework.name}'s own "
                f"{type(optimizer).__name__} does not give. Use a neutral optimizer, such as ampbridge.optim.AdamW."
            )
