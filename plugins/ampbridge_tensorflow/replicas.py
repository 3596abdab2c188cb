"""Data parallelism under MirroredStrategy and MultiWorkerMirroredStrategy.

A replica cannot wait for the others inside a `tf.cond`. So the replicas synchronise first, and the branch
that decides whether anything is sent is built once, for all of this process's replicas.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf
from tensorflow.autograph.experimental import do_not_convert

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import (
    Array,
    Cell,
    CompiledFunction,
    Reader,
    Record,
    Replicas,
    Report,
    Shape,
    StepFunction,
    StepResult,
    Tensor,
    Weight,
    gather_text,
)
from ampbridge_tensorflow.compiling import GraphReport
from ampbridge_tensorflow.private import compilers
from ampbridge_tensorflow.private.variables import replica_index
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import VariableCell, new_cell

_NO_XLA = (
    "XLA cannot compile a step under a distribution strategy, because the replicas synchronise during it. "
    "Use mode='graph', or tf.function without jit_compile."
)


def _parts(value: Any) -> Sequence[Any]:
    return value.values if strategies.is_per_replica(value) else (value,)


def _pick(structure: Any, index: int) -> Any:
    return tf.nest.map_structure(lambda v: v.values[index] if strategies.is_per_replica(v) else v, structure)


@do_not_convert
def _as_float(value: Any) -> Tensor:
    return None if value is None else tf.cast(tf.reshape(value, ()), tf.float32)


@do_not_convert
def _local_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a report's fields as the caller should see them.

    A replica sees its own. Outside the replicas, the loss is their weighted mean, the extras hold a value
    for each, and the other fields, on which all agree, are the first replica's.
    """
    if strategies.in_replica():
        return dict(_pick(dict(fields), replica_index()))
    merged = {name: value if name == "extras" else _pick(value, 0) for name, value in fields.items()}
    if strategies.is_per_replica(fields.get("loss")):
        losses = tf.stack(_parts(fields["loss"]))
        shares = tf.stack(_parts(fields.get("share", 1.0))) + tf.zeros_like(losses)
        total = tf.reduce_sum(tf.where(shares > 0, losses * shares, 0.0))
        merged["loss"] = tf.math.divide_no_nan(total, tf.reduce_sum(shares))
    return merged


class SharedReport(GraphReport):
    """One report for all of a process's replicas, so that `strategy.run` returns it as it is."""

    def __init__(self, fields: Mapping[str, Any], reader: Reader) -> None:
        self._all, self.reader = fields, reader

    @property
    def fields(self) -> Mapping[str, Any]:  # type: ignore[override]
        return cast(Mapping[str, Any], _local_fields(self._all))

    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        return self.reader, (dict(self.fields if strategies.in_replica() else self._all),)


class TensorFlowReplicas(Replicas):
    """The replicas of a distribution strategy.

    Args:
        strategy: The strategy that the model was built under.
        policy: The run's policy, which chooses the type in which gradients are sent.
    """

    def __init__(self, strategy: Any, policy: Policy) -> None:
        self._strategy = strategy
        self._dtype = tf.as_dtype(policy.dtype) if policy.reduce_in_half else tf.float32
        self._devices = strategy.extended.worker_devices
        self.count = strategy.num_replicas_in_sync
        self._process = self.share_text(self._devices[0]).index(self._devices[0])
        self.is_first = self._process == 0

    # Running

    def run(self, work: Callable[..., Record], *arguments: Any) -> Record:
        """Run `work` in this replica. If called outside, run it in every replica on its part of the arguments."""
        if strategies.in_replica():
            return work(*arguments)
        return cast(Record, _local_fields(self._strategy.run(work, args=arguments)))

    def run_step(self, work: CompiledFunction, batch: tuple[Any, ...], weight: Any, scale: Any) -> StepResult:
        """`run` a whole step. Its result also holds each replica's `share` of the reported loss."""

        def in_replica(batch: tuple[Any, ...], weight: Any, scale: Any) -> StepResult:
            return cast(StepResult, {**work(batch, weight, scale), "share": _as_float(weight)})

        return self.run(in_replica, batch, weight, scale)

    def replicated(self, step: StepFunction, mode: str | None) -> StepFunction:
        """Return a step that runs in every replica, to be compiled in `mode`."""
        if mode == "xla":
            raise SettingError(_NO_XLA)

        def everywhere(loss_fn: Callable[..., Any], *arguments: Any) -> StepResult:
            return self.run_step(
                lambda batch, *numbers: step(loss_fn, batch, *map(_as_float, numbers)), *arguments
            )

        return everywhere

    @do_not_convert
    def report(self, fields: StepResult, reader: Reader) -> Report:
        """Return the user's report. Inside `strategy.run`, all of this process's replicas share one."""
        if not strategies.in_replica():
            return GraphReport(fields, reader)

        def share(_: Any, all_fields: StepResult) -> Callable[[], Report]:
            shared = SharedReport(all_fields, reader)
            return lambda: shared  # TensorFlow would take a bare report apart again.

        return cast(Report, tf.distribute.get_replica_context().merge_call(share, args=(fields,))())

    # Reducing

    @do_not_convert
    def _means(self, tensors: Sequence[Tensor], dtype: tf.DType, when: Tensor | None) -> list[Tensor]:
        if compilers.is_compiled_by_xla():
            raise AmpError(_NO_XLA)
        if not strategies.in_replica():
            raise AmpError("Under a strategy, call amp.backward and amp.update inside strategy.run.")
        # Divide before summing, so that a half-precision sum cannot overflow.
        shares = [tf.cast(tensor / self.count, dtype) for tensor in tensors]
        sums = tf.distribute.get_replica_context().merge_call(_sums, args=(shares, when))
        return [tf.cast(copies[replica_index()], tf.float32) for copies in sums]

    def mean(self, vector: Tensor, when: Tensor | None) -> Tensor:
        return self._means([vector], tf.float32, when)[0]

    def mean_gradients(self, gradients: Mapping[Weight, Tensor], when: Tensor | None) -> dict[Weight, Tensor]:
        return dict(zip(gradients, self._means(list(gradients.values()), self._dtype, when), strict=True))

    # On the host

    def own_cell(self, name: str, shape: Shape, dtype: str) -> Cell:
        return new_cell(shape, dtype, strategy=self._strategy)

    def _gather(self, arrays: Sequence[Array]) -> Array:
        """Take one array for each of this process's replicas, and concatenate those of all processes."""
        with strategies.scope_of(self._strategy):
            if self.count == len(self._devices):
                return np.concatenate(arrays)
            parts = iter(zip(self._devices, arrays, strict=True))

            def place(_: Any) -> tf.Tensor:
                device, array = next(parts)
                with tf.device(device):
                    return tf.identity(array)

            values = self._strategy.experimental_distribute_values_from_function(place)
            return np.array(self._strategy.gather(values, axis=0))

    def collect(self, cell: Cell) -> list[Array]:
        copies = strategies.copies_of(cast(VariableCell, cell).variable)
        rows = self._gather([VariableCell(copy, cell.dtype).numpy()[None] for copy in copies])
        return [np.asarray(row) for row in rows]

    def distribute(self, cell: Cell, values: Sequence[Array]) -> None:
        copies = strategies.copies_of(cast(VariableCell, cell).variable)
        for index, copy in enumerate(copies, self._process * len(self._devices)):
            VariableCell(copy).load(values[index])

    def share_text(self, text: str) -> list[str]:
        devices = len(self._devices)
        return gather_text(text, lambda vector: list(self._gather([vector[None]] * devices)[::devices]))


def _sums(strategy: Any, values: list[Any], when: Any) -> list[list[Tensor]]:
    """All-reduce the values, and return a copy of each sum for each of this process's devices."""

    def copies(values: list[Any]) -> list[list[Tensor]]:
        return [list(strategy.experimental_local_results(value)) for value in values]

    def reduce() -> list[list[Tensor]]:
        pairs = [(value, value if strategies.is_per_replica(value) else value.device) for value in values]
        return copies(strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs))

    if when is None:
        return reduce()
    due = strategy.experimental_local_results(when)[0]
    return list(tf.cond(due, reduce, lambda: copies(values)))
