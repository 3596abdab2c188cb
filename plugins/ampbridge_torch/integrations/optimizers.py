"""What a trainer cannot serve, because it owns and steps an optimizer of torch's."""

from ampbridge import Policy, SettingError
from ampbridge.optim import Optimizer

_OWN_LOOP = "Use MixedPrecision in a loop of your own"


def refuse_rounding(policy: Policy | None, trainer: str) -> None:
    if policy is not None and policy.rounding != "nearest":
        raise SettingError(
            f"rounding={policy.rounding!r} needs an optimizer from ampbridge.optim, and {trainer} takes only "
            f"torch's. {_OWN_LOOP}, or keep master weights."
        )


def refuse_neutral(optimizer: object, trainer: str) -> None:
    if isinstance(optimizer, Optimizer):
        raise SettingError(
            f"{trainer} takes only torch's optimizers, and this one is from ampbridge.optim. {_OWN_LOOP}."
        )
