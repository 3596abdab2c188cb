"""The fused update of a large weight under Kahan or stochastic rounding, or with bfloat16 moments."""

from typing import Any

import ml_dtypes
import tensorflow as tf

from ampbridge.backend import (
    FORMATS,
    Arithmetic,
    ExactArithmetic,
    Kernel,
    KernelUpdate,
    Storage,
    Tensor,
    Weight,
    change_of,
    kahan,
    stochastic,
)
from ampbridge.optim import Optimizer
from ampbridge_tensorflow import devices, draws
from ampbridge_tensorflow.ops import TensorFlowOps
from ampbridge_tensorflow.private import compilers, tapes
from ampbridge_tensorflow.state.cells import variable_of


class FusingOps(TensorFlowOps):
    """Rounds without a barrier, at which XLA would end its loop and make a temporary."""

    def round_half(self, x: Tensor, dtype: str) -> Tensor:
        info = ml_dtypes.finfo(FORMATS[dtype].dtype)
        normal = compilers.xla_reduce_precision(x, info.nexp, info.nmant)
        if not FORMATS[dtype].has_narrow_range:
            return normal
        unit = float(info.smallest_subnormal)
        return tf.where(tf.abs(x) < float(info.smallest_normal), tf.math.rint(x * (1 / unit)) * unit, normal)


def update_kernel(optimizer: Optimizer, *, exact: bool) -> Kernel:
    """Compile a neutral optimizer's formula and the core's roundings with XLA, once for each shape.

    Args:
        optimizer: The optimizer whose formula is compiled.
        exact: Whether to compute in `exact` arithmetic, with the specification's draws.

    Returns:
        A kernel that updates the large weights, and returns the small ones.
    """
    f = (ExactArithmetic if exact else Arithmetic)(FusingOps(exact=exact))
    count_of_slots, small_moments = len(optimizer.slots), optimizer.moments != "float32"

    @compilers.xla_function
    def update(
        storage: Storage, rounding: str, held: Any, slots: Any, gradient: Tensor, numbers: Any, drawn: Any
    ) -> None:
        multiplier, lr, weight_decay, count, gate = numbers
        before = [variable.read_value() for variable in held + slots]
        old = storage.decode(f.ops, before[: len(held)])
        old_slots = [tf.cast(slot, tf.float32) for slot in before[len(held) :]]
        if drawn is not None and not exact:
            drawn = draws.hashed(drawn, tuple(old.shape))
        settings = f, lr, weight_decay, count
        formula = change_of(optimizer, *settings) if rounding == "kahan" else optimizer.formula(*settings)
        value, new_slots = formula(old, f.mul(f.take(gradient), multiplier), old_slots[:count_of_slots])
        if small_moments:
            first, second, *others = new_slots
            second = stochastic(f, second, drawn[1], optimizer.moments)
            new_slots = [f.ops.round_half(first, optimizer.moments), second, *others]
        if rounding == "stochastic":
            value = stochastic(f, value, drawn[0], storage.dtype)
        elif rounding == "kahan":
            value, compensation = kahan(f, old, old_slots[-1], value, storage.dtype)
            new_slots = [*new_slots, compensation]
        new = [*storage.encode(f.ops, value), *new_slots]
        for variable, kept, result in zip(held + slots, before, new, strict=True):
            result = tf.cast(result, variable.dtype)
            variable.assign(result if gate is None else tf.where(gate, result, kept), read_value=False)

    def kernel(job: KernelUpdate) -> list[Weight]:
        low = job.low_precision
        assert low is not None
        numbers = job.gradients.multiplier, job.lr, job.weight_decay, job.count, job.gate
        columns = [*job.slots, *[low.compensations] * (low.rounding == "kahan")]
        large = {w: g for w, g in job.gradients.scaled.items() if devices.is_worth_fusing(w.stored.shape)}
        with tapes.not_recording():
            for weight, gradient in large.items():
                held = [variable_of(cell) for cell in job.storage.cells(weight)]
                slots, drawn = [variable_of(column[weight]) for column in columns], None
                if small_moments or low.rounding == "stochastic":
                    drawn = low.draws(weight) if exact else draws.hash_key(low.key, low.sites[weight])
                update(job.storage, low.rounding, held, slots, gradient, numbers, drawn)
        return [weight for weight in job.gradients if weight not in large]

    return kernel
