"""Keeping a torch scheduler going after a parameter group is added, which torch's own schedulers cannot."""

from typing import Any

_PER_GROUP = ("lr_lambdas", "max_lrs", "base_momentums", "max_momentums")
_RELATIVE = ("max_lr", "min_lr", "swa_lr")
"""OneCycleLR and SWALR keep these in the groups, the first with the limits of the momentum."""


def cover_new_groups(scheduler: Any) -> None:
    """Have each new group follow the last old group's schedule, in proportion to its own learning rate.

    In a cycle, that rate is the group's peak.
    """
    for inner in getattr(scheduler, "_schedulers", ()):
        cover_new_groups(inner)
    rates = getattr(scheduler, "base_lrs", None) or []
    for group in scheduler.optimizer.param_groups[len(rates) :] if rates else ():
        last = scheduler.optimizer.param_groups[len(rates) - 1]
        peak = last.get("max_lr", getattr(scheduler, "max_lrs", [None])[-1])
        if peak and "initial_lr" not in group:
            share = group.get("max_lr", group["lr"]) / peak
            group["initial_lr"], group["lr"] = rates[-1] * share, last["lr"] * share
        rate = group.setdefault("initial_lr", group["lr"])
        ratio = rate / rates[-1] if rates[-1] else 1
        for key in ("max_momentum", "base_momentum", *_RELATIVE):
            if key in last:
                group.setdefault(key, last[key] * (ratio if key in _RELATIVE else 1))
        for name in _PER_GROUP:
            values = getattr(scheduler, name, None)
            if isinstance(values, list) and len(values) == len(rates):
                values.append(values[-1] * ratio if name == "max_lrs" else values[-1])
        rates.append(rate)
