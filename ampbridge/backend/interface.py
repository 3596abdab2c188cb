"""What the step needs from a framework.

A backend supplies tensors, gradients and casting, and never decides when to skip or rescale. Methods
marked "Traced" run eagerly or while a graph is built, and must not wait for the device. Those marked
"Host" run between steps; in a v1 graph or a Paddle program they use the default session or scope.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

from ampbridge.backend.layout import Piece
from ampbridge.backend.replicas import Replicas
from ampbridge.backend.report import Reader, Report
from ampbridge.spec.casting import Casting
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Array, Ops, Shape, Tensor
from ampbridge.spec.optim import Optimizer

Fields: TypeAlias = dict[str, Any]
"""Tensors by name. The entry `extras` is None or whatever the loss function returned beside the loss."""

StepFunction: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], Tensor, Tensor], Fields]
"""The whole step, traceable: (loss_fn, batch, weight or None, outside scale or None)."""


class Cell(ABC):
    """A place on the device that keeps one tensor from step to step."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> str: ...

    @property
    def full_shape(self) -> Shape:
        """Where `shape` is a shard's, the whole tensor's. `numpy` and `load` deal in the whole."""
        return self.shape

    @abstractmethod
    def read(self) -> Tensor:
        """Traced. The value, outside autodiff. It may be a view that the next `write` changes."""

    @abstractmethod
    def write(self, value: Tensor) -> None:
        """Traced. Store a value of the cell's shape, cast to the cell's type."""

    @abstractmethod
    def numpy(self) -> Array:
        """Host. A copy of the value; half types come as float32."""

    @abstractmethod
    def load(self, value: Array) -> None:
        """Host. Store an array of the cell's shape, cast to the cell's type."""


@dataclass(frozen=True, eq=False)
class Weight:
    """One floating parameter. A tied one appears once."""

    name: str
    """Unique, and the same in a second copy of the model, whatever names the framework generated."""
    stored: Cell
    """The model's own parameter: float32, or half where the framework can store that."""
    master: Cell | None
    """A separate float32 master. Only a half `stored` has one, and only with `master_weights`."""
    half: bool
    """Whether the forward pass sees it rounded: `Casting.rounds_weight`, or it is stored in half."""
    trainable: bool
    norm_or_bias: bool


@dataclass(frozen=True, eq=False)
class Buffer:
    """Model state that no optimizer updates. It goes into checkpoints."""

    name: str
    cell: Cell
    undo: bool
    """Whether a skipped window puts it back: running statistics, but not a random generator's state."""


class Gradients(Mapping[Weight, Tensor]):
    """An update's true float32 gradients, each worked out when it is looked up.

    A fused kernel takes `scaled` and `multiplier` instead, and saves a pass over the memory.
    """

    def __init__(
        self,
        scaled: Mapping[Weight, Tensor],
        multiplier: Tensor,
        unscale: Callable[[Tensor], Tensor],
        *,
        disposable: bool,
    ) -> None:
        self.scaled, self.multiplier, self._unscale = scaled, multiplier, unscale
        self.disposable = disposable
        """Whether nothing reads `scaled` after this optimizer, so that it may be overwritten."""

    def __getitem__(self, weight: Weight) -> Tensor:
        return self._unscale(self.scaled[weight])

    def __contains__(self, weight: object) -> bool:
        return weight in self.scaled

    def __iter__(self) -> Iterator[Weight]:
        return iter(self.scaled)

    def __len__(self) -> int:
        return len(self.scaled)


@dataclass(frozen=True)
class KernelUpdate:
    """One group of weights for a fused kernel."""

    gradients: Gradients
    slots: Sequence[Mapping[Weight, Cell]]
    """One mapping for each of `Optimizer.slots`."""
    lr: Tensor
    weight_decay: float
    count: Tensor
    """This update's number, from 1, as int32."""
    gate: Tensor | None
    """If given and false, nothing may change."""
    reconcile: Callable[[Tensor, Tensor], Tensor]
    """A weight's float32 value, from its master and its half parameter, which the user may have written to."""


Kernel: TypeAlias = Callable[[KernelUpdate], Sequence[Weight]]
"""Traced. Applies the optimizer's formula to the weights that it can, and returns the others.

For a weight that it takes, it does all that `training/masters.py` would: it starts from the value that
`reconcile` gives, and rounds the result into the working copy.
"""


class NativeOptimizer(ABC):
    """A framework's own optimizer, with its own scheduler if it has one. Making one changes nothing."""

    kind: str
    """Framework and class, such as `torch.AdamW`. A checkpoint loads only into the same kind."""
    weights: Sequence[Weight]
    """The trainable weights that it updates."""

    @abstractmethod
    def rate(self) -> Tensor:
        """Traced. The float32 rate that the next update will use, before a neutral schedule's factor."""

    @abstractmethod
    def apply(
        self,
        gradients: Gradients,
        factor: Tensor | None,
        gate: Tensor | None,
        used: Mapping[Weight, Tensor],
    ) -> None:
        """Traced. Update each weight's `master`, or else its `stored`, and advance the scheduler.

        `factor` multiplies the rate.
        Where `gate` is given and false, nothing may change, moments and counters included. A weight
        in `used` had a gradient in this window only if its flag holds; if not, it and its moments stay.
        """

    @abstractmethod
    def state(self) -> tuple[dict[str, Array], Any]:
        """Host. Its state as arrays, keyed by `Weight.name` and the like, and a JSON value for the rest."""

    @abstractmethod
    def loader(self, arrays: Mapping[str, Array], rest: Any) -> Callable[[], None]:
        """Host. Check a saved `state`, raising CheckpointError, and return the action that loads it."""


class Backend(ABC):
    """One run's view of its models. Making one only inspects them: `install` is the first change."""

    ops: Ops
    weights: Sequence[Weight]
    """All floating parameters, frozen ones too, in the model's own order."""

    pack_limit: int = 2**18
    """Small tensors are joined into vectors of at most this many elements, to save operations."""

    replicas: Replicas | None = None
    """The distributed engine that the models are wrapped in, if there is more than one replica."""

    exact_kernels: bool = False
    """Whether `kernel` gives the formula's own bits, so that `exact` may use it too."""

    counts_on_host: bool = False
    """Whether the host sees every step run, so that it knows a window's end without asking the device."""

    # Set-up

    @abstractmethod
    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        """Adapt the framework's optimizer and scheduler, or refuse them with an AmpError."""

    @abstractmethod
    def install(self) -> None:
        """Prepare the models and the adapted optimizers. Every check has passed by now."""

    @abstractmethod
    def restore(self, values: Mapping[Weight, Array]) -> None:
        """Host. Undo `install`, and put these float32 values into the models' parameters."""

    @abstractmethod
    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        """New state, filled with one value. `name` is unique in this run, and may hold any character."""

    def cell_like(self, name: str, weight: Weight) -> Cell:
        """New float32 zeros, shaped and sharded as a weight is."""
        return self.cell(name, weight.stored.shape, "float32")

    def write_all(self, cells: Sequence[Cell], values: Sequence[Tensor]) -> None:
        """Traced. `Cell.write` for each pair, in one kernel if the framework has one."""
        for cell, value in zip(cells, values, strict=True):
            cell.write(value)

    def clear_all(self, cells: Sequence[Cell]) -> None:
        """Traced. Fill float32 cells with zeros."""
        for cell in cells:
            cell.write(self.ops.zeros(cell.shape))

    def add_scaled(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
    ) -> Sequence[Weight]:
        """Traced. A fused `sum += gradient * factor`, for `native`. Returns the weights that it left alone."""
        return list(gradients)

    def possibly_written(self, weights: Sequence[Weight]) -> Sequence[Weight]:
        """Traced. Of these weights, leave out any whose parameter is known to be its master's rounding."""
        return weights

    def kernel(self, optimizer: Optimizer) -> Kernel | None:
        """A fused kernel for a neutral optimizer's formula."""
        return None

    def pieces(self) -> Sequence[Piece]:
        """Every weight and floating buffer in the common layout, by layer, in the model's own order."""
        cells = {w.name: w.stored for w in self.weights}
        cells |= {b.name: b.cell for b in self.buffers() if b.undo and "float" in b.cell.dtype}
        return [
            Piece(name.rpartition(".")[0], "other", name.rpartition(".")[2], name, cell.full_shape)
            for name, cell in cells.items()
        ]

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        """Eagerly: pass each stock layer's output to `keep` as it is made, channels first, by `Piece.layer`."""
        raise SettingError("This backend cannot record the outputs of layers.")

    @abstractmethod
    def buffers(self) -> Sequence[Buffer]:
        """Traced. The models' buffers as they are now."""

    @abstractmethod
    def check_models(self) -> None:
        """Raise an AmpError if a weight was added, replaced, moved or unfrozen since set-up."""

    # Forward and backward

    @abstractmethod
    def autocast(self, casting: Casting) -> AbstractContextManager[None]:
        """Traced. A region, on this thread only, that follows `casting`. Regions nest."""

    @abstractmethod
    def outside(self) -> AbstractContextManager[None]:
        """Traced. Suspend this thread's open regions while the core works, and drop their working copies.

        Users call `update` and the like inside a region, and the next forward pass must see the result.
        """

    def unrounded(self) -> AbstractContextManager[None]:
        """Traced. While it lasts, weights stored in half are float32, and so are their gradients."""
        return nullcontext()

    def recording(self) -> AbstractContextManager[Any]:
        """Traced. Record for differentiation; what it yields is passed to `backward` as `tape`."""
        return nullcontext()

    @abstractmethod
    def scalar(self, value: object, what: str) -> Tensor:
        """Traced. The framework's one-element tensor as a scalar outside autodiff; else an AmpError."""

    @abstractmethod
    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        """Traced. The dense gradient of loss * scale for each trainable weight; None for an unused one.

        The product is formed in float32 or wider, and recomputed blocks follow `casting`. Gradients that
        the user's own backward pass left on the weights are an AmpError.
        """

    def clear_gradients(self) -> None:  # noqa: B027 - only frameworks that keep gradients on weights need it
        """Traced. Take what `backward` left off the weights; an AmpError if the user has changed it."""

    def detach(self, extras: Any) -> Any:
        """Traced. The loss function's extras, holding no autodiff graph."""
        return extras

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Traced. A float64 vector, finite exactly where the tensor is. float64 throughout under `exact`."""
        wide = (self.ops.cast(tensor, "float64") for tensor in tensors)
        return self.ops.pack([self.ops.sum(x * x) for x in wide])

    def peaks(self, tensors: Sequence[Tensor]) -> Tensor:
        """Traced. A float32 vector of each tensor's largest magnitude."""
        return self.ops.pack([self.ops.max(self.ops.abs(self.ops.cast(t, "float32"))) for t in tensors])

    # Running the step

    @abstractmethod
    def tracing(self) -> bool:
        """Whether operations are now being recorded into a graph rather than run."""

    @abstractmethod
    def peek(self, flag: Tensor) -> bool | None:
        """Traced. A bool scalar's value if reading it costs nothing, as eagerly on a CPU; else None."""

    def when(self, flag: Tensor, action: Callable[[Tensor | None], None]) -> None:
        """Traced. Branch and call `action(None)` if `flag` holds, or call `action(flag)`, which selects."""
        known = self.peek(flag)
        if known is None:
            action(flag)
        elif known:
            action(None)

    def run(self, work: Callable[[], Fields]) -> Fields:
        """Run or trace `work`. In a graph, fetching any field must run all of it, in order."""
        return work()

    def run_step(
        self,
        work: Callable[[tuple[Any, ...], Any, Any], Fields],
        batch: tuple[Any, ...],
        weight: Any,
        scale: Any,
    ) -> Fields:
        """`run` for a whole step. A backend that drives several replicas gives each its part of the values."""
        return self.run(lambda: work(batch, weight, scale))

    def run_update(self, update: Callable[[Fields], Fields], inputs: Fields) -> Fields:
        """Traced. Run all that follows the backward pass.

        `update` is the same function on every call and depends on `inputs` alone (tensors, None, and one
        list of both), so an eager backend may compile it once for each pattern of None.
        """
        return update(inputs)

    @abstractmethod
    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> Callable[[tuple[Any, ...], Tensor, Tensor], Fields]:
        """`step` for this loss as a compiled function of (batch, weight, scale), or an AmpError."""

    # Results

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array | None:
        """Wait for a tensor's value; None for a symbolic one."""

    def report(self, fields: Fields, reader: Reader) -> Report:
        """Traced. Override to return a subclass that the framework's graphs can pass around."""
        return Report(fields, reader)

    def watch(self, tensor: Tensor, on_read: Callable[[], None]) -> Tensor:
        """A report's field for the user. `on_read` waits for the device; call it by the time they read."""
        on_read()
        return tensor


def join_names(*parts: str) -> str:
    """A dotted name from the parts that are not empty."""
    return ".".join(part for part in parts if part)
