"""Fused kernels for large tensors. Small tensors cost little, so they are left to the core.

TensorFlow's own operations make a pass over the memory, and a temporary, for each term of a formula. XLA
fuses the core's formula into loops that write in place, whatever mode the rest of the step is in.
"""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from ampbridge import Policy
from ampbridge.backend import Arithmetic, Cell, ExactArithmetic, KernelUpdate, Tensor, Weight
from ampbridge.optim import Optimizer
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.ops import TensorFlowOps
from ampbridge_tensorflow.private import compilers, tapes
from ampbridge_tensorflow.state.cells import variable_of


def _wide_sum(tensor: Tensor) -> Tensor:
    wide = tf.cast(tensor, tf.float64)
    return tf.reduce_sum(wide * wide)


_fused_wide_sum = compilers.xla_function(_wide_sum)


def sums_of_squares(tensors: Sequence[Tensor], *, exact: bool) -> Tensor:
    """Return each tensor's sum of squares in float64. Under `native`, a CPU first tries float32."""
    large = {i: t for i, t in enumerate(tensors) if devices.is_worth_fusing(t.shape)}

    def widely() -> list[Tensor]:
        return [_fused_wide_sum(tensor) for tensor in large.values()]

    with tapes.not_recording():
        if not large or exact or devices.has_gpu():  # A branch would wait for the device.
            sums = widely()
        else:
            quick = [2 * tf.cast(tf.nn.l2_loss(tf.cast(t, tf.float32)), tf.float64) for t in large.values()]
            total = tf.add_n(quick)
            # Outside these limits a square may have left float32's range, though no value has.
            sums = tf.cond(tf.logical_and(total > 1e-20, total < 1e38), lambda: quick, widely)
    found = dict(zip(large, sums, strict=True))
    return tf.stack([found[i] if i in found else _wide_sum(tensor) for i, tensor in enumerate(tensors)])


def peak(tensor: Tensor) -> Tensor:
    """Return the largest magnitude, without the temporary that `tf.abs` would need."""
    return tf.cast(tf.maximum(tf.reduce_max(tensor), -tf.reduce_min(tensor)), tf.float32)


def add_scaled(
    sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
) -> list[Weight]:
    """Do `sum += gradient * factor` in place with the kernel of plain SGD. Return the weights left undone."""
    large = {w: g for w, g in gradients.items() if devices.is_worth_fusing(w.stored.shape)}
    for weight, gradient in large.items():
        handle, wide = variable_of(sums[weight]).handle, tf.cast(gradient, tf.float32)
        tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=-factor, delta=wide)
    return [weight for weight in gradients if weight not in large]


class FusedUpdate:
    """A neutral optimizer's own formula, compiled by XLA once for each shape.

    Args:
        optimizer: The optimizer whose formula is compiled.
        policy: The run's policy, which chooses the arithmetic.
    """

    def __init__(self, optimizer: Optimizer, policy: Policy) -> None:
        self._optimizer, self._keeps_masters = optimizer, policy.master_weights
        self._f = (ExactArithmetic if policy.arithmetic == "exact" else Arithmetic)(TensorFlowOps())
        self._compiled = compilers.xla_function(self._update)

    def __call__(self, job: KernelUpdate) -> Sequence[Weight]:
        rest, numbers = [], (job.gradients.multiplier, job.lr, job.weight_decay, job.count, job.gate)
        for weight, gradient in job.gradients.scaled.items():
            is_master = weight.stored.dtype == "float32" and (self._keeps_masters or not weight.half)
            if not is_master or not devices.is_worth_fusing(weight.stored.shape):
                rest.append(weight)
                continue
            variables = [variable_of(cell) for cell in (weight.stored, *(slot[weight] for slot in job.slots))]
            with tapes.not_recording():
                self._compiled(variables, gradient, *numbers)
        return rest

    def _update(
        self,
        variables: list[tf.Variable],
        gradient: Tensor,
        multiplier: Tensor,
        lr: Tensor,
        decay: float,
        count: Tensor,
        gate: Tensor | None,
    ) -> None:
        f, old = self._f, [variable.read_value() for variable in variables]
        formula = self._optimizer.formula(f, lr, decay, count)
        weight, slots = formula(old[0], f.mul(f.take(gradient), multiplier), old[1:])
        for variable, before, after in zip(variables, old, (weight, *slots), strict=True):
            variable.assign(after if gate is None else tf.where(gate, after, before), read_value=False)
