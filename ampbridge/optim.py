"""Neutral optimizers and learning rate schedules, which compute the same update in every framework.

Pass them to `MixedPrecision` in place of the framework's own. They take no parameters, because they update
those of the model that `MixedPrecision` is given.
"""

from ampbridge.spec.optim import SGD, Adam, AdamW, Group, Optimizer
from ampbridge.spec.schedules import Schedule, WarmupCosine, WarmupPolynomial

__all__ = ["SGD", "Adam", "AdamW", "Group", "Optimizer", "Schedule", "WarmupCosine", "WarmupPolynomial"]
