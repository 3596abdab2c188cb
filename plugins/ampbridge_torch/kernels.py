"""Fast paths for `native`: one read for the norm, and one fused kernel for Adam.

On a CPU they look at values and work in pieces that stay in the cache. On an accelerator they never read a
value, and launch the same few kernels however many tensors there are.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ampbridge.backend import Kernel, KernelUpdate, Tensor, Weight
from ampbridge.optim import Adam, Optimizer
from ampbridge_torch import private

if TYPE_CHECKING:
    from ampbridge_torch.backend import TorchBackend

_PIECE = 2**19
_SMALL = 2**14


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in the order that they lie in memory, as a view if they lie densely."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _norms(tensors: Sequence[torch.Tensor], order: float, dtype: torch.dtype) -> torch.Tensor:
    """A vector of norms. The kernel wants tensors of one type, and none empty."""
    tensors = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    kinds: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        kinds.setdefault(tensor.dtype, []).append(index)
    if len(kinds) == 1:
        return private.norms(list(tensors), order, dtype)
    found: dict[int, torch.Tensor] = {}
    for indices in kinds.values():
        found |= zip(
            indices, private.norms([tensors[i] for i in indices], order, dtype).unbind(), strict=True
        )
    return torch.stack([found[index] for index in range(len(tensors))])


def _dot(tensor: torch.Tensor) -> float:
    flat = _flat(tensor)
    if tensor.dtype == torch.float32:
        return float(torch.dot(flat, flat))
    return sum(float(torch.dot(wide := piece.float(), wide)) for piece in flat.split(_PIECE))


def sums_of_squares(tensors: Sequence[torch.Tensor], reads_freely: bool) -> Tensor:
    if not reads_freely:
        return _norms(tensors, 2, torch.float64).square()
    small = [tensor for tensor in tensors if tensor.numel() < _SMALL]
    norms = iter(_norms(small, 2, torch.float32).tolist() if small else ())
    sums = [next(norms) ** 2 if tensor.numel() < _SMALL else _dot(tensor) for tensor in tensors]
    if not 1e-20 < sum(sums) < 1e38:  # A square may have left float32's range, though no value has.
        sums = [sum(_dot64(piece) for piece in _flat(tensor).split(_PIECE)) for tensor in tensors]
    return torch.tensor(sums, dtype=torch.float64, device="cpu")


def _dot64(piece: torch.Tensor) -> float:
    wide = piece.double()
    return float(torch.dot(wide, wide))


def peaks(tensors: Sequence[torch.Tensor], reads_freely: bool) -> Tensor:
    if not reads_freely:
        return _norms(tensors, float("inf"), torch.float32)
    ends = [torch.aminmax(tensor) if tensor.numel() else tensor.new_zeros(2) for tensor in tensors]
    return torch.stack([end for pair in ends for end in pair]).float().abs().view(-1, 2).amax(1)


def for_optimizer(optimizer: Optimizer, backend: "TorchBackend") -> Kernel | None:
    if isinstance(optimizer, Adam) and optimizer.variant in ("torch", "paddle"):
        return FusedAdam(optimizer, backend)
    return None


class FusedAdam:
    """torch's fused kernel, which unscales, clips, skips and updates in one pass."""

    def __init__(self, optimizer: Adam, backend: "TorchBackend") -> None:
        self._optimizer, self._backend = optimizer, backend

    def __call__(self, job: KernelUpdate) -> Sequence[Weight]:
        if torch.compiler.is_compiling():  # Inductor fuses the core's own formula.
            return list(job.gradients)
        on_host = self._backend.reads_freely
        count = job.count.float()
        settings = {
            "lr": float(job.lr) if on_host else job.lr,
            "beta1": self._optimizer.betas[0],
            "beta2": self._optimizer.betas[1],
            "eps": self._optimizer.eps,
            "weight_decay": job.weight_decay,
            "grad_scale": job.gradients.multiplier.reciprocal(),
            "found_inf": None if job.gate is None else torch.logical_not(job.gate).float(),
        }

        def run(rows: Sequence[Sequence[torch.Tensor]]) -> None:
            columns = [list(column) for column in zip(*rows, strict=True)]
            private.fused_adam(self._optimizer.decoupled, *columns, [count] * len(rows), **settings)

        direct, rest = [], []
        (first, second), masters = job.slots, self._backend.policy.master_weights
        for weight, gradient in job.gradients.scaled.items():
            stored, m, v = weight.stored.read(), first[weight].read(), second[weight].read()
            if not _alike(stored, gradient, m):
                rest.append(weight)
            elif (
                stored.dtype == gradient.dtype == torch.float32
                and (masters or not weight.half)
                and job.gradients.disposable
            ):
                direct.append((stored, gradient, m, v))  # The kernel writes the unscaled gradient back.
            elif on_host and stored.dtype != torch.float32 and stored.numel() >= _SMALL:
                for row in _widened(weight, stored, gradient, m, v):
                    run([row])
            else:
                rest.append(weight)
        if direct:
            run(direct)
        return rest


def _alike(stored: torch.Tensor, gradient: torch.Tensor, moment: torch.Tensor) -> bool:
    """The kernel walks memory, and would silently pair the wrong elements of tensors laid out differently."""
    if stored.is_contiguous():
        return bool(gradient.is_contiguous() and moment.is_contiguous() and stored.numel())
    return bool(stored.stride() == gradient.stride() == moment.stride())


def _widened(weight: Weight, *tensors: torch.Tensor) -> Iterator[tuple[Any, ...]]:
    """A half weight's pieces in float32, each rounded back once the caller has updated it."""
    masters = None if weight.master is None else _flat(weight.master.read()).split(_PIECE)
    pieces = zip(*(_flat(tensor).split(_PIECE) for tensor in tensors), strict=True)
    for index, (stored, gradient, m, v) in enumerate(pieces):
        value = stored.float() if masters is None else masters[index]
        if masters is not None and not _same_bits(rounded := value.to(stored.dtype), stored):
            value.copy_(torch.where(rounded == stored, value, stored))
        yield value, gradient.to(torch.float32, copy=True), m, v
        stored.copy_(value)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """NumPy compares integers with vector instructions; `torch.equal` takes one element at a time."""
    return bool((a.view(torch.int16).numpy() == b.view(torch.int16).numpy()).all())
