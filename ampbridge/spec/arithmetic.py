"""The float32 arithmetic of the optimizer step, with one class for each value of `Policy.arithmetic`.

Unscaling, gradient accumulation, clipping and the optimizers' formulas are all written with these methods,
so one formula serves both kinds of arithmetic.
"""

from ampbridge.spec.ops import Ops, Tensor


class Arithmetic:
    """`native` arithmetic: the framework's own float32 operations, which its compiler may fuse and reorder.

    Args:
        ops: The backend's tensor operations.
    """

    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def number(self, value: float) -> Tensor:
        """Return the Python number `value` as a float32 scalar tensor."""
        return self.ops.constant(value, "float32")

    def take(self, x: Tensor) -> Tensor:
        """Return the tensor `x`, of any floating type, converted to float32."""
        return self.ops.cast(x, "float32")

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a + b`, for float32 tensors `a` and `b`."""
        return a + b

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a - b`, for float32 tensors `a` and `b`."""
        return a - b

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a * b`, for float32 tensors `a` and `b`."""
        return a * b

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a / b`, for float32 tensors `a` and `b`."""
        return a / b

    def sqrt(self, x: Tensor) -> Tensor:
        """Return the elementwise square root of the float32 tensor `x`."""
        return self.ops.sqrt(x)

    def blend(self, old: Tensor, new: Tensor, decay: float) -> Tensor:
        """Advance an exponential moving average by one step.

        Args:
            old: The average so far.
            new: The new observation.
            decay: The share of the old average that is kept.

        Returns:
            `old * decay + new * (1 - decay)`.
        """
        return self.add(self.mul(old, self.number(decay)), self.mul(new, self.number(1 - decay)))


class ExactArithmetic(Arithmetic):
    """`exact` arithmetic: each operation runs in float64, and its result is rounded to float32 at once.

    This gives the correctly rounded result even where a compiler turns a division into a multiplication,
    and the rounding between operations leaves the compiler nothing to fuse.

    Args:
        ops: The backend's tensor operations.
    """

    def _wide(self, x: Tensor) -> Tensor:
        return self.ops.cast(x, "float64")

    def take(self, x: Tensor) -> Tensor:
        return self.ops.narrow(self._wide(x))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.ops.narrow(self._wide(a) + self._wide(b))

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        return self.ops.narrow(self._wide(a) - self._wide(b))

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return self.ops.narrow(self._wide(a) * self._wide(b))

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        return self.ops.narrow(self._wide(a) / self._wide(b))

    def sqrt(self, x: Tensor) -> Tensor:
        return self.ops.narrow(self.ops.sqrt(self._wide(x)))
