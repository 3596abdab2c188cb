"""Finds the loss, step, loss scale and skip columns of a log. Whatever is ambiguous is refused."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.logs.numbers import parse_column, ungroup_scales
from ampbridge.comparison.logs.tables import Table, UnusableLog, read_table
from ampbridge.comparison.result import Curve
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError

# Column names are matched without case or punctuation. Earlier ones are preferred.
_LOSSES = ("loss", "trainloss", "trainingloss", "losstrain", "trainlossstep", "totalloss")
_GLOBAL_STEPS = ("globalstep", "trainglobalstep", "trainerglobalstep")
_STEPS = (*_GLOBAL_STEPS, "step", "steps", "trainstep", "iteration", "iter", "it", "update", "batch", "epoch")
_SCALES = ("lossscale", "lossscaling", "gradscale", "scale")
_SKIPS = ("skipped", "skip", "foundinf", "overflow")
_OTHER_SPLITS = {"val", "valid", "validation", "eval", "test", "dev"}
_SUMMARY = re.compile(r"\s*(total|sum|mean|average|avg|min|max)", re.IGNORECASE)


@dataclass(frozen=True)
class LogOptions:
    """The user's answers for a log that is ambiguous.

    Args:
        loss_columns: Names of the loss column. The first that a file has is used.
        step_columns: Names of the step column, or `none` to number the rows.
        decimal: The decimal mark, `.` or `,`.
    """

    loss_columns: Sequence[str] = ()
    step_columns: Sequence[str] = ()
    decimal: str | None = None


def read_log(path: str, options: LogOptions) -> tuple[Curve, list[str]]:
    """Read a loss log in one of the forms that docs/compare.md lists.

    Args:
        path: A CSV or JSON file.
        options: The user's choice of columns and decimal mark.

    Returns:
        The curve, and notes on how the file was read.

    Raises:
        SettingError: The file cannot be read or is ambiguous. The message names the cause and the line.
    """
    try:
        return _read(path, options)
    except UnusableLog as error:
        raise SettingError(f"Cannot use {path}: {error}.") from error


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _keys(name: str) -> set[str]:
    """Return the keys that a column answers to, so that `metrics.loss` and `Loss (nats)` match `loss`."""
    return {_key(name), _key(name.rpartition(".")[2]), _key(name.partition("(")[0])}


def _read(path: str, options: LogOptions) -> tuple[Curve, list[str]]:
    chosen = {_key(name) for name in options.loss_columns}
    known = {*_STEPS, *_SCALES, *_SKIPS, *map(_key, options.step_columns)}

    def is_loss(name: str) -> bool:
        key = _key(name)
        return key in chosen or key == "value" or ("loss" in key and "scal" not in key)

    table = read_table(path, lambda name: is_loss(name) or bool(_keys(name) & known), is_loss)
    if {"format", "framework", "pieces"} <= set(table.names):
        raise UnusableLog("it is a recording that was reformatted. Use the file as ampbridge.record wrote it")
    loss = _loss_column(table, [name for name in table.columns if is_loss(name)], options.loss_columns)
    step = _step_column(table, options.step_columns)
    if step is not None:
        _drop_summaries(table, step)
    losses, present = parse_column(table, loss, options.decimal)
    if not present.any():
        raise UnusableLog(f"its column {checks.shown(loss)} holds no value")
    steps = None if step is None else _steps(table, step, present, bool(options.step_columns))
    curve = Curve(path, np.arange(1, present.sum() + 1) if steps is None else steps, losses[present])
    if (scale := _named(table, _SCALES)) is not None:
        table.columns[scale] = ungroup_scales(table.columns[scale])
        curve.scales = _optional_column(table, scale, present, options.decimal)
    if (skip := _named(table, _SKIPS)) is not None:
        flags = _optional_column(table, skip, present, options.decimal)
        curve.skipped = None if flags is None else flags != 0
    if not present.all():
        table.notes.append(f"{np.count_nonzero(~present)} row(s) without a loss were passed over")
    numbering = "numbered from 1" if steps is None else f"steps from {checks.shown(step)}"
    notes = [f"losses from {checks.shown(loss)}, {numbering}", *table.notes]
    return curve.at(np.argsort(curve.steps, kind="stable")), notes


def _named(table: Table, keys: Sequence[str]) -> str | None:
    return next((name for key in keys for name in table.columns if _key(key) in _keys(name)), None)


def _loss_column(table: Table, candidates: list[str], chosen: Sequence[str]) -> str:
    def listed(names: list[str]) -> str:
        return ", ".join(map(checks.shown, names[:20]))

    for given in chosen:
        found = given if given in table.columns else _named(table, [given])
        if found is not None:
            return found
    if chosen:
        raise UnusableLog(f"it has no column {checks.shown(chosen[0])}, only {listed(table.names)}")
    training = [n for n in candidates if not _OTHER_SPLITS & set(re.split(r"[\W_]", n.casefold()))]
    for names in (
        [name for name in training if _key(name) == "loss"],
        [name for name in training if _keys(name) & set(_LOSSES)],
        [name for name in training if _key(name) != "value"],
        candidates,
    ):
        if len(names) == 1:
            return names[0]
        if names:
            raise UnusableLog(f"any of {listed(names)} could be the loss. Choose with --loss-column")
    raise UnusableLog(f"none of its columns ({listed(table.names)}) is a loss. Name one with --loss-column")


def _step_column(table: Table, chosen: Sequence[str]) -> str | None:
    found = _named(table, chosen or _STEPS)
    if found is None and chosen and "none" not in map(_key, chosen):
        raise UnusableLog(f"it has no column {checks.shown(chosen[0])} to take the steps from")
    return found


def _drop_summaries(table: Table, step: str) -> None:
    """Remove the total or mean that a spreadsheet may have in its last rows."""
    while table.lines and _SUMMARY.match(str(table.columns[step][-1])):
        table.notes.append(f"line {table.lines.pop()} is a summary, and was left out")
        for column in table.columns.values():
            column.pop()


def _steps(table: Table, name: str, present: Array, chosen: bool) -> Array | None:
    """Return the step of each loss, or None if the column only counts epochs or steps within an epoch."""
    values, given = parse_column(table, name, None, whole=True)
    values, lines = values[present], np.asarray(table.lines)[present]
    bad = ~given[present] | ~(np.abs(values) < 2**53) | (values != np.floor(values))
    order = np.argsort(values, kind="stable")
    repeats = np.flatnonzero(np.diff(values[order]) == 0) if not bad.any() else order[:0]
    epoch = None if chosen else _named(table, ["epoch"])
    if epoch == name and (bad.any() or repeats.size):
        return None
    if bad.any():
        raise UnusableLog(
            f"line {lines[np.argmax(bad)]} has a loss, but no whole number under {checks.shown(name)}. "
            "Mend it, or pass --step-column none to number the rows"
        )
    if repeats.size:
        first, second = order[repeats[0]], order[repeats[0] + 1]
        if epoch is not None:
            epochs = parse_column(table, epoch, None)[0][present]
            if np.all((np.diff(values) > 0) | (np.diff(epochs) > 0)):
                return None
        raise UnusableLog(
            f"step {values[first]:.0f} appears twice, on lines {lines[first]} and {lines[second]}, as after a "
            "restart or with several runs in one file. Keep one, or pass --step-column none to number the rows"
        )
    return np.asarray(values.astype(np.int64))


def _optional_column(table: Table, name: str, rows: Array, decimal: str | None) -> Array | None:
    """Return a column's values if it has one for each loss. Otherwise note why it is not compared."""
    try:
        values, given = parse_column(table, name, decimal, flags=True)
        if given[rows].all():
            return np.asarray(values[rows])
        cause = "it has gaps"
    except UnusableLog as error:
        cause = str(error)
    table.notes.append(f"{checks.shown(name)} is not compared: {cause}")
    return None
