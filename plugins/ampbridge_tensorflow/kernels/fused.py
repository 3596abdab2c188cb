"""Fused kernels for large tensors. Small tensors cost little, so they are left to the core.

TensorFlow's own operations make a pass over the memory, and a temporary, for each term of a formula. XLA
fuses the core's formula into loops that write in place, whatever mode the rest of the step is in.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from ampbridge.backend import Arithmetic, Cell, ExactArithmetic, Kernel, KernelUpdate, Storage, Tensor, Weight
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
    if exact:
        return tf.stack([found[i] if i in found else _wide_sum(tensor) for i, tensor in enumerate(tensors)])
    # A small tensor's cost is the number of its operations, and `l2_loss` is one. It gives half the sum.
    each = (found[i] if i in found else tf.nn.l2_loss(tf.cast(t, tf.float64)) for i, t in enumerate(tensors))
    return tf.stack(list(each)) * tf.constant(
        [1 if i in found else 2 for i in range(len(tensors))], tf.float64
    )


def peaks(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's largest magnitude, without the temporary that `tf.abs` would need."""
    highest, lowest = (
        tf.stack([tf.cast(extreme(t), tf.float32) for t in tensors])
        for extreme in (tf.reduce_max, tf.reduce_min)
    )
    return tf.maximum(highest, -lowest)


def _large(gradients: Mapping[Weight, Tensor]) -> dict[Weight, Tensor]:
    return {w: gradient for w, gradient in gradients.items() if devices.is_worth_fusing(w.stored.shape)}


def add_scaled(
    sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor
) -> list[Weight]:
    """Do `sum += gradient * factor` in place with the kernel of plain SGD. Return the weights left undone."""
    large = _large(gradients)
    for weight, gradient in large.items():
        handle, wide = variable_of(sums[weight]).handle, tf.cast(gradient, tf.float32)
        tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=-factor, delta=wide)
    return [weight for weight in gradients if weight not in large]


def update_kernel(optimizer: Optimizer, *, exact: bool) -> Kernel:
    """Compile a neutral optimizer's own formula with XLA, once for each shape.

    Args:
        optimizer: The optimizer whose formula is compiled.
        exact: Whether to compute in `exact` arithmetic.

    Returns:
        A kernel that updates the large weights, and returns the small ones.
    """
    f = (ExactArithmetic if exact else Arithmetic)(TensorFlowOps(exact=exact))

    @compilers.xla_function
    def update(storage: Storage, held: list[Any], slots: list[Any], gradient: Tensor, numbers: Any) -> None:
        multiplier, lr, weight_decay, count, gate = numbers
        old = [variable.read_value() for variable in held + slots]
        value, new_slots = optimizer.formula(f, lr, weight_decay, count)(
            storage.decode(f.ops, old[: len(held)]), f.mul(f.take(gradient), multiplier), old[len(held) :]
        )
        new = [*storage.encode(f.ops, value), *new_slots]
        for variable, before, after in zip(held + slots, old, new, strict=True):
            variable.assign(after if gate is None else tf.where(gate, after, before), read_value=False)

    def kernel(job: KernelUpdate) -> list[Weight]:
        numbers = job.gradients.multiplier, job.lr, job.weight_decay, job.count, job.gate
        large = _large(job.gradients.scaled)
        for weight, gradient in large.items():
            held = [variable_of(cell) for cell in job.storage.cells(weight)]
            with tapes.not_recording():
                update(
                    job.storage, held, [variable_of(slot[weight]) for slot in job.slots], gradient, numbers
                )
        return [weight for weight in job.gradients if weight not in large]

    return kernel
