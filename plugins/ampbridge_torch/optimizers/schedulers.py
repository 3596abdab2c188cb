"""Keeping a torch scheduler going after a parameter group is added, which torch's own schedulers cannot."""

from typing import Any

_PER_GROUP = ("lr_lambdas", "max_lrs", "base_momentums", "max_momentums")
_RELATIVE = ("max_lr", "min_lr")
"""OneCycleLR keeps these in the groups, with the limits of the momentum."""


def cover_new_groups(scheduler: Any) -> None:
    """Have each new group follow the last old group's schedule, in proportion to its own learning rate."""
    for inner in getattr(scheduler, "_schedulers", ()):
        cover_new_groups(inner)
    rates = getattr(scheduler, "base_lrs", None)
    for group in scheduler.optimizer.param_groups[len(rates) :] if rates else ():
        assert rates is not None
        last, rate = (
            scheduler.optimizer.param_groups[len(rates) - 1],
            group.setdefault("initial_lr", group["lr"]),
        )
        ratio = rate / rates[-1] if rates[-1] else 1
        for key in ("max_momentum", "base_momentum", *_RELATIVE):
            if key in last:
                group.setdefault(key, last[key] * (ratio if key in _RELATIVE else 1))
        for name in _PER_GROUP:
            values = getattr(scheduler, name, None)
            if isinstance(values, list) and len(values) == len(rates):
                values.append(values[-1] * ratio if name == "max_lrs" else values[-1])
        rates.append(rate)
