"""float32 arithmetic for everything that the step keeps, in the two flavours of `Policy.arithmetic`."""

from ampbridge.spec.ops import Ops, Tensor


class Arithmetic:
    """`native`: the framework's float32 operations, which its compiler may fuse and reorder."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def number(self, value: float) -> Tensor:
        return self.ops.constant(value, "float32")

    def take(self, x: Tensor) -> Tensor:
        """Admit a value of any floating type."""
        return self.ops.cast(x, "float32")

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        return a - b

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        return a / b

    def sqrt(self, x: Tensor) -> Tensor:
        return self.ops.sqrt(x)

    def blend(self, old: Tensor, new: Tensor, decay: float) -> Tensor:
        """One step of a moving average."""
        return self.add(self.mul(old, self.number(decay)), self.mul(new, self.number(1 - decay)))


class ExactArithmetic(Arithmetic):
    """`exact`: each operation runs in float64 and is rounded to float32 at once.

    The result is the correctly rounded one, even where a compiler turns a division into a product, and
    the rounding leaves nothing to fuse.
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
