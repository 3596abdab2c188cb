"""Other frameworks' loss scalers as settings of `DynamicScale`, with their own arguments and defaults.

Two things differ on purpose: the scale never leaves float32's normal range, where the originals reach 0
or infinity and stay there; and it is float32 throughout, where several of them work in float64.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

from ampbridge.spec import checks
from ampbridge.spec.checks import FLOAT32_MAX, FLOAT32_TINY
from ampbridge.spec.errors import SettingError
from ampbridge.spec.scale import DynamicScale

P = ParamSpec("P")
DIALECTS: dict[str, Callable[..., DynamicScale]] = {}


def by_name(dialect: object) -> Callable[..., DynamicScale]:
    return DIALECTS[checks.choice("The preset", dialect, DIALECTS)]


def _preset(function: Callable[P, DynamicScale]) -> Callable[P, DynamicScale]:
    """Register a preset, and make its errors speak of it and of the arguments that it was given."""
    where = f"presets.{function.__name__}"

    @functools.wraps(function)
    def preset(*args: P.args, **kwargs: P.kwargs) -> DynamicScale:
        try:
            return checks.called("it", function, kwargs, *args)
        except (SettingError, TypeError) as error:
            given = ", ".join(
                [*map(checks.shown, args), *(f"{k}={checks.shown(v)}" for k, v in kwargs.items())]
            )
            raise SettingError(f"{where}({given}) is refused: {error}") from error

    DIALECTS[function.__name__] = preset
    return preset


def _machine(
    dialect: str,
    start: float,
    up: float,
    interval: int,
    *,
    down: float | None = None,
    floor: float | None = None,
    ceiling: float = FLOAT32_MAX,
    **more: Any,
) -> DynamicScale:
    """With one factor, the scale moves up by it and down by its reciprocal."""
    return DynamicScale(
        start,
        up,
        1 / checks.number("growth_factor", up, least=1) if down is None else down,
        interval,
        min_scale=floor or FLOAT32_TINY,
        max_scale=FLOAT32_MAX if ceiling == math.inf else ceiling,
        backoff_on_bad_loss=True,
        dialect=dialect,
        **more,
    )


@_preset
def torch(
    init_scale: float = 2.0**16,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
) -> DynamicScale:
    """`torch.amp.GradScaler` of PyTorch 2.13."""
    return _machine("torch", init_scale, growth_factor, growth_interval, down=backoff_factor)


@_preset
def keras(initial_scale: float = 2.0**15, dynamic_growth_steps: int = 2000) -> DynamicScale:
    """`keras.optimizers.LossScaleOptimizer` of Keras 3.16."""
    return _machine("keras", initial_scale, 2, dynamic_growth_steps)


@_preset
def tf_v1(
    initial_loss_scale: float = 2.0**15, increment_period: int = 2000, multiplier: float = 2.0
) -> DynamicScale:
    """`tf.compat.v1.mixed_precision.DynamicLossScale` of TensorFlow 2.22."""
    return _machine("tf_v1", initial_loss_scale, multiplier, increment_period, floor=1)


@_preset
def tf_contrib(
    init_loss_scale: float,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int = 2,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.8,
) -> DynamicScale:
    """`ExponentialUpdateLossScaleManager` of TensorFlow 1.15, which NVIDIA's BERT recipe uses."""
    strikes: dict[str, Any] = {"hysteresis": decr_every_n_nan_or_inf, "forgive_on": "growth", "rearm": True}
    return _machine(
        "tf_contrib", init_loss_scale, incr_ratio, incr_every_n_steps, down=decr_ratio, floor=1, **strikes
    )


@_preset
def paddle(
    init_loss_scaling: float = 2.0**16,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.5,
    incr_every_n_steps: int = 2000,
    decr_every_n_nan_or_inf: int = 1,
) -> DynamicScale:
    """`paddle.amp.GradScaler` of Paddle 3.3, for dygraph."""
    strikes: dict[str, Any] = {"hysteresis": decr_every_n_nan_or_inf, "rearm": True}
    return _machine("paddle", init_loss_scaling, incr_ratio, incr_every_n_steps, down=decr_ratio, **strikes)


@_preset
def paddle_op(
    init_loss_scaling: float = 2.0**16,
    incr_every_n_steps: int = 2000,
    decr_every_n_nan_or_inf: int = 1,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.5,
) -> DynamicScale:
    """The `update_loss_scaling` operator of Paddle 3.3, for static graphs."""
    strikes: dict[str, Any] = {"hysteresis": decr_every_n_nan_or_inf, "rearm": True}
    return _machine(
        "paddle_op", init_loss_scaling, incr_ratio, incr_every_n_steps, down=decr_ratio, floor=1, **strikes
    )


@_preset
def mindspore_manager(
    init_loss_scale: float = 2.0**24, scale_factor: float = 2, scale_window: int = 2000
) -> DynamicScale:
    """`DynamicLossScaleManager` of MindSpore 2.10. It aborts after 1000 overflows in a row."""
    return _machine(
        "mindspore_manager", init_loss_scale, scale_factor, scale_window, floor=1, abort_strikes=1000
    )


@_preset
def mindspore_cell(loss_scale_value: float, scale_factor: float, scale_window: int) -> DynamicScale:
    """`nn.DynamicLossScaleUpdateCell` of MindSpore 2.10."""
    return _machine("mindspore_cell", loss_scale_value, scale_factor, scale_window, floor=1)


@_preset
def mindspore_amp(scale_value: float, scale_factor: int, scale_window: int) -> DynamicScale:
    """`amp.DynamicLossScaler` of MindSpore 2.10."""
    factor = checks.integer("scale_factor", scale_factor, least=1)
    return _machine("mindspore_amp", scale_value, factor, scale_window, floor=1)


@_preset
def fairseq(
    init_scale: float = 2.0**15,
    scale_factor: float = 2.0,
    scale_window: int = 2000,
    tolerance: float = 0.0,
    threshold: float | None = None,
    min_loss_scale: float = 1e-4,
) -> DynamicScale:
    """`DynamicLossScaler` of fairseq 0.12. It aborts on a back-off that reaches `min_loss_scale`."""
    if checks.scale("init_scale", init_scale) <= checks.number("min_loss_scale", min_loss_scale, least=0):
        raise SettingError("init_scale must be above min_loss_scale.")
    protected = threshold is not None and threshold > min_loss_scale
    return _machine(
        "fairseq",
        init_scale,
        scale_factor,
        scale_window,
        floor=threshold,
        forgive_on="never",
        rearm=True,
        tolerance=tolerance,
        abort_scale=None if protected else min_loss_scale * scale_factor,
    )


@_preset
def onnxruntime(
    loss_scale: float = 2.0**16,
    up_scale_window: int = 2000,
    min_loss_scale: float = 1.0,
    max_loss_scale: float = 2.0**24,
) -> DynamicScale:
    """`DynamicLossScaler` of ONNX Runtime Training 1.16."""
    return _machine(
        "onnxruntime",
        loss_scale,
        2,
        up_scale_window,
        floor=min_loss_scale,
        ceiling=max_loss_scale,
        clamp_at_max=True,
    )


def _deepspeed_limits(
    start: float, floor: float, shift: int, consecutive: bool, raises: bool
) -> dict[str, Any]:
    if checks.scale("init_scale", start) < checks.number("min_scale", floor, least=0):
        raise SettingError("init_scale must not be below min_scale.")
    return {
        "floor": floor,
        "hysteresis": shift,
        "forgive_on": "clean" if checks.flag("consecutive_hysteresis", consecutive) else "growth",
        "abort_scale": floor if checks.flag("raise_error_at_min_scale", raises) else None,
    }


@_preset
def deepspeed(
    init_scale: float = 2.0**16,
    scale_window: int = 1000,
    min_scale: float = 1,
    delayed_shift: int = 2,
    consecutive_hysteresis: bool = False,
    raise_error_at_min_scale: bool = True,
) -> DynamicScale:
    """`DynamicLossScaler` of DeepSpeed 0.20. Its first growth after an overflow comes one step late."""
    limits = _deepspeed_limits(
        init_scale, min_scale, delayed_shift, consecutive_hysteresis, raise_error_at_min_scale
    )
    return _machine("deepspeed", init_scale, 2, scale_window, growth_delay=1, **limits)


@_preset
def deepspeed_0_16(
    init_scale: float = 2.0**32,
    scale_factor: float = 2.0,
    scale_window: int = 1000,
    min_scale: float = 1,
    delayed_shift: int = 1,
    consecutive_hysteresis: bool = False,
    raise_error_at_min_scale: bool = True,
) -> DynamicScale:
    """`DynamicLossScaler` of DeepSpeed 0.16."""
    limits = _deepspeed_limits(
        init_scale, min_scale, delayed_shift, consecutive_hysteresis, raise_error_at_min_scale
    )
    return _machine("deepspeed_0_16", init_scale, scale_factor, scale_window, **limits)


@_preset
def megatron(
    initial_scale: float = 2.0**32,
    min_scale: float = 1.0,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 1000,
    hysteresis: int = 2,
) -> DynamicScale:
    """`DynamicGradScaler` of Megatron Core 0.16. Its strikes last until a growth."""
    strikes: dict[str, Any] = {"hysteresis": hysteresis, "forgive_on": "growth"}
    return _machine(
        "megatron",
        initial_scale,
        growth_factor,
        growth_interval,
        down=backoff_factor,
        floor=min_scale,
        **strikes,
    )


@_preset
def apex(
    init_scale: float = 2.0**16,
    scale_factor: float = 2.0,
    scale_window: int = 2000,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> DynamicScale:
    """`amp.scaler.LossScaler` of apex 25.04. Like the original, it ignores `scale_factor`."""
    checks.number("scale_factor", scale_factor, above=0)
    start = min(checks.scale("init_scale", init_scale), max_loss_scale)
    return _machine(
        "apex", start, 2, scale_window, floor=min_loss_scale, ceiling=max_loss_scale, clamp_at_max=True
    )


@_preset
def flax(
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    scale: float = 2.0**16,
    minimum_scale: float | None = FLOAT32_TINY,
) -> DynamicScale:
    """`DynamicScale` of flax 0.12. It grows one step later than `growth_interval` suggests."""
    interval = checks.integer("growth_interval", growth_interval, least=0) + 1
    return _machine(
        "flax", scale, growth_factor, interval, down=backoff_factor, floor=minimum_scale, clamp_at_max=True
    )


@_preset
def jmp(
    loss_scale: float, period: int = 2000, factor: float = 2, min_loss_scale: float = 1.0
) -> DynamicScale:
    """`DynamicLossScale` of jmp 0.0.4."""
    return _machine("jmp", loss_scale, factor, period, floor=min_loss_scale)
