"""The step's scalars in the forms that fused kernels take. Each is made once, however many kernels take it."""

from collections.abc import Callable

import torch


class Scalars:
    """The core never changes a scalar that it has handed out, so the last one of each kind is known by identity."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}

    def _derived(
        self, kind: str, source: torch.Tensor, device: torch.device, make: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return make().to(device)
        last = self._last.get((kind, device))
        if last is None or last[0] is not source:
            last = self._last[kind, device] = source, make().to(device)
        return last[1]

    def reciprocal(self, multiplier: torch.Tensor, device: torch.device) -> torch.Tensor:
        return self._derived("reciprocal", multiplier, device, multiplier.reciprocal)

    def as_float(self, count: torch.Tensor, device: torch.device) -> torch.Tensor:
        return self._derived("count", count, device, count.float)

    def found_inf(self, gate: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
        """1 where the gate is shut, which makes a fused kernel return at once."""
        if gate is None:
            return None
        return self._derived("gate", gate, device, lambda: _shut(gate))


def _shut(gate: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return torch.logical_not(gate).float()
    return torch.logical_not(gate, out=gate.new_empty((), dtype=torch.float32))
