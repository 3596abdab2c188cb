"""Other libraries' loss scalers, as `DynamicScale` rules with the originals' argument names and defaults.

Two things differ from the originals on purpose. The scale never leaves float32's normal range, whereas some
of them reach 0 or infinity and stay there. And it is always float32, whereas several of them use float64.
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
    """Return the preset function named `dialect`, or raise a `SettingError` that lists the presets."""
    return DIALECTS[checks.choice("The preset", dialect, DIALECTS)]


def _preset(function: Callable[P, DynamicScale]) -> Callable[P, DynamicScale]:
    """Register a preset, and make its errors name the preset and the arguments that it was given."""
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


def _rule(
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
    """Build a preset's rule. Without `down`, the scale backs off by the reciprocal of `up`."""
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
    """Scale the loss like `torch.amp.GradScaler` of PyTorch 2.13.

    Args:
        init_scale: The initial loss scale.
        growth_factor: The factor by which the scale grows.
        backoff_factor: The factor by which the scale backs off.
        growth_interval: The number of consecutive steps without an overflow after which the scale grows.

    Returns:
        The rule, for `Policy(loss_scale=...)`.

    Example:
        >>> from ampbridge import Policy, presets
        >>> policy = Policy("float16", loss_scale=presets.torch(init_scale=1024))
        >>> policy.loss_scale.init_scale, policy.loss_scale.growth_interval
        (1024.0, 2000)
    """
    return _rule("torch", init_scale, growth_factor, growth_interval, down=backoff_factor)


@_preset
def keras(initial_scale: float = 2.0**15, dynamic_growth_steps: int = 2000) -> DynamicScale:
    """Scale the loss like `keras.optimizers.LossScaleOptimizer` of Keras 3.16.

    Args:
        initial_scale: The initial loss scale.
        dynamic_growth_steps: The scale doubles after this many consecutive steps without an overflow.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    return _rule("keras", initial_scale, 2, dynamic_growth_steps)


@_preset
def tf_v1(
    initial_loss_scale: float = 2.0**15, increment_period: int = 2000, multiplier: float = 2.0
) -> DynamicScale:
    """Scale the loss like `tf.compat.v1.mixed_precision.DynamicLossScale` of TensorFlow 2.22.

    Args:
        initial_loss_scale: The initial loss scale.
        increment_period: The number of consecutive steps without an overflow after which the scale grows.
        multiplier: The scale is multiplied by this to grow, and divided by it to back off.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    return _rule("tf_v1", initial_loss_scale, multiplier, increment_period, floor=1)


@_preset
def tf_contrib(
    init_loss_scale: float,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int = 2,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.8,
) -> DynamicScale:
    """Scale the loss like TensorFlow 1.15's `ExponentialUpdateLossScaleManager`, as NVIDIA's BERT does.

    Args:
        init_loss_scale: The initial loss scale.
        incr_every_n_steps: The number of consecutive steps without an overflow after which the scale grows.
        decr_every_n_nan_or_inf: A backoff needs this many overflows since the last growth or backoff.
        incr_ratio: The factor by which the scale grows.
        decr_ratio: The factor by which the scale backs off.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    strikes: dict[str, Any] = {"hysteresis": decr_every_n_nan_or_inf, "forgive_on": "growth", "rearm": True}
    return _rule(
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
    """Scale the loss like `paddle.amp.GradScaler` of Paddle 3.3, the scaler for dygraph.

    Args:
        init_loss_scaling: The initial loss scale.
        incr_ratio: The factor by which the scale grows.
        decr_ratio: The factor by which the scale backs off.
        incr_every_n_steps: The number of consecutive steps without an overflow after which the scale grows.
        decr_every_n_nan_or_inf: The number of consecutive overflows after which the scale backs off.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    strikes: dict[str, Any] = {"hysteresis": decr_every_n_nan_or_inf, "rearm": True}
    return _rule("paddle", init_loss_scaling, incr_ratio, incr_every_n_steps, down=decr_ratio, **strikes)


@_preset
def paddle_op(
    init_loss_scaling: float = 2.0**16,
    incr_every_n_steps: int = 2000,
    decr_every_n_nan_or_inf: int = 1,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.5,
) -> DynamicScale:
    """Scale the loss like the `update_loss_scaling` operator of Paddle 3.3's static graphs.

    Args:
        init_loss_scaling: The initial loss scale.
        incr_every_n_steps: The number of consecutive steps without an overflow after which the scale grows.
        decr_every_n_nan_or_inf: The number of consecutive overflows after which the scale backs off.
        incr_ratio: The factor by which the scale grows.
        decr_ratio: The factor by which the scale backs off.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    strikes: dict[str, Any] = {"hysteresis": decr_every_n_nan_or_inf, "rearm": True}
    return _rule(
        "paddle_op", init_loss_scaling, incr_ratio, incr_every_n_steps, down=decr_ratio, floor=1, **strikes
    )


@_preset
def mindspore_manager(
    init_loss_scale: float = 2.0**24, scale_factor: float = 2, scale_window: int = 2000
) -> DynamicScale:
    """Scale the loss like `DynamicLossScaleManager` of MindSpore 2.10.

    It aborts training after more than 1000 consecutive overflows.

    Args:
        init_loss_scale: The initial loss scale.
        scale_factor: The scale is multiplied by this to grow, and divided by it to back off.
        scale_window: The number of consecutive steps without an overflow after which the scale grows.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    return _rule(
        "mindspore_manager", init_loss_scale, scale_factor, scale_window, floor=1, abort_strikes=1000
    )


@_preset
def mindspore_cell(loss_scale_value: float, scale_factor: float, scale_window: int) -> DynamicScale:
    """Scale the loss like `nn.DynamicLossScaleUpdateCell` of MindSpore 2.10.

    Args:
        loss_scale_value: The initial loss scale.
        scale_factor: The scale is multiplied by this to grow, and divided by it to back off.
        scale_window: The number of consecutive steps without an overflow after which the scale grows.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    return _rule("mindspore_cell", loss_scale_value, scale_factor, scale_window, floor=1)


@_preset
def mindspore_amp(scale_value: float, scale_factor: int, scale_window: int) -> DynamicScale:
    """Scale the loss like `amp.DynamicLossScaler` of MindSpore 2.10.

    Args:
        scale_value: The initial loss scale.
        scale_factor: The scale is multiplied by this whole number to grow, and divided by it to back off.
        scale_window: The number of consecutive steps without an overflow after which the scale grows.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    factor = checks.integer("scale_factor", scale_factor, least=1)
    return _rule("mindspore_amp", scale_value, factor, scale_window, floor=1)


@_preset
def fairseq(
    init_scale: float = 2.0**15,
    scale_factor: float = 2.0,
    scale_window: int = 2000,
    tolerance: float = 0.0,
    threshold: float | None = None,
    min_loss_scale: float = 1e-4,
) -> DynamicScale:
    """Scale the loss like `DynamicLossScaler` of fairseq 0.12.

    Args:
        init_scale: The initial loss scale.
        scale_factor: The scale is multiplied by this to grow, and divided by it to back off.
        scale_window: The number of consecutive steps without an overflow after which the scale grows.
        tolerance: The share of steps since the last growth or backoff that must overflow for a backoff.
        threshold: The lowest scale, if there is one.
        min_loss_scale: A backoff that reaches this scale aborts training.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    if checks.scale("init_scale", init_scale) <= checks.number("min_loss_scale", min_loss_scale, least=0):
        raise SettingError("init_scale must be above min_loss_scale.")
    protected = threshold is not None and threshold > min_loss_scale
    return _rule(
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
    """Scale the loss like `DynamicLossScaler` of ONNX Runtime Training 1.16.

    Args:
        loss_scale: The initial loss scale.
        up_scale_window: The number of consecutive steps without an overflow after which the scale doubles.
        min_loss_scale: The lowest scale.
        max_loss_scale: The highest scale.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    return _rule(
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
    """Scale the loss like `DynamicLossScaler` of DeepSpeed 0.20.

    As in the original, the first growth after an overflow comes one step late.

    Args:
        init_scale: The initial loss scale.
        scale_window: The number of consecutive steps without an overflow after which the scale doubles.
        min_scale: The lowest scale.
        delayed_shift: The number of overflows that a backoff needs: DeepSpeed's hysteresis.
        consecutive_hysteresis: Whether any step without an overflow resets that count, or only a growth.
        raise_error_at_min_scale: Whether a backoff that is due at `min_scale` aborts training.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    limits = _deepspeed_limits(
        init_scale, min_scale, delayed_shift, consecutive_hysteresis, raise_error_at_min_scale
    )
    return _rule("deepspeed", init_scale, 2, scale_window, growth_delay=1, **limits)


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
    """Scale the loss like `DynamicLossScaler` of DeepSpeed 0.16.

    Args:
        init_scale: The initial loss scale.
        scale_factor: The scale is multiplied by this to grow, and divided by it to back off.
        scale_window: The number of consecutive steps without an overflow after which the scale grows.
        min_scale: The lowest scale.
        delayed_shift: The number of overflows that a backoff needs: DeepSpeed's hysteresis.
        consecutive_hysteresis: Whether any step without an overflow resets that count, or only a growth.
        raise_error_at_min_scale: Whether a backoff that is due at `min_scale` aborts training.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    limits = _deepspeed_limits(
        init_scale, min_scale, delayed_shift, consecutive_hysteresis, raise_error_at_min_scale
    )
    return _rule("deepspeed_0_16", init_scale, scale_factor, scale_window, **limits)


@_preset
def megatron(
    initial_scale: float = 2.0**32,
    min_scale: float = 1.0,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 1000,
    hysteresis: int = 2,
) -> DynamicScale:
    """Scale the loss like `DynamicGradScaler` of Megatron Core 0.16.

    Args:
        initial_scale: The initial loss scale.
        min_scale: The lowest scale.
        growth_factor: The factor by which the scale grows.
        backoff_factor: The factor by which the scale backs off.
        growth_interval: The number of consecutive steps without an overflow after which the scale grows.
        hysteresis: The number of overflows that a backoff needs. Only a growth resets their count.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    strikes: dict[str, Any] = {"hysteresis": hysteresis, "forgive_on": "growth"}
    return _rule(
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
    """Scale the loss like `amp.scaler.LossScaler` of apex 25.04.

    Args:
        init_scale: The initial loss scale. It is capped at `max_loss_scale`.
        scale_factor: Ignored, as in the original: the scale always doubles and halves.
        scale_window: The number of consecutive steps without an overflow after which the scale grows.
        min_loss_scale: The lowest scale, if there is one.
        max_loss_scale: The highest scale.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    checks.number("scale_factor", scale_factor, above=0)
    start = min(checks.scale("init_scale", init_scale), max_loss_scale)
    return _rule(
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
    """Scale the loss like `DynamicScale` of flax 0.12.

    Args:
        growth_factor: The factor by which the scale grows.
        backoff_factor: The factor by which the scale backs off.
        growth_interval: The scale grows after this many consecutive steps without an overflow, plus one.
        scale: The initial loss scale.
        minimum_scale: The lowest scale, if there is one.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    interval = checks.integer("growth_interval", growth_interval, least=0) + 1
    return _rule(
        "flax", scale, growth_factor, interval, down=backoff_factor, floor=minimum_scale, clamp_at_max=True
    )


@_preset
def jmp(
    loss_scale: float, period: int = 2000, factor: float = 2, min_loss_scale: float = 1.0
) -> DynamicScale:
    """Scale the loss like `DynamicLossScale` of jmp 0.0.4.

    Args:
        loss_scale: The initial loss scale.
        period: The number of consecutive steps without an overflow after which the scale grows.
        factor: The scale is multiplied by this to grow, and divided by it to back off.
        min_loss_scale: The lowest scale.

    Returns:
        The rule, for `Policy(loss_scale=...)`.
    """
    return _rule("jmp", loss_scale, factor, period, floor=min_loss_scale)
