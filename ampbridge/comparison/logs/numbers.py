"""Reads a log's cells as numbers, however a logger, a spreadsheet or a locale has written them."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.logs.tables import Table, UnusableLog
from ampbridge.files.parsing import BeyondLimit, parse_float
from ampbridge.spec import checks

_BLANKS = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"}
_WORDS = {"\u221e": "inf", "-\u221e": "-inf", "#num!": "nan", "#div/0!": "nan", "-nan(ind)": "nan"}
_FLAGS = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


def ungroup_scales(scales: list[Any]) -> list[Any]:
    """Remove thousands separators from loss scales, where 65,536 and 65.536 can only be a power of two.

    Args:
        scales: The cells of a column of loss scales.

    Returns:
        The cells, with such powers of two as plain digits.
    """
    plain = {}
    for text in {cell for cell in scales if isinstance(cell, str) and len(cell) < 60}:
        digits = re.sub("[.,]", "", text)
        if any(pattern.fullmatch(text) for pattern in _GROUPED.values()) and int(digits).bit_count() == 1:
            plain[text] = digits
    return [plain.get(cell, cell) if isinstance(cell, str) else cell for cell in scales]


def parse_column(
    table: Table, name: str, decimal: str | None, *, whole: bool = False, flags: bool = False
) -> tuple[Array, Array]:
    """Convert one column to numbers.

    Args:
        table: The log.
        name: The column.
        decimal: The decimal mark, or None to infer it from the column.
        whole: Whether the column holds whole numbers, so that `1.000` may be a thousand.
        flags: Whether words such as `true` and `no` count as 1 and 0.

    Returns:
        The value in each row, and whether each row has one.

    Raises:
        UnusableLog: A cell is not a number, or the decimal mark is ambiguous.
    """
    cells = table.columns[name]
    if decimal != "," and None not in cells and (flags or bool not in set(map(type, cells))):
        try:
            values = np.fromiter(map(float, cells), float, len(cells))
            if not (np.isinf(values).any() or (whole and table.separator and "." in "".join(cells))):
                return values, np.ones(len(cells), bool)
        except (ValueError, TypeError, OverflowError):
            pass
    texts = [_tidied(cell) for cell in cells]
    mark = decimal or ("." if whole else _decimal_mark(table, name, texts))
    # A step of 1.000 is a thousand, unless every step has three zero decimals.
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
            values[row], given[row] = _FLAGS[text] if flags and text in _FLAGS else parse_float(plain), True
        except BeyondLimit as error:
            raise UnusableLog(f"{table.place(row)} {error}, under {checks.shown(name)}") from None
        except ValueError:
            raise UnusableLog(
                f"{table.place(row)} has {checks.shown(cells[row])} under {checks.shown(name)}, which is "
                f"not a number with {mark!r} as its decimal mark"
            ) from None
    return values, given


def _tidied(cell: Any) -> str:
    text = str(cell).strip().lower()
    if not text.isascii() or " " in text or "'" in text or "(" in text:
        # One character at a time, since sorting a long run of accents takes quadratic time.
        text = text if text.isascii() else "".join(unicodedata.normalize("NFKC", c) for c in text)
        if inner := re.fullmatch(r"(?:tensor|tf\.tensor|np\.float\d+)\(\[?([^,\])]++).*\)", text):
            return inner[1]
        text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", text).replace("\u2212", "-").lstrip("'")
    return _WORDS.get(text, text)


def _decimal_mark(table: Table, name: str, texts: Sequence[str]) -> str:
    """Infer a column's decimal mark. 1,234 alone is ambiguous, but one value such as 0,5 settles it."""
    with_commas = [(row, text) for row, text in enumerate(texts) if "," in text]
    for _, text in with_commas:
        if not _GROUPED[","].fullmatch(text) or text.count(",") > 1:
            return "." if text.rfind(".") > text.rfind(",") or text.count(",") > 1 else ","
    if not with_commas or any("." in text and not _GROUPED["."].fullmatch(text) for text in texts):
        return "."
    row, text = with_commas[0]
    raise UnusableLog(
        f"{checks.shown(text)} on {table.place(row)}, under {checks.shown(name)}, could have a decimal "
        "comma or a thousands separator. Say which with --decimal , or --decimal ."
    )
