"""A backend's fourth job, which is optional: fast paths. Each default is the plain way to the same result."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ampbridge.backend.low_precision import LowPrecision
from ampbridge.backend.optimizers import Gradients
from ampbridge.backend.state import Cell, Weight
from ampbridge.backend.storage import Storage, StorageKind
from ampbridge.spec.ops import Ops, Tensor
from ampbridge.spec.optim import Optimizer


@dataclass(frozen=True)
class KernelUpdate:
    """One group of weights for a fused kernel to update.

    Args:
        gradients: The weights and their gradients.
        slots: The optimizer's state, with one mapping for each of `Optimizer.slots`.
        lr: The learning rate.
        weight_decay: The group's weight decay.
        count: This update's number, from 1, as int32.
        gate: If it is given and false, nothing may change.
        reconcile: Gives a weight's float32 value from its master and its half parameter, which the user
            may have written to.
        storage: The rule that all these weights are stored by.
        low_precision: If given, the results are rounded as it says. Only an offer that asks for such jobs gets them.
    """

    gradients: Gradients
    slots: Sequence[Mapping[Weight, Cell]]
    lr: Tensor
    weight_decay: float
    count: Tensor
    gate: Tensor | None
    reconcile: Callable[[Tensor, Tensor], Tensor]
    storage: Storage = field(default_factory=lambda: Storage("float32"))
    low_precision: LowPrecision | None = None


Kernel: TypeAlias = Callable[[KernelUpdate], Sequence[Weight]]
"""Traced. Applies the optimizer's formula to the weights that it can, and returns the others.

It starts from the value that the storage rule decodes, and leaves what that rule encodes.
"""


@dataclass(frozen=True)
class KernelOffer:
    """A kernel, and the cases that it serves. The core hands it only those.

    Args:
        kernel: The kernel.
        storages: The kinds of weight storage that it can update.
        formulas: The optimizer classes whose formula it computes. A subclass with a formula of its own does
            not get it. None means that it runs any optimizer's `formula`.
        exact: Whether it gives the formula's own bits, so that `arithmetic="exact"` may use it too.
        low_precision: Whether it serves the jobs that have a `KernelUpdate.low_precision`, and those alone.
    """

    kernel: Kernel
    storages: Collection[StorageKind]
    formulas: Collection[type[Optimizer]] | None = None
    exact: bool = False
    low_precision: bool = False

    def serves(self, optimizer: Optimizer, *, exact: bool) -> bool:
        """Return whether the kernel computes `optimizer`'s formula, with its very bits if `exact`."""
        formula = type(optimizer).formula
        is_known = self.formulas is None or any(formula is known.formula for known in self.formulas)
        return is_known and (self.exact or not exact)


class FastPaths:
    """Operations on many tensors at once, which a framework may have one kernel for."""

    ops: Ops

    pack_limit: int = 2**18
    """Small tensors are joined into vectors of at most this many elements, to save operations."""

    exact_kernels: bool = False
    """Whether `kernel` gives the formula's own bits, so that `exact` may use it too."""

    def kernel(self, optimizer: Optimizer) -> Kernel | None:
        """Return one fused kernel for a neutral `optimizer`, which checks the weights' storage itself."""
        return None

    def kernel_offers(self, optimizer: Optimizer) -> Sequence[KernelOffer]:
        """Return the kernels for a neutral `optimizer`, best first. By default that is `kernel`, if any."""
        kernel = self.kernel(optimizer)
        storages: list[StorageKind] = ["float32", "rounded", "half", "half_with_master"]
        return [] if kernel is None else [KernelOffer(kernel, storages, exact=self.exact_kernels)]

    def write_all(self, cells: Sequence[Cell], values: Sequence[Tensor]) -> None:
        """Traced. Write each of `values` to its place among `cells`."""
        for cell, value in zip(cells, values, strict=True):
            cell.write(value)

    def clear_all(self, cells: Sequence[Cell]) -> None:
        """Traced. Fill float32 `cells` with zeros."""
        for cell in cells:
            cell.write(self.ops.zeros(cell.shape))

    def add_scaled(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
    ) -> Sequence[Weight]:
        """Traced. Under `native`, add `gradients` times `factor` to `sums`. Return the weights left alone."""
        return list(gradients)

    def add_scaled_if(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor, gate: Tensor
    ) -> Sequence[Weight]:
        """Traced. As `add_scaled`, add `gradients` times `factor` to `sums`, but only if `gate` holds.

        Otherwise the gradients may be NaN.
        """
        return list(gradients)

    def move_averages(
        self, averages: Mapping[Weight, Cell], share: float, gate: Tensor | None
    ) -> Sequence[Weight]:
        """Traced. Under `native`, move `averages` this `share` of the way to their float32 parameters.

        Nothing may change if `gate` is given and false. Return the weights left alone.
        """
        return list(averages)

    def tabulated(
        self, function: Callable[[Ops, Tensor], Tensor], last: int
    ) -> Callable[[Tensor], Tensor] | None:
        """Under `native`, return a faster way to compute an elementwise `function` eagerly, if there is one.

        `function` maps float64 whole numbers to float32, and is constant from `last` on. The result takes an
        int32 scalar.
        """
        return None

    def possibly_written(self, weights: Sequence[Weight]) -> Sequence[Weight]:
        """Traced. Return `weights` without those whose parameter is known to be its master's rounding."""
        return weights

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Traced. Return a float64 vector with the sum of squares of each of `tensors`.

        A sum is finite exactly where its tensor is. Under `exact` the whole sum must be formed in float64.
        """
        wide = (self.ops.cast(tensor, "float64") for tensor in tensors)
        return self.ops.pack([self.ops.sum(x * x) for x in wide])

    def global_norm(self, tensors: Sequence[Tensor], divisor: Tensor) -> tuple[Tensor, Tensor] | None:
        """Traced. Under `native`, measure `tensors / divisor` by faster means than `sums_of_squares`, if any.

        Returns:
            The float32 norm of all of them together, and a bool vector that marks those whose own norm is
            not a finite float32 number. None leaves it to `sums_of_squares`.
        """
        return None

    def reaches(self, cells: Sequence[Cell], limit: float) -> Tensor:
        """Traced. Return a bool vector that marks those of `cells` that hold a magnitude of `limit` or more."""
        return self.peaks([cell.read() for cell in cells]) >= self.ops.constant(limit, "float32")

    def peaks(self, tensors: Sequence[Tensor]) -> Tensor:
        """Traced. Return a float32 vector with the largest magnitude in each of `tensors`."""
        return self.ops.pack([self.ops.max(self.ops.abs(self.ops.cast(t, "float32"))) for t in tensors])
