"""The Backend interface for TensorFlow.

A user's `tf.function` converts everything that it calls with AutoGraph, and the conversion has to reach their
loss function by way of `run`. The other large methods never branch on a tensor in Python, so they opt out with
`do_not_convert`, which saves the time that converting them would take.
"""

import contextlib
import copy
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, cast

import keras
import numpy as np
import tensorflow as tf
from tensorflow.autograph.experimental import do_not_convert

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import (
    Array,
    Backend,
    Buffer,
    Casting,
    Cell,
    CompiledFunction,
    DrawKey,
    Draws,
    KernelOffer,
    Masks,
    MicroBatch,
    NativeOptimizer,
    Piece,
    Probe,
    Reader,
    Record,
    Report,
    Shape,
    StepFunction,
    StepResult,
    Tensor,
    Weight,
    refusals,
)
from ampbridge.optim import Optimizer
from ampbridge_tensorflow import compiling, devices, draws, gradients, layout
from ampbridge_tensorflow.autocast import datasets, patching, probing, scope
from ampbridge_tensorflow.autocast.context import AutocastContext
from ampbridge_tensorflow.autocast.interception import PATCHES
from ampbridge_tensorflow.autocast.layers import layer_patches, module_patches
from ampbridge_tensorflow.autocast.rounding import map_floating
from ampbridge_tensorflow.dropout import patches as dropout_patches
from ampbridge_tensorflow.dropout import seeding
from ampbridge_tensorflow.kernels import fused, low_precision
from ampbridge_tensorflow.model import Models
from ampbridge_tensorflow.ops import TensorFlowOps
from ampbridge_tensorflow.optimizers.base import Succession, TensorFlowOptimizer
from ampbridge_tensorflow.optimizers.keras_optimizer import KerasOptimizer
from ampbridge_tensorflow.optimizers.v1_optimizer import V1Optimizer
from ampbridge_tensorflow.private import compilers, functions, generators, legacy_keras, tapes, undo_point
from ampbridge_tensorflow.private.variables import KerasVariable
from ampbridge_tensorflow.replicas import TensorFlowReplicas
from ampbridge_tensorflow.state import sessions, strategies
from ampbridge_tensorflow.state.cells import new_cell, unwrap, variable_of


class TensorFlowBackend(Backend):
    """One run's view of its Keras models and TensorFlow modules.

    Args:
        models: The built models, layers or modules.
        policy: The run's policy.
        earlier: The backend that this one takes over from, after the models have changed.
        trained: As in `successor`.
    """

    replicas: TensorFlowReplicas | None
    changes_while_tracing = True
    seeds_dropout = True
    memory_errors = (MemoryError, tf.errors.ResourceExhaustedError)

    def __init__(
        self,
        models: Sequence[object],
        policy: Policy,
        earlier: Self | None = None,
        trained: Collection[str] = (),
    ) -> None:
        with scope.suspended():
            self._models: Models = Models(models, policy, earlier._models if earlier else None, trained)
        strategy = self._models.strategy
        if earlier is not None:
            self.replicas = earlier.replicas
        else:
            self.replicas = None if strategy is None else TensorFlowReplicas(strategy, policy)
        self._policy = policy
        self.ops = TensorFlowOps(exact=policy.arithmetic == "exact")
        self.weights, self.inherited = list(self._models.variables), self._models.inherited
        self._trainable = {w: variable for w, variable in self._models.variables.items() if w.trainable}
        self._fuses = strategy is not None or devices.are_on_default_device(
            map(unwrap, self._trainable.values())
        )
        self._patches = {**PATCHES, **layer_patches(policy.casting, self._models.layers)}
        if policy.arithmetic == "exact":
            self._patches |= datasets.PATCHES
        self._can_change = tf.compat.v1.executing_eagerly_outside_functions()
        self._optimizers: list[TensorFlowOptimizer] = []
        self._earlier_optimizers: list[TensorFlowOptimizer] = earlier._optimizers if earlier else []
        self._update: Callable[[MicroBatch], StepResult] | None = None
        self._variables: Callable[[], list[tf.Variable]] = list

    # Set-up

    def native_optimizer(self, optimizer: object, scheduler: object | None) -> NativeOptimizer:
        if legacy_keras.is_optimizer(optimizer):
            raise SettingError(
                f"This {type(optimizer).__name__} is an optimizer of tf-keras, which cannot be used. One from "
                "keras.optimizers (Keras 3) or from ampbridge.optim trains a tf-keras model too."
            )
        earlier = next((o for o in self._earlier_optimizers if o.optimizer is optimizer), None)
        succession = None if earlier is None else Succession(earlier, self.inherited)
        may_fuse = self._fuses and self._policy.arithmetic == "native"
        self._optimizers.append(
            KerasOptimizer(optimizer, scheduler, self._trainable, succession, may_fuse=may_fuse)
            if isinstance(optimizer, keras.Optimizer)
            else V1Optimizer(optimizer, scheduler, self._trainable, succession)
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
        self._earlier_optimizers = []

    def restore(self, values: Mapping[Weight, Array]) -> None:
        for weight in self._trainable:
            weight.stored.load(values[weight])

    def cell(self, name: str, shape: Shape, dtype: str, fill: float = 0) -> Cell:
        return new_cell(shape, dtype, fill, self._models.strategy)

    def half_cell_like(self, name: str, weight: Weight, dtype: str) -> Cell:
        return self.cell(name, weight.stored.shape, dtype)

    def attach_state(self, cells: Callable[[], Mapping[str, Cell]]) -> None:
        self._variables = lambda: [variable_of(cell) for cell in cells().values()]

    def pieces(self) -> Sequence[Piece]:
        return layout.pieces(self._models)

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        return layout.capture(self._models, keep)

    def tensor_of(self, array: Array) -> Tensor:
        return tf.constant(array)

    call_model = staticmethod(layout.call_model)
    layer_text = staticmethod(layout.layer_text)

    def buffers(self) -> Sequence[Buffer]:
        return self._models.buffers

    @do_not_convert
    def check_models(self) -> None:
        self._models.check(buffers_too=self._can_change and not strategies.in_replica())

    def successor(self, trained: Collection[str]) -> Self | None:
        if not self._can_change:  # A v1 graph's new variables would need their initialisers run.
            return None
        if self.replicas is not None and strategies.in_replica():
            raise AmpError(
                "The model has changed, and a run cannot follow that inside strategy.run. Read "
                "amp.trainable_names outside it first, which takes the change in."
            )
        return type(self)(self._models.roots, self._policy, self, trained)

    @do_not_convert
    def frozen_now(self) -> Collection[Weight]:
        return self._models.frozen

    @do_not_convert
    def on_host(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], tf.init_scope())

    # Forward and backward

    @do_not_convert
    def autocast(self, casting: Casting) -> AbstractContextManager[None]:
        models = self._models
        context = AutocastContext(casting, models.tags, models.verdicts, models.islands)
        if seeding.thread.seeding is None:
            return scope.opened(context, self._patches)
        return scope.opened(context, self._patches | dict(dropout_patches.patches()))

    @do_not_convert
    def dropping(self, masks: Masks) -> AbstractContextManager[None]:
        return seeding.dropping(masks)

    @do_not_convert
    def current_masks(self) -> Masks | None:
        return None if seeding.thread.seeding is None else seeding.thread.seeding.masks

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        with scope.suspended(), sessions.batched(self._variables):
            yield

    @do_not_convert
    def recording(self) -> AbstractContextManager[Any]:
        return gradients.recording(list(self._trainable.values()))

    @do_not_convert
    def scalar(self, value: object, what: str) -> Tensor:
        if strategies.is_per_replica(value) and not strategies.in_replica():
            return value
        if not isinstance(value, tf.Tensor | tf.Variable | KerasVariable):
            raise refusals.not_a_scalar(what, "TensorFlow", value, is_tensor=False)
        if value.shape.rank is not None and any(size not in (1, None) for size in value.shape):
            raise refusals.not_a_scalar(what, "TensorFlow", value, is_tensor=True)
        return tf.stop_gradient(tf.reshape(value, ()))

    @do_not_convert
    def backward(
        self, loss: Tensor, scale: Tensor, casting: Casting, tape: Any, retain_graph: bool = False
    ) -> list[Tensor | None]:
        gradients.check_tape(tape, retain_graph)
        if self.replicas is not None:  # Without replicas, the core has looked since the forward pass.
            self._models.check(buffers_too=False)
        training = {w: variable for w, variable in self._trainable.items() if w not in self._models.frozen}
        found = gradients.scaled_gradients(tape, loss, scale, list(training.values()))
        return list(map(dict(zip(training, found, strict=True)).get, self._trainable))

    def clear_gradients(self) -> None:
        """Nothing is left on the weights. AutoGraph warns about a method that is only a docstring."""
        return

    @do_not_convert
    def detach(self, extras: Any) -> Any:
        return extras if extras is None else map_floating(tf.stop_gradient, extras)

    def require_diagnosable(self) -> None:
        if self.replicas is not None:
            raise refusals.cannot_diagnose("a model under a distribution strategy")

    @contextlib.contextmanager
    def trial(self, policy: Policy | None, probe: Probe) -> Iterator[Self]:
        backend = copy.copy(self) if policy is None else type(self)(self._models.roots, policy)
        layers = backend._models.layers
        backend._patches = {**backend._patches, **module_patches(layers)}
        with probing.watching(probe, {id(layer): name for name, layer in layers}, backend._models.verdicts):
            yield backend

    save_generators = staticmethod(generators.save)
    values_of = staticmethod(probing.values_of)

    # Stochastic rounding

    philox_draws = staticmethod(do_not_convert(draws.philox_draws))

    @do_not_convert
    def quick_draws(self, key: DrawKey, site: int, weight: Weight) -> Draws:
        return draws.as_stored(key, site, weight.stored.shape)

    # Fast paths

    @property
    def pack_limit(self) -> int:  # type: ignore[override]
        """XLA would fuse a pack into each of its parts, in quadratic time. Under `exact`, barriers prevent that."""
        return (
            1
            if compilers.is_compiled_by_xla() and self._policy.arithmetic == "native"
            else Backend.pack_limit
        )

    add_scaled = staticmethod(do_not_convert(fused.add_scaled))
    peaks = staticmethod(do_not_convert(fused.peaks))

    def kernel_offers(self, optimizer: Optimizer) -> Sequence[KernelOffer]:
        if not self._fuses:
            return []
        exact = self._policy.arithmetic == "exact"
        offers = [
            KernelOffer(do_not_convert(fused.update_kernel(optimizer, exact=exact)), ["float32"], exact=True)
        ]
        if self._policy.rounding != "nearest" or optimizer.moments != "float32":
            kernel = do_not_convert(low_precision.update_kernel(optimizer, exact=exact))
            offers.append(
                KernelOffer(
                    kernel, ["float32", "rounded", "half", "half_with_master"], exact=True, low_precision=True
                )
            )
        return offers

    @do_not_convert
    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        return fused.sums_of_squares(tensors, exact=self._policy.arithmetic == "exact")

    # Running the step

    @do_not_convert
    def save_modes(self) -> Callable[[], None]:
        unwind, restore_tapes, restore_scope = undo_point(), tapes.saved(), scope.saved()

        def restore() -> None:
            patching.release_lock()
            unwind()
            restore_tapes()
            restore_scope()

        return restore

    def tracing(self) -> bool:
        return not tf.executing_eagerly()

    @do_not_convert
    def before_each_run(self, action: Callable[[], None]) -> bool:
        if self._can_change:  # A session runs no Python.
            functions.before_each_call(action)
        return bool(self._can_change)

    def peek(self, flag: Tensor) -> bool | None:
        return bool(flag) if tf.executing_eagerly() and not devices.has_gpu() else None

    @do_not_convert
    def when(self, flag: Tensor, action: Callable[[Tensor | None], None]) -> None:
        tf.cond(flag, lambda: action(None), lambda: None)

    def run(self, work: Callable[[], Record]) -> Record:
        if self.replicas is not None:
            return self.replicas.run(work)
        # In a v1 graph, a function call runs all its writes in order, whichever result is fetched.
        return cast(Record, tf.function(work)()) if compiling.in_v1_graph() else work()

    def run_step(self, work: CompiledFunction, batch: tuple[Any, ...], weight: Any, scale: Any) -> StepResult:
        if self.replicas is None:
            return self.run(lambda: work(batch, weight, scale))
        return self.replicas.run_step(work, batch, weight, scale)

    @do_not_convert
    def run_update(self, update: Callable[[MicroBatch], StepResult], inputs: MicroBatch) -> StepResult:
        if self._update is None:
            self._update = compiling.retracing(lambda: tf.function(update, autograph=False), self._settings)
        with tapes.not_recording():  # A tape that is still open must not differentiate the update.
            builtin = all(optimizer.is_builtin() for optimizer in self._optimizers)
            if self.tracing() or self.replicas is not None or not builtin:
                return update(inputs)
            return self._update({**inputs, "weight": compiling.weight_or_one(inputs["weight"])})

    def _settings(self) -> Hashable:
        return self._models.frozen, *(optimizer.settings() for optimizer in self._optimizers)

    def compile(
        self, step: StepFunction, loss_fn: Callable[..., Any], mode: str | None, options: Mapping[str, Any]
    ) -> CompiledFunction:
        if self.replicas is not None:
            step = self.replicas.replicated(step, mode)

        def state() -> Hashable:
            return self._settings(), self._models.trainable_layers

        compiled = compiling.compile_step(step, loss_fn, mode, options, state, bool(self.replicas))
        return cast(CompiledFunction, do_not_convert(compiled))

    # Results

    def to_numpy(self, tensor: Tensor) -> Array | None:
        return None if tf.is_symbolic_tensor(tensor) else np.array(tensor)

    def report(self, fields: StepResult, reader: Reader) -> Report:
        return (compiling.GraphReport if self.replicas is None else self.replicas.report)(fields, reader)
