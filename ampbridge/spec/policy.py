"""The settings of a run: frozen, and checked when made."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from ampbridge.spec import checks
from ampbridge.spec.casting import OPERATIONS, Casting
from ampbridge.spec.clipping import CLIP_RULES
from ampbridge.spec.errors import SettingError
from ampbridge.spec.scale import DynamicScale, ScaleRule, StaticScale

DTYPES = ("float16", "bfloat16", "float32")
LEVELS = ("O1", "O2")
ARITHMETICS = ("native", "exact")
_DTYPE_ALIASES = {
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "f32": "float32",
}


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def dtype_name(value: object) -> str:
    """The canonical name of a type as people spell it: `fp16`, `BF16`, `torch.float16`."""
    word = _word(value)
    if isinstance(word, str):
        word = word.rpartition(".")[2]
        word = _DTYPE_ALIASES.get(word, word)
    return checks.choice("dtype", word if word in DTYPES else value, DTYPES)


@dataclass(frozen=True)
class Policy:
    """What mixed precision means for one run. docs/api.md explains each field."""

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
        )
        if self.clip_norm is not None:
            checks.settle(self, clip_norm=checks.number("clip_norm", self.clip_norm, above=0))
        if self.ema_decay is not None:
            checks.settle(self, ema_decay=checks.number("ema_decay", self.ema_decay, least=0, below=1))
        self._refuse_contradictions()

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

    @property
    def scale_rule(self) -> ScaleRule:
        """The rule that `loss_scale` stands for. No scaling is a static scale of 1."""
        if isinstance(self.loss_scale, ScaleRule):
            return self.loss_scale
        if self.loss_scale == "dynamic" or (self.loss_scale == "auto" and self.dtype == "float16"):
            return DynamicScale()
        return StaticScale(1.0)

    @property
    def casting(self) -> Casting:
        return Casting(
            self.dtype,
            exact=self.arithmetic == "exact",
            half_weights=self.level == "O2" and self.dtype != "float32",
            allow_ops=tuple(self.allow_ops),
            deny_ops=tuple(self.deny_ops),
            allow_layers=tuple(self.allow_layers),
            deny_layers=tuple(self.deny_layers),
            promote=self.promote,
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
