"""Parses logs that are one JSON value or have one on each line. Printed Python dicts and lists count as JSON."""

import array
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ampbridge.comparison.logs.tables import MOST_COLUMNS, IsLoss, Log, Table, UnusableLog
from ampbridge.files.parsing import BeyondLimit, parse_json
from ampbridge.spec import checks

_LONGEST_NAME = 1000
_LINES_WITHIN = 100_000
_CHUNK = 20_000
_TENSORBOARD = ("Wall time", "Step", "Value")

_REMARK = re.compile(r"\n(?:```|//|#).*")
# A list of records, of rows or of numbers. Lines of text can start with a bracket too.
_LIST = re.compile(r"""\[\s*+(?:\{|\[\s*+\d|[-+.,\w\s"'()]*+\]\Z)""")
# An object starts a line, or follows one of tqdm's progress bars.
_OBJECT = re.compile(r"""(?:^|it/s\]|s/it\]|\x1b\[A)[^\S\n]*+(\{\s*+["'])""", re.M)
_LOOSE = re.compile(
    r""""(?:[^"\\\n]|\\.)*+"?|'(?P<quoted>(?:[^'\\\n]|\\.)*+)'?|(?P<comma>,)(?=\s*+(?:[]}]|\Z))"""
    r"|(?P<word>\b(?:true|false|none)\b)"
    r"|(?P<number>[-+]?\b(?:nan|inf|infinity)\b|(?:tensor|np\.float\d+)\([^()]*+\))",
    re.IGNORECASE,
)

Record = dict[str, Any]


def parse_json_log(text: str, is_loss: IsLoss) -> Log | None:
    """Parse a log if its content looks like JSON.

    Args:
        text: The log.
        is_loss: Recognises the loss's name.

    Returns:
        The log, or None if it is not JSON. Nested keys are joined with dots.

    Raises:
        UnusableLog: It is malformed, or beyond a limit.
    """
    bare = _REMARK.sub("\n", f"\n{text}")[1:]
    content = bare.strip()
    first, _, rest = content.partition("\n")
    starts_with_object = _OBJECT.match(content)
    is_one_object = starts_with_object and not (rest and first.rstrip(", \t").endswith("}"))
    if is_one_object or _LIST.match(content):
        return _document(bare, is_loss)
    if starts_with_object or _OBJECT.search(content[:_LINES_WITHIN]):
        notes: list[str] = []
        return _gathered(_lines(text.split("\n"), notes), "line", notes)
    return None


def _mended(match: re.Match[str]) -> str:
    if match.lastgroup in ("quoted", "number"):
        return json.dumps(match[match.lastgroup])
    if match["word"]:
        return match["word"].lower().replace("none", "null")
    return "" if match["comma"] else match[0]


def _parsed(text: str, where: str) -> Any:
    """Parse JSON that may have trailing commas, or Python's spelling of strings and values."""
    try:
        try:
            return parse_json(text)
        except json.JSONDecodeError:
            return parse_json(_LOOSE.sub(_mended, text))
    except BeyondLimit as error:
        raise UnusableLog(f"{where} {error}") from error


def _flat(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if len(prefix) > _LONGEST_NAME:  # Every key inside would copy it.
        raise UnusableLog(f"the key {checks.shown(prefix)} is longer than the limit of {_LONGEST_NAME}")
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _gathered(records: Iterable[tuple[int, Record]], unit: str, notes: list[str]) -> Log:
    """Make a log of numbered, flat records. Each key keeps only the rows that have it."""
    lines: list[int] = []
    cells: dict[str, tuple[array.array[int], list[Any]]] = {}
    for row, (line, record) in enumerate(records):
        lines.append(line)
        for name, value in record.items():
            if name not in cells:
                cells[name] = array.array("i"), []
                _check_width(cells)
            rows, values = cells[name]
            rows.append(row)
            values.append(value)

    def table(chosen: Collection[str]) -> Table:
        columns: dict[str, list[Any]] = {name: [None] * len(lines) for name in chosen}
        for name, column in columns.items():
            for row, value in zip(*cells[name], strict=True):
                column[row] = value
        return Table(lines, columns, notes=notes, unit=unit)

    return Log(list(cells), table)


def _check_width(names: Collection[str]) -> None:
    if len(names) > MOST_COLUMNS:
        raise UnusableLog(f"it has more than the limit of {MOST_COLUMNS} different keys")


# One value


def _document(text: str, is_loss: IsLoss) -> Log:
    try:
        document = _parsed(text, "it")
    except json.JSONDecodeError as error:
        raise UnusableLog(f"line {error.lineno} is not JSON ({error.msg})") from error
    if isinstance(document, dict) and "log_history" in document:
        document = document["log_history"]
    if isinstance(document, dict):
        lists = _lists(document)
        if any(map(is_loss, lists)) and not isinstance(document.get("loss"), int | float):
            return _history(lists)
        return _gathered([(text.count("\n", 0, text.index("{")) + 1, dict(_flat(document)))], "line", [])
    if not isinstance(document, list):
        raise UnusableLog(f"its log_history is {checks.shown(document)}, and not a list of records")
    return _gathered(((n, _item(item, n)) for n, item in enumerate(document, 1)), "item", [])


def _item(item: Any, number: int) -> Record:
    """Name the values of one item in a list: a record, a row of TensorBoard's, or the loss alone."""
    if isinstance(item, dict):
        return dict(_flat(item))
    if not isinstance(item, list):
        return {"loss": item}
    if len(item) == len(_TENSORBOARD) and isinstance(item[1], int | float) and item[1] % 1 == 0:
        return dict(zip(_TENSORBOARD, item, strict=True))
    raise UnusableLog(
        f"item {number} is {checks.shown(item)}, which is not TensorBoard's [wall time, step, value]. "
        "Write objects, whose keys name the values"
    )


def _lists(document: Record) -> dict[str, list[Any]]:
    """Return an object's lists. pandas writes each as an object whose keys are the row numbers."""
    tables = {name: value for name, value in document.items() if isinstance(value, dict)}
    numbered = {name: list(rows.values()) for name, rows in tables.items() if all(map(str.isdigit, rows))}
    return {name: value for name, value in _flat(document | numbered) if isinstance(value, list)}


def _history(lists: dict[str, list[Any]]) -> Log:
    """Make a log of one list for each metric, as in Keras's history. Validation may have a shorter one."""
    _check_width(lists)

    def table(chosen: Collection[str]) -> Table:
        rows = max(len(lists[name]) for name in chosen)
        columns = {name: lists[name] + [None] * (rows - len(lists[name])) for name in chosen}
        return Table(list(range(1, rows + 1)), columns, unit="item")

    return Log(list(lists), table, {name: len(values) for name, values in lists.items()})


# One value on each line


def _lines(lines: list[str], notes: list[str]) -> Iterator[tuple[int, Record]]:
    others = 0
    for start in range(0, len(lines), _CHUNK):
        objects = {}
        for number, line in enumerate(map(str.strip, lines[start : start + _CHUNK]), start + 1):
            if line.startswith("{"):
                objects[number] = line
            elif found := _OBJECT.search(line):
                objects[number] = line[found.start(1) :]
            elif line:
                others += 1
        records = _all_at_once(objects.values()) or [
            dict(_flat(_record(line, n, n == len(lines), notes))) for n, line in objects.items()
        ]
        yield from zip(objects, records, strict=True)
    if others:
        notes.append(f"{others} line(s) that hold no JSON object were passed over")


def _all_at_once(lines: Collection[str]) -> list[Record]:
    """Parse flat, strict lines in one call, which is several times faster. Any others give no record."""
    joined = ",".join(lines)
    try:
        records = [] if joined.count("{") + joined.count("[") > len(lines) else parse_json(f"[{joined}]")
    except ValueError:
        return []
    return records if len(records) == len(lines) and all(isinstance(r, dict) for r in records) else []


def _record(line: str, number: int, is_last: bool, notes: list[str]) -> Any:
    try:
        return _parsed(line, f"line {number}")
    except json.JSONDecodeError as error:
        if is_last and not line.rstrip(",").endswith("}"):
            notes.append("its last line is cut off, and was left out")
            return {}
        raise UnusableLog(f"line {number} is not JSON ({error.msg}): {checks.shown(line)}") from error
