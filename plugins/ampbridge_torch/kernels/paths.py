"""Which fast path serves each of the core's operations on many tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch

from ampbridge.backend import Backend, Cell, KernelOffer, Ops, Tensor, Weight
from ampbridge.optim import Optimizer
from ampbridge_torch.kernels import chunked, fused, norms, operators, storage
from ampbridge_torch.kernels.chunks import columns
from ampbridge_torch.kernels.draws import QuickDraws
from ampbridge_torch.kernels.low_precision import RoundingKernel
from ampbridge_torch.kernels.scalars import Scalars
from ampbridge_torch.kernels.sums import Sums
from ampbridge_torch.kernels.tables import Tables
from ampbridge_torch.ops import GatheringOps, TorchOps
from ampbridge_torch.private import foreach
from ampbridge_torch.state.cells import in_place

_LONGEST_TABLE = 2**21


class TorchFastPaths(Backend):
    """The part of `TorchBackend` that `ampbridge.backend.kernels.FastPaths` describes."""

    ops: TorchOps

    def __init__(
        self, device: torch.device, *, on_host: bool, exact: bool, sharded: bool, spread: bool
    ) -> None:
        self.ops = (GatheringOps if spread else TorchOps)(device)
        self._device, self._on_host, self._exact, self._sharded = device, on_host, exact, sharded
        self._scalars, self._tables = Scalars(), Tables()
        self._sums = Sums(self._scalars, self.ops, device)
        if not on_host:  # On an accelerator a kernel launch costs more than a copy.
            self.pack_limit = 2**24

    def _is_eager_on_host(self) -> bool:
        return self._on_host and not torch.compiler.is_compiling()

    def _draws_for(self, optimizer: Optimizer) -> QuickDraws | None:
        """The run's draws, if it rounds this optimizer's results stochastically under `native`."""
        raise NotImplementedError

    def kernel_offers(self, optimizer: Optimizer) -> Sequence[KernelOffer]:
        tables = Tables()
        offers = fused.offers(optimizer, tables, self._scalars)
        offers.append(RoundingKernel(optimizer, self._scalars, self._draws_for(optimizer)).offer())
        return [*offers, chunked.offer(optimizer, self.ops, tables, self._exact)] if self._on_host else offers

    def write_all(self, cells: Sequence[Cell], values: Sequence[Tensor]) -> None:
        if torch.compiler.is_compiling():
            with torch.no_grad():  # A write through `detach` would be left outside the graph.
                for target, value in zip(in_place(cells), values, strict=True):
                    target.copy_(value)
            return
        # Unless a list's targets are all alike, and its sources too, CUDA copies them one by one.
        groups: dict[tuple[object, ...], list[tuple[Tensor, Tensor]]] = {}
        for target, value in zip(in_place(cells), values, strict=True):
            if target.device == value.device and target.is_contiguous():
                groups.setdefault((target.dtype, value.dtype, target.device), []).append((target, value))
            else:
                target.detach().copy_(value)
        with torch.no_grad():
            for pairs in groups.values():
                foreach.copy_all(*columns(pairs))

    def clear_all(self, cells: Sequence[Cell]) -> None:
        if torch.compiler.is_compiling():
            super().clear_all(cells)
            return
        groups: dict[torch.device, list[Tensor]] = {}
        for tensor in in_place(cells):
            groups.setdefault(tensor.device, []).append(tensor)
        for tensors in groups.values():
            foreach.zero_all(tensors)

    def add_scaled(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
    ) -> Sequence[Weight]:
        return self.add_scaled_if(sums, gradients, factor, None)

    def add_scaled_if(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor, gate: Tensor
    ) -> Sequence[Weight]:
        return self._sums.add_scaled(sums, gradients, factor, gate)

    def move_averages(
        self, averages: Mapping[Weight, Cell], share: float, gate: Tensor | None
    ) -> Sequence[Weight]:
        return self._sums.move_averages(averages, share, gate)

    def tabulated(
        self, function: Callable[[Ops, Tensor], Tensor], last: int
    ) -> Callable[[Tensor], Tensor] | None:
        """A schedule takes some twenty kernels, and a look-up takes two."""
        if last > _LONGEST_TABLE:
            return None
        host = torch.device("cpu")
        table = function(TorchOps(host), torch.arange(last + 1, dtype=torch.float64, device=host))
        table = table.to(self._device)
        return lambda count: table.index_select(0, count.clamp(0, last)).reshape(())

    def possibly_written(self, weights: Sequence[Weight]) -> Sequence[Weight]:
        return storage.possibly_written(weights, self._tables) if self._is_eager_on_host() else weights

    def global_norm(self, tensors: Sequence[Tensor], divisor: Tensor) -> tuple[Tensor, Tensor] | None:
        if self._sharded:
            return None
        if not self.ops.has_float64:
            return norms.without_float64(tensors, divisor)
        if torch.compiler.is_compiling():
            return cast(tuple[Tensor, Tensor], operators.global_norm(list(tensors), divisor))
        return (norms.on_host if self._on_host else norms.on_device)(tensors, divisor)

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        if self._is_eager_on_host():
            return norms.wide_sums(tensors, exact=self._exact)
        if torch.compiler.is_compiling() or self._exact:
            return super().sums_of_squares(tensors)
        return norms.sums_of_squares(tensors, self._device)

    def reaches(self, cells: Sequence[Cell], limit: float) -> Tensor:
        if torch.compiler.is_compiling():
            return operators.reaches([cell.read() for cell in cells], limit)
        with torch.no_grad():
            return norms.reaches(in_place(cells), limit, self._device)
