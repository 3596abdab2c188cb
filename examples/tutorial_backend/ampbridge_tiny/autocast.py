"""The autocast context. `Casting` decides what is half, and the context recognises operations and rounds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Casting, Verdict, round_array
from ampbridge_tiny.tensors import NumpyOps
from tinynet import Parameter, Tensor

KINDS = {"matmul": "matmul", "batch_norm": "norm", "add": "elementwise", "multiply": "elementwise"}


class AutocastContext:
    def __init__(self, casting: Casting, halved: Collection[Tensor], verdicts: Mapping[str, Verdict]) -> None:
        self.casting, self.halved, self.verdicts = casting, halved, verdicts
        self.wide = np.float64 if casting.exact else np.float32
        self.copies: dict[Tensor, Tensor] = {}

    def rounded(self, x: Tensor, dtype: str, gradient_too: bool = True) -> Tensor:
        def once(value: Any) -> Any:
            return round_array(NumpyOps().narrow(np.asarray(value, np.float64)), dtype).astype(self.wide)

        return Tensor(once(x.value), [(x, once if gradient_too else lambda gradient: gradient)])

    def working(self, x: Tensor) -> Tensor:
        """A weight has one copy in a context, so its gradient is summed over all uses and rounded once."""
        if not isinstance(x, Parameter):
            return Tensor(x.value.astype(self.wide), [(x, lambda gradient: gradient)])
        if x not in self.copies:
            self.copies[x] = self.rounded(x, self.casting.dtype if x in self.halved else "float32")
        return self.copies[x]

    def __call__(
        self, operation: str, layer: str, function: Callable[..., Tensor], operands: Sequence[Tensor]
    ) -> Tensor:
        casting, kind = self.casting, KINDS[operation]
        weights = [isinstance(x, Parameter) for x in operands]
        if kind == "matmul" and any(weights):
            kind = "linear"
        operands = [self.working(x) for x in operands]
        if casting.precision(kind, self.verdicts.get(layer)) != "half":
            return function(*operands)
        # Under `exact`, the gradient that leaves a projection's input is not rounded.
        halves = [
            self.rounded(x, casting.dtype, w or not casting.exact)
            for x, w in zip(operands, weights, strict=True)
        ]
        return self.rounded(function(*halves), casting.dtype)
