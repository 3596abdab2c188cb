"""Resuming from a loss scaler's state, as another library saved it.

The result is a preset whose initial scale and counters are the saved ones. Nothing is loaded into a live
training run, so this works in graph modes too.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ampbridge.spec import checks, presets
from ampbridge.spec.errors import SettingError
from ampbridge.spec.scale import DynamicScale


class _Saved:
    """A scaler's saved state. Its values may be numbers, or arrays or tensors of one element."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.entries = {str(key): value for key, value in state.items()}

    def _key(self, name: str) -> str:
        """Find an entry. TensorFlow's checkpoints put its name in a path made of the user's scopes."""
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


class _Progress(NamedTuple):
    """The scale and the counters of a saved scaler, in `DynamicScale`'s terms."""

    scale: float
    streak: int = 0
    """Steps without an overflow that count towards the next growth, `growth_delay` included."""
    strikes: int = 0


_Reader: TypeAlias = Callable[[_Saved, DynamicScale], _Progress]


def _by_keys(scale: str, streak: str, strikes: str | None = None) -> _Reader:
    """A reader for a scaler that saves its scale and counters as they are, under these keys."""
    return lambda saved, rule: _Progress(saved[scale], saved[streak], saved[strikes] if strikes else 0)


def _apex(saved: _Saved, rule: DynamicScale) -> _Progress:
    if "loss_scaler1" in saved.entries:
        raise SettingError("it holds a scaler for each loss; pass one, such as state['loss_scaler0'].")
    inner = saved.entries.get("loss_scaler0")
    return _by_keys("loss_scale", "unskipped")(_Saved(inner) if isinstance(inner, Mapping) else saved, rule)


def _deepspeed(saved: _Saved, rule: DynamicScale) -> _Progress:
    """DeepSpeed saves iteration numbers in place of a streak, and counts its hysteresis down to 1."""
    clean = saved["cur_iter"] - saved["last_overflow_iter"] - 1
    if clean >= rule.growth_delay:
        clean = (clean - rule.growth_delay) % rule.growth_interval + rule.growth_delay
    return _Progress(saved["cur_scale"], clean, max(rule.hysteresis - saved["cur_hysteresis"], 0))


def _megatron(saved: _Saved, rule: DynamicScale) -> _Progress:
    return _Progress(
        saved["scale"], saved["growth_tracker"], max(rule.hysteresis - saved["hysteresis_tracker"], 0)
    )


def _mindspore_cell(saved: _Saved, rule: DynamicScale) -> _Progress:
    return _Progress(
        saved["scale_sense"], saved["current_iterator_step"] - saved["last_overflow_iterator_step"] - 1
    )


_READERS: dict[str, _Reader] = {
    "apex": _apex,
    "deepspeed": _deepspeed,
    "deepspeed_0_16": _deepspeed,
    "fairseq": lambda saved, rule: _Progress(saved["loss_scale"]),  # fairseq saves no counters.
    "flax": _by_keys("scale", "fin_steps"),
    "keras": _by_keys("3", "2"),  # save_own_variables uses positions as keys.
    "megatron": _megatron,
    "mindspore_cell": _mindspore_cell,
    "paddle": _by_keys("scale", "incr_count", "decr_count"),
    "tf_contrib": _by_keys("loss_scale", "good_steps", "bad_steps"),
    "tf_v1": _by_keys("current_loss_scale", "good_steps"),
    "torch": _by_keys("scale", "_growth_tracker"),
}


def from_state(dialect: str, state: Mapping[Any, Any], /, **arguments: Any) -> DynamicScale:
    """Make a loss scale rule that continues where another library's scaler stopped.

    Args:
        dialect: The name of the preset that matches the scaler, such as `"torch"`. docs/scalers.md lists
            those whose state can be read.
        state: The state as the original saved it, such as `GradScaler.state_dict()`.
        **arguments: The preset's arguments, for settings that the state does not hold. A setting in the
            state overrides its argument, as it does when the original loads the state.

    Returns:
        The preset's `DynamicScale`, starting from the saved scale and counters.

    Raises:
        SettingError: If the state lacks an entry, holds an invalid value or comes from a static scaler.

    Example:
        >>> rule = from_state("torch", {"scale": 8192.0, "growth_interval": 500, "_growth_tracker": 2})
        >>> rule.init_scale, rule.growth_interval, rule.init_streak
        (8192.0, 500, 2)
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
        scale, streak, strikes = read(saved, rule)
        return dataclasses.replace(rule, init_scale=scale, init_streak=streak, init_strikes=strikes)
    except SettingError as error:
        raise SettingError(f"Cannot import this state of the {dialect} scaler: {error}") from error
