"""Tells from their names which columns hold the loss, the step, the loss scale and the skips."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ampbridge.comparison.logs.tables import UnusableLog
from ampbridge.spec import checks

# Names are matched without case or punctuation. Earlier ones are preferred.
_LOSSES = {"loss", "trainloss", "trainingloss", "losstrain", "trainlossstep", "totalloss"}
_GLOBAL_STEPS = ("globalstep", "trainglobalstep", "trainerglobalstep")
_STEPS = (*_GLOBAL_STEPS, "step", "steps", "trainstep", "iteration", "iter", "it", "update", "batch", "epoch")
_SCALES = ("lossscale", "lossscaling", "gradscale", "scale")
_SKIPS = ("skipped", "skip", "foundinf", "overflow")
_OTHER_SPLITS = {"val", "valid", "validation", "eval", "test", "dev"}
_PERIODS = {"step", "batch", "epoch"}


class Choice(NamedTuple):
    """The names of the columns to read. `epoch` is needed where steps start again in each epoch."""

    loss: str
    step: str | None
    epoch: str | None
    scale: str | None
    skip: str | None


def could_be_loss(name: str, chosen: Sequence[str]) -> bool:
    """Return whether a column's `name` is like a loss's, or is one that the user has `chosen`."""
    keys = {_key(name), _key(_metric(name))}
    return any(map(_is_loss, keys)) or not keys.isdisjoint(map(_key, chosen))


def choose_columns(names: Sequence[str], losses: Sequence[str], steps: Sequence[str]) -> Choice:
    """Choose among a log's columns.

    Args:
        names: The names of all columns.
        losses: The user's names for the loss column, if any.
        steps: Those for the step column.

    Returns:
        The choice.

    Raises:
        UnusableLog: No column or several could be the loss, or one that the user named is missing.
    """
    # Weights & Biases exports a chart's line as `RUN - METRIC`, between the bounds `__MIN` and `__MAX`.
    lines = {name for name in names if f"{name}__MIN" in names}
    bounds = {f"{name}__{end}" for name in lines for end in ("MIN", "MAX")}
    metrics = {name: _metric(name) if name in lines else name for name in names if name not in bounds}
    loss = _chosen_loss(names, metrics, losses) if losses else _likeliest_loss(metrics)

    runs = {name: name.removesuffix(metric) for name, metric in metrics.items()}
    shared = {name: _keys(name) for name in metrics if not runs[name]}
    own = {name: _keys(metrics[name]) for name in metrics if runs[name] in ("", runs.get(loss))}
    step = _named({name: _keys(name) for name in names}, steps) if steps else _named(shared, _STEPS)
    if step is None and steps and "none" not in map(_key, steps):
        raise UnusableLog(f"it has no column {checks.shown(steps[0])} to take the steps from")
    epoch = None if steps else _named(shared, ["epoch"])
    return Choice(loss, step, epoch, _named(own, _SCALES), _named(own, _SKIPS))


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _keys(name: str) -> set[str]:
    """Return the keys that a column answers to, so that `metrics.loss` and `Loss (nats)` match `loss`."""
    return {_key(name), _key(name.rpartition(".")[2]), _key(name.partition("(")[0])}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def _metric(name: str) -> str:
    return name.rpartition(" - ")[2]


def _is_loss(key: str) -> bool:
    return key == "value" or ("loss" in key and "scal" not in key)


def _named(columns: Mapping[str, set[str]], wanted: Sequence[str]) -> str | None:
    return next((name for key in map(_key, wanted) for name, keys in columns.items() if key in keys), None)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(checks.shown, names[:20]))


def _only(names: list[str]) -> str:
    if len(names) > 1:
        raise UnusableLog(f"any of {_listed(names)} could be the loss. Choose with --loss-column")
    return names[0]


def _chosen_loss(names: Sequence[str], metrics: Mapping[str, str], chosen: Sequence[str]) -> str:
    columns = {name: _keys(name) for name in names}
    for given in chosen:
        if (found := given if given in columns else _named(columns, [given])) is not None:
            return found
        if of_runs := [name for name, metric in metrics.items() if _key(metric) == _key(given)]:
            return _only(of_runs)
    raise UnusableLog(f"it has no column {checks.shown(chosen[0])}, only {_listed(names)}")


def _likeliest_loss(metrics: Mapping[str, str]) -> str:
    words = {name: _words(metric) for name, metric in metrics.items() if _is_loss(_key(metric))}
    # Lightning logs one metric as `loss_step` and `loss_epoch`, and Keras as `batch_loss` and `epoch_loss`.
    stems = {name: "".join(word for word in own if word not in _PERIODS) for name, own in words.items()}
    by_step = {stems[name] for name, own in words.items() if {"step", "batch"} & set(own)}
    candidates = [name for name, own in words.items() if "epoch" not in own or stems[name] not in by_step]
    training = [name for name in candidates if _OTHER_SPLITS.isdisjoint(words[name])]
    for names in (
        [name for name in training if _key(metrics[name]) == "loss"],
        [name for name in training if _keys(metrics[name]) & _LOSSES],
        [name for name in training if stems[name] in _LOSSES],
        [name for name in training if stems[name] != "value"],
        candidates,
    ):
        if names:
            return _only(names)
    raise UnusableLog(
        f"none of its columns ({_listed(list(metrics))}) is a loss. Name one with --loss-column"
    )
