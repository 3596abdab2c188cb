"""Going on from a scaler's state as its own framework saved it.

The result is a preset that starts where the state stood, so it needs no live run and suits graphs too.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ampbridge.spec import checks, presets
from ampbridge.spec.errors import SettingError
from ampbridge.spec.scale import DynamicScale


class _Saved:
    """A saved state, whose values may be numbers, arrays or tensors of one element."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.entries = {str(key): value for key, value in state.items()}

    def _key(self, name: str) -> str:
        """TensorFlow's checkpoints put the name inside a path that depends on the user's scopes."""
        found = [name] if name in self.entries else [k for k in self.entries if name in k.split("/")]
        if len(found) != 1:
            fault = "has several entries for" if found else "lacks"
            raise SettingError(f"it {fault} {name!r}; its keys are {checks.shown(list(self.entries))}.")
        return found[0]

    def __getitem__(self, name: str) -> Any:
        value = self.entries[self._key(name)]
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise SettingError(f"its {name!r} must be one number; got {checks.shown(value)}.")
        return array.item()


class _Place(NamedTuple):
    scale: float
    streak: int = 0
    """Clean steps towards the next growth, `growth_delay` included."""
    strikes: int = 0


def _counted(scale: str, streak: str, strikes: str | None = None) -> Callable[[_Saved, DynamicScale], _Place]:
    return lambda saved, rule: _Place(saved[scale], saved[streak], saved[strikes] if strikes else 0)


def _apex(saved: _Saved, rule: DynamicScale) -> _Place:
    if "loss_scaler1" in saved.entries:
        raise SettingError("it holds a scaler for each loss; pass one, such as state['loss_scaler0'].")
    inner = saved.entries.get("loss_scaler0")
    return _counted("loss_scale", "unskipped")(_Saved(inner) if isinstance(inner, Mapping) else saved, rule)


def _deepspeed(saved: _Saved, rule: DynamicScale) -> _Place:
    """DeepSpeed counts iterations and takes a remainder, and counts its allowance down to 1."""
    clean = saved["cur_iter"] - saved["last_overflow_iter"] - 1
    if clean >= rule.growth_delay:
        clean = (clean - rule.growth_delay) % rule.growth_interval + rule.growth_delay
    return _Place(saved["cur_scale"], clean, max(rule.hysteresis - saved["cur_hysteresis"], 0))


def _megatron(saved: _Saved, rule: DynamicScale) -> _Place:
    return _Place(
        saved["scale"], saved["growth_tracker"], max(rule.hysteresis - saved["hysteresis_tracker"], 0)
    )


def _mindspore_cell(saved: _Saved, rule: DynamicScale) -> _Place:
    return _Place(
        saved["scale_sense"], saved["current_iterator_step"] - saved["last_overflow_iterator_step"] - 1
    )


_READERS: dict[str, Callable[[_Saved, DynamicScale], _Place]] = {
    "apex": _apex,
    "deepspeed": _deepspeed,
    "deepspeed_0_16": _deepspeed,
    "fairseq": lambda saved, rule: _Place(saved["loss_scale"]),  # it saves nothing else
    "flax": _counted("scale", "fin_steps"),
    "keras": _counted("3", "2"),  # save_own_variables keys by position
    "megatron": _megatron,
    "mindspore_cell": _mindspore_cell,
    "paddle": _counted("scale", "incr_count", "decr_count"),
    "tf_contrib": _counted("loss_scale", "good_steps", "bad_steps"),
    "tf_v1": _counted("current_loss_scale", "good_steps"),
    "torch": _counted("scale", "_growth_tracker"),
}


def from_state(dialect: str, state: Mapping[Any, Any], /, **arguments: Any) -> DynamicScale:
    """The preset `dialect(**arguments)`, started from a state that the original scaler saved.

    Settings that the state holds win over `arguments`, as they do when the original loads it.
    """
    read = _READERS[checks.choice("The dialect of a saved state", dialect, _READERS)]
    preset = presets.by_name(dialect)
    try:
        if not isinstance(state, Mapping):
            raise SettingError(f"it must be a mapping; got a {type(state).__name__}.")
        saved = _Saved(state)
        for switch in ("dynamic", "use_dynamic_loss_scaling"):
            if switch in saved.entries and not saved[switch]:
                raise SettingError("it comes from a static scaler; use StaticScale with its scale.")
        names = [n for n in inspect.signature(preset).parameters if n in saved.entries and n != "scale"]
        rule = preset(**arguments | {name: saved[name] for name in names})
        place = read(saved, rule)
        return dataclasses.replace(
            rule, init_scale=place.scale, init_streak=place.streak, init_strikes=place.strikes
        )
    except SettingError as error:
        raise SettingError(f"Cannot import this state of the {dialect} scaler: {error}") from error
