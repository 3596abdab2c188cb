"""Fast paths: one read for the norm, one fused kernel for Adam, and other formulas piece by piece.

On a CPU they look at values and work in pieces that stay in the cache. On an accelerator they never read a
value, and launch the same few kernels however many tensors there are.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ampbridge.backend import Arithmetic, ExactArithmetic, Kernel, KernelUpdate, Tensor, Weight
from ampbridge.optim import Adam, Optimizer
from ampbridge_torch import private
from ampbridge_torch.rounding import flushed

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
        return wide_sums_of_squares(tensors)
    return torch.tensor(sums, dtype=torch.float64, device="cpu")


def _dot64(piece: torch.Tensor) -> float:
    wide = piece.double()
    return float(torch.dot(wide, wide))


def wide_sums_of_squares(tensors: Sequence[torch.Tensor]) -> Tensor:
    """On a CPU, in float64 throughout."""
    sums = [sum(_dot64(piece) for piece in _flat(tensor).split(_PIECE // 4)) for tensor in tensors]
    return torch.tensor(sums, dtype=torch.float64, device="cpu")


def peaks(tensors: Sequence[torch.Tensor], reads_freely: bool) -> Tensor:
    """On a CPU `aminmax` is several times faster than a norm, which pays for a large tensor."""
    if reads_freely:
        tensors = [t if t.numel() < _SMALL // 8 else torch.stack(torch.aminmax(_flat(t))) for t in tensors]
    return _norms(tensors, float("inf"), torch.float32)


def for_optimizer(optimizer: Optimizer, backend: "TorchBackend") -> Kernel:
    exact = backend.policy.arithmetic == "exact"
    if isinstance(optimizer, Adam) and optimizer.variant in ("torch", "paddle") and not exact:
        return FusedAdam(optimizer, backend)
    return Piecewise(optimizer, backend, (_Flushing if exact else Arithmetic)(backend.ops))


class _Flushing(ExactArithmetic):
    """Eagerly, torch's float32 operations are already correctly rounded. Its square root may not be."""

    def take(self, x: Tensor) -> Tensor:
        return flushed(x.float())

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return flushed(a + b)

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        return flushed(a - b)

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return flushed(a * b)

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        return flushed(a / b)

    def sqrt(self, x: Tensor) -> Tensor:
        return x.double().sqrt_().float()


class Piecewise:
    """The core's formula on a large tensor's pieces, whose temporaries stay in a CPU's cache."""

    def __init__(self, optimizer: Optimizer, backend: "TorchBackend", f: Arithmetic) -> None:
        self._optimizer, self._backend, self._f = optimizer, backend, f

    def __call__(self, job: KernelUpdate) -> Sequence[Weight]:
        backend, f = self._backend, self._f
        if torch.compiler.is_compiling() or not backend.reads_freely or job.gate is not None:
            return list(job.gradients)
        rest = []
        for weight, gradient in job.gradients.scaled.items():
            stored, slots = weight.stored.read(), [slot[weight].read() for slot in job.slots]
            if (
                stored.numel() < _PIECE // 4
                or _is_rounded_in_place(weight, backend)
                or not _alike(stored, gradient, *slots)
            ):
                rest.append(weight)
                continue
            formula = self._optimizer.formula(f, job.lr, job.weight_decay, job.count)
            for value, piece, *moments in _widened(weight, _PIECE // 4, stored, gradient, *slots):
                new, new_moments = formula(value, f.mul(f.take(piece), job.gradients.multiplier), moments)
                private.copy_all([value, *moments], [new, *new_moments])
        return rest


def _is_rounded_in_place(weight: Weight, backend: "TorchBackend") -> bool:
    return weight.half and weight.stored.dtype == "float32" and not backend.policy.master_weights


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

        direct, small, rest = [], [], []
        first, second = job.slots
        for weight, gradient in job.gradients.scaled.items():
            stored, m, v = weight.stored.read(), first[weight].read(), second[weight].read()
            if not _alike(stored, gradient, m) or _is_rounded_in_place(weight, self._backend):
                rest.append(weight)
            elif stored.dtype == gradient.dtype == torch.float32 and job.gradients.disposable:
                direct.append((stored, gradient, m, v))  # The kernel writes the unscaled gradient back.
            elif on_host and stored.numel() >= _SMALL:
                for value, piece, *moments in _widened(weight, _PIECE, stored, gradient, m, v):
                    run([(value, piece.to(torch.float32, copy=True), *moments)])
            elif on_host and weight.master is not None and stored.is_contiguous():
                small.append((weight, weight.master.read(), gradient, m, v, stored))
            else:
                rest.append(weight)
        if direct:
            run(direct)
        if small:
            weights, masters, gradients, firsts, seconds, halves = map(list, zip(*small, strict=True))
            pack = self._backend.ops.pack
            if not _same_bits(pack(masters).to(halves[0].dtype), pack(halves)):
                return [*rest, *weights]  # The user has written to one of them.
            run(
                list(
                    zip(
                        masters,
                        [g.to(torch.float32, copy=True) for g in gradients],
                        firsts,
                        seconds,
                        strict=True,
                    )
                )
            )
            private.copy_all(halves, masters)
        return rest


def _alike(stored: torch.Tensor, *others: torch.Tensor) -> bool:
    """Kernels walk memory, and would silently pair the wrong elements of tensors laid out differently."""
    if stored.is_contiguous():
        return bool(stored.numel()) and all(other.is_contiguous() for other in others)
    return _flat(stored).data_ptr() == stored.data_ptr() and all(
        o.stride() == stored.stride() for o in others
    )


def _widened(weight: Weight, size: int, *tensors: torch.Tensor) -> Iterator[tuple[Any, ...]]:
    """The pieces of a weight in float32, and of other tensors. Each is rounded back once it is updated."""
    masters = None if weight.master is None else _flat(weight.master.read()).split(size)
    pieces = zip(*(_flat(tensor).split(size) for tensor in tensors), strict=True)
    for index, (stored, *others) in enumerate(pieces):
        value = stored.float() if masters is None else masters[index]
        if masters is not None and not _same_bits(rounded := value.to(stored.dtype), stored):
            value.copy_(torch.where(rounded == stored, value, stored))
        yield value, *others
        if value is not stored:
            stored.copy_(value)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """NumPy compares integers with vector instructions; `torch.equal` takes one element at a time."""
    return bool((a.view(torch.int16).numpy() == b.view(torch.int16).numpy()).all())
