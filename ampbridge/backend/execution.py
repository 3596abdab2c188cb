"""A backend's third job: running the step eagerly or as a graph, and handing its results to the user."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ampbridge.backend.records import CompiledFunction, MicroBatch, StepFunction, StepResult
from ampbridge.backend.report import Reader, Report
from ampbridge.spec.ops import Array, Tensor

Record = TypeVar("Record", bound=Mapping[str, Any])
T = TypeVar("T")


class Execution(ABC):
    """Tracing, branching, compiling, and reading results."""

    counts_on_host: bool = False
    """Whether the host sees every step run, so that it knows a window's end without asking the device."""

    memory_errors: tuple[type[BaseException], ...] = (MemoryError,)
    """What the framework raises when memory runs out. In a compiled step that may strike the update."""

    def defers_alarms(self) -> bool:
        """Return whether the host may advance the alarms' counters later, from the outcome of this step.

        That saves operations on the device. It needs every step to be eager or to come from `compile`.
        """
        return False

    def save_modes(self) -> Callable[[], None]:
        """Return a function that puts this thread's modes, patches and tapes back as they are now.

        The core calls it after a failure, which may have struck at any line, even one that was putting a
        patch on or taking it off.
        """
        return lambda: None

    def untraced(self, work: Callable[[], T]) -> T:
        """Run `work` and return its result, hidden from a user's own compiler if that cannot follow a step."""
        return work()

    @abstractmethod
    def tracing(self) -> bool:
        """Return whether operations are now being recorded into a graph rather than run."""

    def before_each_run(self, action: Callable[[], None]) -> bool:
        """Have the user's own graph, which is being traced, call `action` on the host before each run, if it can.

        Equal actions may be given many times in one trace, and one call is enough. Return whether it will.
        """
        return False

    @abstractmethod
    def peek(self, flag: Tensor) -> bool | None:
        """Traced. Return the value of `flag` if reading it costs nothing, as eagerly on a CPU, or else None."""

    def when(self, flag: Tensor, action: Callable[[Tensor | None], None]) -> None:
        """Traced. Either branch and call `action(None)` if `flag` holds, or call `action(flag)`, which selects."""
        known = self.peek(flag)
        if known is None:
            action(flag)
        elif known:
            action(None)

    def run(self, work: Callable[[], Record]) -> Record:
        """Run or trace `work`, and return its result. In a graph, fetching any field must run all of it."""
        return work()

    def run_step(self, work: CompiledFunction, batch: tuple[Any, ...], weight: Any, scale: Any) -> StepResult:
        """`run` a whole step, which is `work(batch, weight, scale)`, and return its result.

        A backend that drives several replicas gives each its part of the values.
        """
        return self.run(lambda: work(batch, weight, scale))

    def run_update(self, update: Callable[[MicroBatch], StepResult], inputs: MicroBatch) -> StepResult:
        """Traced. Run all that follows the backward pass, and return its result.

        `update` is the same function on every call and depends on `inputs` alone, so an eager backend may
        compile it once for each pattern of None and of plain Python values among them.
        """
        return update(inputs)

    @abstractmethod
    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> CompiledFunction:
        """Return `step` for `loss_fn` as a compiled function. Refuse a `mode` or `options` with an AmpError."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array | None:
        """Wait for a tensor's value and return it. A symbolic tensor gives None."""

    def report(self, fields: StepResult, reader: Reader) -> Report:
        """Traced. Return `Report(fields, reader)`. Override it for a subclass that graphs can pass around."""
        return Report(fields, reader)

    def watch(self, tensor: Tensor, on_read: Callable[[], None]) -> Tensor:
        """Return `tensor`, a report's field, for the user.

        `on_read` waits for the device, so call it only when they read the value.
        """
        on_read()
        return tensor
