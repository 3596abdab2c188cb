"""Neutral optimizers and schedules: one formula on every backend."""

from ampbridge.spec.optim import SGD, Adam, AdamW, Group, Optimizer
from ampbridge.spec.schedules import Schedule, WarmupCosine, WarmupPolynomial

__all__ = ["SGD", "Adam", "AdamW", "Group", "Optimizer", "Schedule", "WarmupCosine", "WarmupPolynomial"]
