"""A loss log from any trainer: which columns count, and what their text means. Nothing is guessed silently."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.result import Curve
from ampbridge.comparison.tables import Table, Unreadable, read_table
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError

# Names without case or punctuation. Earlier ones are preferred.
_LOSSES = ("loss", "trainloss", "trainingloss", "losstrain", "trainlossstep", "totalloss")
_GLOBAL_STEPS = ("globalstep", "trainglobalstep", "trainerglobalstep")
_STEPS = (*_GLOBAL_STEPS, "step", "steps", "trainstep", "iteration", "iter", "it", "update", "batch", "epoch")
_SCALES = ("lossscale", "lossscaling", "gradscale", "scale")
_SKIPS = ("skipped", "skip", "foundinf", "overflow")
_OTHER_SPLITS = {"val", "valid", "validation", "eval", "test", "dev"}
_BLANKS = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"}
_WORDS = {"\u221e": "inf", "-\u221e": "-inf", "#num!": "nan", "#div/0!": "nan", "-nan(ind)": "nan"}
_FLAGS = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


@dataclass(frozen=True)
class LogOptions:
    """What the user says of a file that does not explain itself."""

    loss_columns: Sequence[str] = ()
    """The first of these that the file has is used."""
    step_columns: Sequence[str] = ()
    decimal: str | None = None


def read_log(path: str, options: LogOptions) -> tuple[Curve, list[str]]:
    """The curve, and notes on how it was read."""
    try:
        return _read(path, options)
    except Unreadable as error:
        raise SettingError(f"Cannot use {path}: {error}.") from error
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror or error}.") from error


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _keys(name: str) -> set[str]:
    """`metrics.loss` and `Loss (nats)` also go by `loss`."""
    return {_key(name), _key(name.rpartition(".")[2]), _key(name.partition("(")[0])}


def _read(path: str, options: LogOptions) -> tuple[Curve, list[str]]:
    chosen = {_key(name) for name in options.loss_columns}
    known = {*_STEPS, *_SCALES, *_SKIPS, *map(_key, options.step_columns)}

    def is_loss(name: str) -> bool:
        key = _key(name)
        return key in chosen or key == "value" or ("loss" in key and "scal" not in key)

    table = read_table(path, lambda name: is_loss(name) or bool(_keys(name) & known), is_loss)
    if {"format", "framework", "pieces"} <= set(table.names):
        raise Unreadable("it is a recording that was reformatted. Use the file as ampbridge.record wrote it")
    loss = _loss_column(table, [name for name in table.columns if is_loss(name)], options.loss_columns)
    step = _step_column(table, options.step_columns)
    if step is not None:
        _drop_summaries(table, step)
    losses, present = _numbers(table, loss, options.decimal)
    if not present.any():
        raise Unreadable(f"its column {checks.shown(loss)} holds no value")
    steps = None if step is None else _steps(table, step, present, bool(options.step_columns))
    curve = Curve(path, np.arange(1, present.sum() + 1) if steps is None else steps, losses[present])
    if (scale := _named(table, _SCALES)) is not None:
        table.columns[scale] = _ungrouped(table.columns[scale])
        curve.scales = _whole_column(table, scale, present, options.decimal)
    if (skip := _named(table, _SKIPS)) is not None:
        flags = _whole_column(table, skip, present, options.decimal)
        curve.skipped = None if flags is None else flags != 0
    if not present.all():
        table.notes.append(f"{np.count_nonzero(~present)} row(s) without a loss were passed over")
    numbering = "numbered from 1" if steps is None else f"steps from {checks.shown(step)}"
    notes = [f"losses from {checks.shown(loss)}, {numbering}", *table.notes]
    return curve.at(np.argsort(curve.steps, kind="stable")), notes


def _named(table: Table, keys: Sequence[str]) -> str | None:
    return next((name for key in keys for name in table.columns if _key(key) in _keys(name)), None)


def _loss_column(table: Table, candidates: list[str], chosen: Sequence[str]) -> str:
    listed = ", ".join(map(checks.shown, table.names[:20]))
    for given in chosen:
        found = given if given in table.columns else _named(table, [given])
        if found is not None:
            return found
    if chosen:
        raise Unreadable(f"it has no column {checks.shown(chosen[0])}, only {listed}")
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
            raise Unreadable(
                f"any of {', '.join(map(checks.shown, names[:20]))} could be the loss. Choose with --loss-column"
            )
    raise Unreadable(f"none of its columns ({listed}) is a loss. Name one with --loss-column")


def _step_column(table: Table, chosen: Sequence[str]) -> str | None:
    found = _named(table, chosen or _STEPS)
    if found is None and chosen and "none" not in map(_key, chosen):
        raise Unreadable(f"it has no column {checks.shown(chosen[0])} to take the steps from")
    return found


def _drop_summaries(table: Table, step: str) -> None:
    """A spreadsheet's last rows may be a total or a mean."""
    while table.lines and re.match(
        r"\s*(total|sum|mean|average|avg|min|max)", str(table.columns[step][-1]), re.I
    ):
        table.notes.append(f"line {table.lines.pop()} is a summary, and was left out")
        for column in table.columns.values():
            column.pop()


def _steps(table: Table, name: str, present: Array, chosen: bool) -> Array | None:
    """None where the column only counts within or between epochs, so that the rows' order must serve."""
    values, given = _numbers(table, name, None, whole=True)
    values, lines = values[present], np.asarray(table.lines)[present]
    bad = ~given[present] | ~(np.abs(values) < 2**53) | (values != np.floor(values))
    order = np.argsort(values, kind="stable")
    repeats = np.flatnonzero(np.diff(values[order]) == 0) if not bad.any() else order[:0]
    epoch = None if chosen else _named(table, ["epoch"])
    if epoch == name and (bad.any() or repeats.size):
        return None
    if bad.any():
        raise Unreadable(
            f"line {lines[np.argmax(bad)]} has a loss, but no whole number under {checks.shown(name)}. "
            "Mend it, or pass --step-column none to number the rows"
        )
    if repeats.size:
        first, second = order[repeats[0]], order[repeats[0] + 1]
        if epoch is not None:
            epochs = _numbers(table, epoch, None)[0][present]
            if np.all((np.diff(values) > 0) | (np.diff(epochs) > 0)):
                return None
        raise Unreadable(
            f"step {values[first]:.0f} appears twice, on lines {lines[first]} and {lines[second]}, as after a "
            "restart or with several runs in one file. Keep one, or pass --step-column none to number the rows"
        )
    return np.asarray(values.astype(np.int64))


def _ungrouped(scales: list[Any]) -> list[Any]:
    """65,536 and 65.536 are both a power of two with its thousands marked."""
    plain = {}
    for text in {cell for cell in scales if isinstance(cell, str) and len(cell) < 60}:
        digits = re.sub("[.,]", "", text)
        if any(pattern.fullmatch(text) for pattern in _GROUPED.values()) and int(digits).bit_count() == 1:
            plain[text] = digits
    return [plain.get(cell, cell) if isinstance(cell, str) else cell for cell in scales]


def _whole_column(table: Table, name: str, rows: Array, decimal: str | None) -> Array | None:
    """A column beside the losses, if it has a value for each."""
    try:
        values, given = _numbers(table, name, decimal, flags=True)
        if given[rows].all():
            return np.asarray(values[rows])
        cause = "it has gaps"
    except Unreadable as error:
        cause = str(error)
    table.notes.append(f"{checks.shown(name)} is not compared: {cause}")
    return None


def _numbers(
    table: Table, name: str, decimal: str | None, *, whole: bool = False, flags: bool = False
) -> tuple[Array, Array]:
    """A column's values, and which rows have one."""
    cells = table.columns[name]
    if decimal != "," and None not in cells and (flags or bool not in set(map(type, cells))):
        try:
            values = np.fromiter(map(float, cells), float, len(cells))
            if not (whole and table.separator and _may_be_grouped(cells)):
                return values, np.ones(len(cells), bool)
        except (ValueError, TypeError, OverflowError):
            pass
    texts = [_tidied(cell) for cell in cells]
    mark = decimal or ("." if whole else _decimal_mark(table, name, texts))
    groups = whole and not all(text.endswith(".000") for text in texts if text)
    grouping = "." if mark == "," else ","
    values, given = np.full(len(cells), math.nan), np.zeros(len(cells), bool)
    for row, text in enumerate(texts):
        if text in _BLANKS:
            continue
        if not isinstance(cells[row], str):
            plain = text
        elif groups and any(pattern.fullmatch(text) for pattern in _GROUPED.values()):
            plain = text.replace(",", "").replace(".", "")
        elif whole or grouping not in text:
            plain = text.replace(",", ".")
        else:
            grouped = _GROUPED[grouping].fullmatch(text.partition(mark)[0])
            plain = text.replace(grouping, "").replace(",", ".") if grouped else "not a number"
        try:
            values[row], given[row] = _FLAGS[text] if flags and text in _FLAGS else float(plain), True
        except ValueError:
            raise Unreadable(
                f"line {table.lines[row]} has {checks.shown(cells[row])} under {checks.shown(name)}, which is "
                f"not a number with {mark!r} as its decimal mark"
            ) from None
    return values, given


def _may_be_grouped(cells: Sequence[str]) -> bool:
    """Whether a step of 1.000 is a thousand, as it is unless every step has three zero decimals."""
    return "." in "".join(cells) and not all(cell.endswith(".000") for cell in cells)


def _tidied(cell: Any) -> str:
    text = str(cell).strip().lower()
    if not text.isascii() or " " in text or "'" in text or "(" in text:
        text = unicodedata.normalize("NFKC", text)
        if inner := re.fullmatch(r"(?:tensor|tf\.tensor|np\.float\d+)\(\[?([^,\])]+).*\)", text):
            return inner[1]
        text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", text).replace("\u2212", "-").lstrip("'")
    return _WORDS.get(text, text)


def _decimal_mark(table: Table, name: str, texts: Sequence[str]) -> str:
    """1,234 alone could be either; one value such as 0,5 or 1,234.5 settles the column."""
    with_commas = [(row, text) for row, text in enumerate(texts) if "," in text]
    for _, text in with_commas:
        if not _GROUPED[","].fullmatch(text) or text.count(",") > 1:
            return "." if text.rfind(".") > text.rfind(",") or text.count(",") > 1 else ","
    if not with_commas or any("." in text and not _GROUPED["."].fullmatch(text) for text in texts):
        return "."
    row, text = with_commas[0]
    raise Unreadable(
        f"{checks.shown(text)} on line {table.lines[row]}, under {checks.shown(name)}, could have a decimal "
        "comma or a thousands separator. Say which with --decimal , or --decimal ."
    )
