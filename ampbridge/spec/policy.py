"""The settings of a run: frozen, and checked when made."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from ampbridge.spec import checks
from ampbridge.spec.casting import OPERATIONS, Casting
from ampbridge.spec.clipping import CLIP_RULES
from ampbridge.spec.errors import SettingError
from ampbridge.spec.formats import FORMATS, dtype_name
from ampbridge.spec.fp8 import RECIPES
from ampbridge.spec.rounding import ROUNDINGS
from ampbridge.spec.scale import DynamicScale, ScaleRule, StaticScale

LEVELS = ("O1", "O2")
ARITHMETICS = ("native", "exact")


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


@dataclass(frozen=True)
class Policy:
    """What mixed precision means for one run. It is immutable, and checked when it is made.

    Args:
        dtype: The type to compute in: `float16`, `bfloat16` or `float32`. `fp16`, `bf16` and `half` work too.
        level: `O1` keeps float32 weights, and casts at matrix products and convolutions. At `O2` the forward
            pass sees every weight rounded to half, except those of normalisation layers.
        master_weights: Whether the optimizer updates float32 master weights. False needs O2, and loses
            updates that are too small for the half type.
        loss_scale: `auto` is dynamic loss scaling for float16 and none otherwise. It can also be `dynamic`,
            `none`, a fixed number, or a `ScaleRule` such as `DynamicScale`.
        accumulate: The number of micro-batches in one update, for gradient accumulation.
        clip_norm: The limit on the gradients' global norm, or None for no clipping.
        clip_rule: Whose clipping formula to use: `paddle`, `fairseq`, `torch`, `tensorflow`, `keras` or `bert`.
        arithmetic: `native` uses the framework's own kernels. `exact` is slower, and gives the same bits in
            every framework.
        allow_ops: Kinds of operation to run in half precision, such as `softmax`.
        deny_ops: Kinds of operation to run in float32.
        allow_layers: Layers to run in half precision, by dotted name or shell pattern. A layer covers its
            children.
        deny_layers: Layers to run in float32, named in the same way.
        promote: Whether an operation on mixed inputs runs in the wider type. If False, activations and
            elementwise arithmetic run in half precision.
        ema_decay: If given, the run keeps an exponential moving average of the master weights.
        reduce_every: Whether replicas average their gradients once a `window`, or on every `step`.
        reduce_in_half: Whether gradients travel between replicas in the half type.
        stuck_after: After this many skipped steps in a row, training counts as stuck.
        on_stuck: Whether to `warn` or to `raise` then.
        seed: If given, dropout draws its masks from one generator with this key, and they are the same in every
            framework. Without it, dropout is the framework's own. It is also the key of stochastic rounding, whose
            default is 0.
        rounding: How an update reaches a weight with `master_weights=False`. `nearest` loses small updates. `kahan`
            keeps what is lost in a second half tensor, and `stochastic` rounds up or down at random, without bias.
        fp8: Quantize the operands of linear layers to FP8, with a scale for each tensor (`tensorwise`), each row
            (`rowwise`), or each 32 values (`mx`).
        half_layers: Layers to keep out of FP8 and in the half type, named as in `allow_layers`.

    Example:
        >>> policy = Policy("fp16", level="O2", accumulate=4, clip_norm=1.0)
        >>> policy.dtype, policy.scale_rule.kind
        ('float16', 'dynamic')
    """

    dtype: str
    _: KW_ONLY
    level: str = "O1"
    master_weights: bool = True
    loss_scale: ScaleRule | str | float | None = "auto"
    accumulate: int = 1
    clip_norm: float | None = None
    clip_rule: str = "paddle"
    arithmetic: str = "native"
    allow_ops: Sequence[str] = ()
    deny_ops: Sequence[str] = ()
    allow_layers: Sequence[str] = ()
    deny_layers: Sequence[str] = ()
    promote: bool = True
    ema_decay: float | None = None
    reduce_every: str = "window"
    reduce_in_half: bool = False
    stuck_after: int = 50
    on_stuck: str = "warn"
    seed: int | None = None
    rounding: str = "nearest"
    fp8: str | None = None
    half_layers: Sequence[str] = ()

    def __new__(cls, *args: Any, **settings: Any) -> "Policy":
        checks.known_keys("Policy", settings, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        level = self.level.strip().upper() if isinstance(self.level, str) else self.level
        checks.settle(
            self,
            dtype=dtype_name(self.dtype),
            level=checks.choice("level", level, LEVELS),
            master_weights=checks.flag("master_weights", self.master_weights),
            loss_scale=_loss_scale(self.loss_scale),
            accumulate=checks.integer("accumulate", self.accumulate, least=1),
            clip_rule=checks.choice("clip_rule", _word(self.clip_rule), CLIP_RULES),
            arithmetic=checks.choice("arithmetic", _word(self.arithmetic), ARITHMETICS),
            allow_ops=_operations("allow_ops", self.allow_ops),
            deny_ops=_operations("deny_ops", self.deny_ops),
            allow_layers=checks.words("allow_layers", self.allow_layers),
            deny_layers=checks.words("deny_layers", self.deny_layers),
            promote=checks.flag("promote", self.promote),
            reduce_every=checks.choice("reduce_every", _word(self.reduce_every), ("window", "step")),
            reduce_in_half=checks.flag("reduce_in_half", self.reduce_in_half),
            stuck_after=checks.integer("stuck_after", self.stuck_after, least=1),
            on_stuck=checks.choice("on_stuck", _word(self.on_stuck), ("warn", "raise")),
            rounding=checks.choice("rounding", _word(self.rounding), ROUNDINGS),
            fp8=None if self.fp8 is None else checks.choice("fp8", _word(self.fp8), RECIPES),
            half_layers=checks.words("half_layers", self.half_layers),
        )
        if self.clip_norm is not None:
            checks.settle(self, clip_norm=checks.number("clip_norm", self.clip_norm, above=0))
        if self.ema_decay is not None:
            checks.settle(self, ema_decay=checks.number("ema_decay", self.ema_decay, least=0, below=1))
        if self.seed is not None:
            checks.settle(self, seed=checks.integer("seed", self.seed, least=0, below=2**63))
        self._refuse_contradictions()
        self._refuse_idle_low_precision()

    def _refuse_contradictions(self) -> None:
        if not self.master_weights and self.level != "O2":
            raise SettingError("master_weights=False needs level='O2': at O1 the weights are the masters.")
        if self.reduce_in_half and (self.dtype == "float32" or self.arithmetic == "exact"):
            raise SettingError("reduce_in_half needs a half dtype and arithmetic='native'.")
        for what in ("ops", "layers"):
            both = set(getattr(self, f"allow_{what}")) & set(getattr(self, f"deny_{what}"))
            if both:
                raise SettingError(f"{min(both)!r} is in both allow_{what} and deny_{what}; keep it in one.")
        if self.arithmetic == "exact" and (self.allow_ops or not self.promote):
            raise SettingError(
                "arithmetic='exact' rounds at projections only, so it cannot follow allow_ops or "
                "promote=False. Drop them, or use arithmetic='native'."
            )

    def _refuse_idle_low_precision(self) -> None:
        is_half = FORMATS[self.dtype].is_half
        if self.rounding != "nearest" and (self.master_weights or not is_half):
            raise SettingError(
                f"rounding={self.rounding!r} is for half weights without masters. Give it with a half dtype, "
                "level='O2' and master_weights=False."
            )
        if self.fp8 is not None and not is_half:
            raise SettingError("fp8 needs dtype bfloat16 or float16, for the results of its products.")
        if self.fp8 is not None and "linear" in self.deny_ops and not self.allow_layers:
            raise SettingError(
                "fp8 is for linear layers, and deny_ops keeps all of them in float32. Drop one."
            )
        if self.half_layers and self.fp8 is None:
            raise SettingError("half_layers keeps layers out of FP8, and this policy has no fp8.")
        if both := set(self.half_layers) & {*self.allow_layers, *self.deny_layers}:
            raise SettingError(
                f"{min(both)!r} is in half_layers and in another list of layers; keep it in one."
            )

    @property
    def scale_rule(self) -> ScaleRule:
        """The rule that `loss_scale` stands for. No scaling is a static scale of 1."""
        if isinstance(self.loss_scale, ScaleRule):
            return self.loss_scale
        is_needed = self.loss_scale == "auto" and FORMATS[self.dtype].has_narrow_range
        return DynamicScale() if is_needed or self.loss_scale == "dynamic" else StaticScale(1.0)

    @property
    def scales_loss(self) -> bool:
        """Whether the loss scale is ever other than 1."""
        return self.scale_rule != StaticScale(1.0)

    @property
    def casting(self) -> Casting:
        """The part of the policy that autocast follows."""
        return Casting(
            self.dtype,
            exact=self.arithmetic == "exact",
            half_weights=self.level == "O2" and FORMATS[self.dtype].is_half,
            allow_ops=tuple(self.allow_ops),
            deny_ops=tuple(self.deny_ops),
            allow_layers=tuple(self.allow_layers),
            deny_layers=tuple(self.deny_layers),
            promote=self.promote,
            fp8=self.fp8,
            half_layers=tuple(self.half_layers),
        )


def _operations(name: str, value: object) -> tuple[str, ...]:
    return tuple(checks.choice(name, _word(kind), OPERATIONS) for kind in checks.words(name, value))


def _loss_scale(value: object) -> ScaleRule | str:
    if isinstance(value, ScaleRule):
        return value
    if isinstance(value, numbers.Real):
        return StaticScale(checks.scale("loss_scale", value))
    word = "none" if value is None else _word(value)
    if isinstance(word, str) and word in ("auto", "dynamic", "none"):
        return word
    raise SettingError(
        "loss_scale must be 'auto', 'dynamic', 'none', a number, a StaticScale, a DynamicScale or another "
        f"ScaleRule; got {checks.shown(value)}."
    )
