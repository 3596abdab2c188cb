"""The core's Kahan and stochastic rules in fewer passes. The tests hold each to the core's values."""

import torch

from ampbridge.backend import Arithmetic, stochastic
from ampbridge_torch.autocast.rounding import LARGEST
from ampbridge_torch.kernels.draws import as_draw

_BELOW_LEAST = 2.0**-100 * (1 - 2.0**-24)


def kahan(weight: torch.Tensor, owed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the new half weight and compensation. `owed` is the float32 compensation less the change."""
    owed = owed.to(weight.dtype)
    new = weight + owed
    return new, owed.add_(weight - new)


def stochastic_(f: Arithmetic, x: torch.Tensor, noise: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return float32 values whose nearest in `dtype` is the stochastic rounding of `x`. It overwrites its operands."""
    if dtype != "bfloat16":
        return stochastic(f, x, as_draw(noise), dtype)
    # What the rule rounds to nearest is taken out first, as a value that has no low bits, and is put back at the end.
    ordinary = torch.hardshrink(x, _BELOW_LEAST).clamp_(-LARGEST[torch.bfloat16], LARGEST[torch.bfloat16])
    chosen = noise.add_(ordinary.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)
    return x.sub_(ordinary).add_(chosen)
