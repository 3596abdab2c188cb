"""Makes a curve of a log's loss, step, loss scale and skip columns. Whatever is ambiguous is refused."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.logs.csv_logs import parse_csv_log
from ampbridge.comparison.logs.json_logs import parse_json_log
from ampbridge.comparison.logs.names import choose_columns, could_be_loss
from ampbridge.comparison.logs.numbers import parse_column, ungroup_scales
from ampbridge.comparison.logs.tables import Table, UnusableLog, log_text
from ampbridge.comparison.result import Curve
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError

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


def _read(path: str, options: LogOptions) -> tuple[Curve, list[str]]:
    text, is_loss = log_text(path), functools.cache(lambda name: could_be_loss(name, options.loss_columns))
    log = parse_json_log(text, is_loss) or parse_csv_log(text, is_loss)
    if {"format", "framework", "pieces"} <= set(log.names):
        raise UnusableLog("it is a recording that was reformatted. Use the file as ampbridge.record wrote it")
    loss, step, epoch, scale, skip = choice = choose_columns(
        log.names, options.loss_columns, options.step_columns
    )
    if step is not None and log.lengths.get(step) != log.lengths.get(loss):
        raise UnusableLog(
            f"its lists {checks.shown(step)} and {checks.shown(loss)} differ in length. "
            "Pass --step-column none to number the losses"
        )
    table = log.table([name for name in dict.fromkeys(choice) if name is not None])
    if step is not None:
        _drop_summaries(table, step)
    losses, present = parse_column(table, loss, options.decimal)
    if not present.any():
        raise UnusableLog(f"its column {checks.shown(loss)} holds no value")
    steps = None if step is None else _steps(table, step, present, epoch)
    curve = Curve(path, np.arange(1, present.sum() + 1) if steps is None else steps, losses[present])
    if scale is not None:
        table.columns[scale] = ungroup_scales(table.columns[scale])
        curve.scales = _optional_column(table, scale, present, options.decimal)
    if skip is not None:
        flags = _optional_column(table, skip, present, options.decimal)
        curve.skipped = None if flags is None else flags != 0
    if not present.all():
        table.notes.append(f"{np.count_nonzero(~present)} row(s) without a loss were passed over")
    numbering = "numbered from 1" if steps is None else f"steps from {checks.shown(step)}"
    notes = [f"losses from {checks.shown(loss)}, {numbering}", *table.notes]
    return curve.at(np.argsort(curve.steps, kind="stable")), notes


def _drop_summaries(table: Table, step: str) -> None:
    """Remove the total or mean that a spreadsheet may have in its last rows."""
    end = len(table.lines)
    while end and _SUMMARY.match(str(table.columns[step][end - 1])):
        end -= 1
    if end < len(table.lines):
        table.notes.append(f"the summary from {table.place(end)} on was left out")
    for column in (table.lines, *table.columns.values()):
        del column[end:]


def _steps(table: Table, name: str, present: Array, epoch: str | None) -> Array | None:
    """Return the step of each loss, or None if the column only counts epochs or steps within an epoch."""
    values, given = parse_column(table, name, None, whole=True)
    values, rows = values[present], np.flatnonzero(present)
    bad = ~given[present] | ~(np.abs(values) < 2**53) | (values != np.floor(values))
    order = np.argsort(values, kind="stable")
    repeats = np.flatnonzero(np.diff(values[order]) == 0) if not bad.any() else order[:0]
    if epoch == name and (bad.any() or repeats.size):
        return None
    if bad.any():
        raise UnusableLog(
            f"{table.place(int(rows[np.argmax(bad)]))} has a loss, but no whole number under {checks.shown(name)}. "
            "Mend it, or pass --step-column none to number the rows"
        )
    if repeats.size:
        first, second = order[repeats[0]], order[repeats[0] + 1]
        if epoch is not None:
            epochs = parse_column(table, epoch, None)[0][present]
            if np.all((np.diff(values) > 0) | (np.diff(epochs) > 0)):
                return None
        raise UnusableLog(
            f"step {values[first]:.0f} appears twice, on {table.unit}s {table.lines[rows[first]]} and "
            f"{table.lines[rows[second]]}, as after a restart or with several runs in one file. Keep one, or "
            "pass --step-column none to number the rows"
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
