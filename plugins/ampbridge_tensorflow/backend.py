"""The Backend interface for TensorFlow.

A user's `tf.function` puts all that it calls through AutoGraph, which has to reach their loss function by way
of `run`. The other large methods hold no branch on a tensor, and opt out.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import (
    Array,
    Backend,
    Buffer,
    Casting,
    Cell,
    Fields,
    Kernel,
    NativeOptimizer,
    Piece,
    Reader,
    Report,
    Shape,
    StepFunction,
    Tensor,
    Weight,
)
from ampbridge.optim import Optimizer
from ampbridge_tensorflow import devices, kernels, private, scope, sessions, strategies
from ampbridge_tensorflow.compiling import Traces, compile_step, in_v1_graph, share
from ampbridge_tensorflow.interception import PATCHES
from ampbridge_tensorflow.layers import layer_patches
from ampbridge_tensorflow.models import Models
from ampbridge_tensorflow.optimizers import KerasOptimizer, TensorFlowOptimizer
from ampbridge_tensorflow.region import Region, each
from ampbridge_tensorflow.replicas import NO_XLA, StrategyReplicas
from ampbridge_tensorflow.rounding import dense
from ampbridge_tensorflow.structure import stored
from ampbridge_tensorflow.tensors import GraphReport, TensorFlowOps, VariableCell, new_cell, to_numpy
from ampbridge_tensorflow.v1_optimizers import V1Optimizer

VERSION = str(tf.__version__)
_unconverted = tf.autograph.experimental.do_not_convert


class TensorFlowBackend(Backend):
    replicas: StrategyReplicas | None
    exact_kernels = True

    def __init__(self, models: Sequence[object], policy: Policy) -> None:
        with scope.suspended():
            self._models = Models(models, policy)
        strategy = self._models.strategy
        self.replicas = None if strategy is None else StrategyReplicas(strategy, policy)
        self._policy = policy
        self.ops = TensorFlowOps()
        self.weights = list(self._models.variables)
        self._trainable = [variable for w, variable in self._models.variables.items() if w.trainable]
        self._kernels = devices.has_half_kernels(policy.dtype)
        self._fuses = strategy is not None or devices.are_here(map(stored, self._trainable))
        self._patches = {**PATCHES, **layer_patches(policy.casting, self._models.modules)}
        self._optimizers: list[TensorFlowOptimizer] = []
        self._cells: list[Cell] = []
        self._update: Traces | None = None

    # Set-up

    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        variables, may_fuse = self._models.variables, self._fuses and self._policy.arithmetic == "native"
        self._optimizers.append(
            KerasOptimizer(optimizer, scheduler, variables, may_fuse=may_fuse)
            if isinstance(optimizer, keras.Optimizer)
            else V1Optimizer(optimizer, scheduler, variables)
        )
        built = (getattr(o.optimizer, "built", False) for o in self._optimizers)
        if len(self._optimizers) > 1 and not all(built):
            raise SettingError(
                "A Keras optimizer does not know its weights until it is built, and one of v1 never does. With "
                "several, use Keras's and call optimizer.build(variables) on each first."
            )
        return self._optimizers[-1]

    def install(self) -> None:
        for optimizer in self._optimizers:
            optimizer.install()

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight, value in values.items():
            weight.stored.load(value)

    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        self._cells.append(new_cell(shape, dtype, fill, self._models.strategy))
        return self._cells[-1]

    def _variables(self) -> list[tf.Variable]:
        """All that a checkpoint may read."""
        cells = [*self._cells, *(b.cell for b in self.buffers())]
        cells += [cell for w in self.weights for cell in (w.stored, w.master) if cell is not None]
        cells += [cell for optimizer in self._optimizers for cell in optimizer.cells().values()]
        return [cell.variable for cell in cells if isinstance(cell, VariableCell)]

    def kernel(self, optimizer: Optimizer) -> Kernel | None:
        fused: Kernel = _unconverted(kernels.FusedUpdate(optimizer, self._policy).__call__)
        return fused if self._fuses else None

    @_unconverted
    def add_scaled(
        self, sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
    ) -> Sequence[Weight]:
        return kernels.add_scaled(sums, gradients, factor)

    def pieces(self) -> Sequence[Piece]:
        from ampbridge_tensorflow import layout

        return layout.pieces(self._models)

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        from ampbridge_tensorflow import layout

        return layout.capture(self._models, keep)

    def buffers(self) -> Sequence[Buffer]:
        return self._models.buffers

    @_unconverted
    def check_models(self) -> None:
        self._models.check()

    # Forward and backward

    @_unconverted
    def autocast(self, casting: Casting) -> AbstractContextManager[None]:
        region = Region(casting, self._models.roles, self._models.verdicts, self._kernels)
        return scope.opened(region, self._patches)

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        with scope.suspended(), sessions.together(self._variables):
            yield

    @_unconverted
    def recording(self) -> AbstractContextManager[Any]:
        tape: AbstractContextManager[Any] = tf.GradientTape()
        unwatched = [strategies.local(stored(v)) for v in self._trainable if not stored(v).trainable]
        if unwatched:
            with tape as started:
                started.watch(unwatched)
        return tape

    @_unconverted
    def scalar(self, value: object, what: str) -> Tensor:
        if strategies.is_per_replica(value) and not strategies.in_replica():
            return value
        if not isinstance(value, tf.Tensor | tf.Variable | keras.Variable):
            got = f"a {type(value).__name__}"
        elif any(size not in (1, None) for size in (value.shape if value.shape.rank is not None else ())):
            got = f"shape {tuple(value.shape)}"
        else:
            return tf.stop_gradient(tf.reshape(value, ()))
        raise SettingError(f"{what} must be a TensorFlow tensor of one element, such as a mean; got {got}.")

    @_unconverted
    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        _check_tape(tape, retain_graph)
        self._models.check()  # The forward pass may have built a layer.
        # Seeding the backward pass with the scale is the same as multiplying the loss, and needs no tape.
        seed = tf.fill(tf.shape(loss), tf.cast(scale, loss.dtype))
        sources = [strategies.local(stored(v)) for v in self._trainable]
        found = tape.gradient(loss, sources, output_gradients=seed)
        return [
            None if gradient is None or not v.trainable else tf.ensure_shape(dense(gradient), v.shape)
            for v, gradient in zip(self._trainable, found, strict=True)
        ]

    def clear_gradients(self) -> None:
        """Nothing is left on the weights. AutoGraph warns about a method that is only a docstring."""
        return

    @_unconverted
    def detach(self, extras: Any) -> Any:
        return extras if extras is None else each(tf.stop_gradient, extras)

    @_unconverted
    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        return kernels.sums_of_squares(tensors, exact=self._policy.arithmetic == "exact")

    @_unconverted
    def peaks(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.stack([kernels.peak(tensor) for tensor in tensors])

    # Running the step

    def tracing(self) -> bool:
        return not tf.executing_eagerly()

    def peek(self, flag: Tensor) -> bool | None:
        return bool(flag) if tf.executing_eagerly() and not devices.has_gpu() else None

    @_unconverted
    def when(self, flag: Tensor, action: Callable[[Tensor | None], None]) -> None:
        tf.cond(flag, lambda: action(None), lambda: None)

    def run(self, work: Callable[[], Fields]) -> Fields:
        if self.replicas is not None:
            return self.replicas.run(work)
        # A function runs all its writes, in order, whichever of its results is fetched.
        fields: Fields = tf.function(work)() if in_v1_graph() else work()
        return fields

    def run_step(
        self,
        work: Callable[[tuple[Any, ...], Any, Any], Fields],
        batch: tuple[Any, ...],
        weight: Any,
        scale: Any,
    ) -> Fields:
        if self.replicas is None:
            return self.run(lambda: work(batch, weight, scale))

        def in_replica(batch: tuple[Any, ...], weight: Any, scale: Any) -> Fields:
            return {**work(batch, weight, scale), "share": self._as_float(weight)}

        return self.replicas.run(in_replica, batch, weight, scale)

    @_unconverted
    def _as_float(self, value: Any) -> Tensor:
        return None if value is None else tf.cast(tf.reshape(value, ()), tf.float32)

    @_unconverted
    def run_update(self, update: Callable[[Fields], Fields], inputs: Fields) -> Fields:
        if self._update is None:
            self._update = Traces(functools.partial(tf.function, update, autograph=False), self._settings)
        with private.not_recording():  # A tape that is still open must not differentiate the update.
            stock = all(optimizer.is_stock() for optimizer in self._optimizers)
            if self.tracing() or self.replicas is not None or not stock:
                return update(inputs)
            return self._update({**inputs, "weight": share(inputs["weight"])})

    def _settings(self) -> Hashable:
        return self._models.frozen(), *(optimizer.settings() for optimizer in self._optimizers)

    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> Callable[[tuple[Any, ...], Tensor, Tensor], Fields]:
        replicated = self.replicas is not None
        if replicated and mode == "xla":
            raise SettingError(NO_XLA)

        def everywhere(
            loss_fn: Callable[..., Any], batch: tuple[Any, ...], weight: Any, scale: Any
        ) -> Fields:
            def work(batch: tuple[Any, ...], weight: Any, scale: Any) -> Fields:
                return step(loss_fn, batch, self._as_float(weight), self._as_float(scale))

            return self.run_step(work, batch, weight, scale)

        whole = everywhere if replicated else step
        compiled: Callable[..., Fields] = _unconverted(
            compile_step(whole, loss_fn, mode, options, self._settings, replicated=replicated)
        )
        return compiled

    # Results

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return to_numpy(tensor)

    def report(self, fields: Fields, reader: Reader) -> Report:
        return GraphReport(fields, reader) if self.replicas is None else self.replicas.report(fields, reader)


def _check_tape(tape: Any, retain_graph: bool) -> None:
    if not isinstance(tape, tf.GradientTape):
        raise AmpError(
            "In TensorFlow amp.backward needs the tape that recorded the loss: compute the loss in "
            "`with tf.GradientTape() as tape, amp.autocast():`, then call amp.backward(loss, tape=tape)."
        )
    if in_v1_graph():
        raise AmpError(
            "A v1 graph would run the parts of a step in no order, or not at all. Use amp.step, or put "
            "autocast, backward and update in one tf.function."
        )
    if private.is_spent(tape) or (retain_graph and not private.is_persistent(tape)):
        raise AmpError(
            "This tape gives gradients only once, and only after it has recorded. For several losses from "
            "one forward pass use tf.GradientTape(persistent=True)."
        )
