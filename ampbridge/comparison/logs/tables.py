"""Parses CSV and JSON lines, as loggers and spreadsheets save them, into columns of raw values."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ampbridge.files.text import read_text
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError

LARGEST_FILE = 2**29
DEEPEST_NESTING = 32
MOST_COLUMNS = 1000
_HEADER_WITHIN = 100
_SEPARATORS = (",", ";", "\t", "|", " ")
_CHUNK = 20_000
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*(e[-+]?\d+)?|[.,]\d+|nan|inf)|tensor\(.*", re.IGNORECASE)

Wanted = Callable[[str], bool]


class UnusableLog(SettingError):
    """Says why a log cannot be used. `read_log` adds the file's name."""


@dataclass
class Table:
    """The cells of a log, before they are read as numbers.

    Args:
        lines: Each row's line number in the file.
        columns: The cells of the wanted columns, by name. A cell is text, a JSON value or None.
        names: The names of all columns.
        separator: What separates the cells, or None for JSON.
        notes: What was left out while reading.
    """

    lines: list[int] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    separator: str | None = None
    notes: list[str] = field(default_factory=list)


def read_table(path: str, wanted: Wanted, is_loss: Wanted) -> Table:
    """Parse a log. Its content, and not its name, decides whether it is CSV or JSON.

    Args:
        path: The file.
        wanted: Says from a column's name whether to keep its cells.
        is_loss: Says whether a name could be that of the loss, which is how a CSV header is recognised.

    Returns:
        The table.

    Raises:
        UnusableLog: The file is empty or malformed.
    """
    text = read_text(path, limit=LARGEST_FILE).rstrip("\x1a")  # DOS ends a file with Ctrl-Z.
    if not text or text.isspace():
        raise UnusableLog("it is empty")
    if re.match(r"\s*\[\s*\{", text) or re.match(r'\s*\{(\s*\n\s*"|[^\n]*"log_history")', text):
        return _json_document(text, wanted)
    if re.search(r'^\s*\{\s*["\']', text[:100_000], re.MULTILINE):
        return _json_lines(text, wanted)
    return _delimited(text, wanted, is_loss)


# JSON


def _parsed(text: str, where: str) -> Any:
    too_deep = UnusableLog(f"{where} is nested deeper than the limit of {DEEPEST_NESTING} levels")
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise too_deep from error
    level = [value] if text.count("{") + text.count("[") > DEEPEST_NESTING else []
    for _ in range(DEEPEST_NESTING):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = [v for values in inner for v in values if isinstance(v, dict | list)]
        if not level:
            return value
    raise too_deep


def _json_document(text: str, wanted: Wanted) -> Table:
    try:
        document = _parsed(text, "it")
    except json.JSONDecodeError as error:
        raise UnusableLog(f"line {error.lineno} is not JSON ({error.msg})") from error
    records = document.get("log_history") if isinstance(document, dict) else document
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UnusableLog("it is one JSON value, but not a list of records; write one object on each line")
    table = Table()
    _add_records(table, range(1, len(records) + 1), [dict(_flat(record)) for record in records], wanted)
    return table


def _json_lines(text: str, wanted: Wanted) -> Table:
    table, lines, others = Table(), text.split("\n"), 0
    for start in range(0, len(lines), _CHUNK):
        numbered = enumerate(map(str.strip, lines[start : start + _CHUNK]), start + 1)
        chunk = {n: line for n, line in numbered if line}
        objects = {n: line for n, line in chunk.items() if line[0] == "{"}
        others += len(chunk) - len(objects)
        joined = ",".join(objects.values())
        nested = joined.count("{") + joined.count("[") > len(objects)
        try:  # One call for many flat lines is several times faster.
            records = [] if nested else json.loads(f"[{joined}]")
        except ValueError:
            records = []
        if len(records) != len(objects) or not all(isinstance(record, dict) for record in records):
            records = [dict(_flat(_record(line, n, n == len(lines), table))) for n, line in objects.items()]
        _add_records(table, list(objects), records, wanted)
    if others:
        table.notes.append(f"{others} line(s) that hold no JSON object were passed over")
    return table


def _record(line: str, number: int, is_last: bool, table: Table) -> Any:
    try:
        return _parsed(line, f"line {number}")
    except UnusableLog:
        raise
    except ValueError as error:
        cause = getattr(error, "msg", "a number is too long")
    mended = re.sub(r"(:\s*)([-+]?(?:nan|inf(?:inity)?))(?=\s*[,}])", r'\1"\2"', line, flags=re.IGNORECASE)
    mended = re.sub(r",\s*}$", "}", mended.rstrip(","))
    if '"' not in line:  # a printed Python dict
        mended = mended.replace("'", '"')
    if mended != line:
        return _record(mended, number, is_last, table)
    if is_last and not line.endswith("}"):
        table.notes.append("its last line is cut off, and was left out")
        return {}
    raise UnusableLog(f"line {number} is not JSON ({cause}): {checks.shown(line)}")


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _add_records(table: Table, lines: Sequence[int], records: list[Any], wanted: Wanted) -> None:
    table.names = list(dict.fromkeys(itertools.chain(table.names, *records)))
    if len(table.names) > MOST_COLUMNS:
        raise UnusableLog(f"it has more than the limit of {MOST_COLUMNS} different keys")
    for name in filter(wanted, table.names):
        if name not in table.columns:
            table.columns[name] = [None] * len(table.lines)
        table.columns[name] += [record.get(name) for record in records]
    table.lines += lines


# CSV


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _header(lines: Sequence[str], is_loss: Wanted) -> tuple[int, str]:
    """Return the header's line and separator. A title may mention the loss too, so the last candidate wins."""
    found: tuple[int, str] | None = None
    for index, line in enumerate(lines):
        splits = {separator: _cells(line, separator) for separator in _SEPARATORS}
        if found is not None:
            names, cells = _cells(lines[found[0]], found[1]), splits[found[1]]
            if any(is_loss(n) and _NUMBER.fullmatch(c) for n, c in zip(names, cells, strict=False)):
                break
        marks = [s for s in _SEPARATORS[:-1] if len(splits[s]) > 1]
        separator = max(marks, key=lambda s: (s != ",", len(splits[s]))) if marks else ";"
        if not marks and len(splits[" "]) > 1:
            below = [row.split() for row in lines[index + 1 :] if row.strip()][:1]
            separator = " " if below and len(below[0]) == len(splits[" "]) else separator
        if any(map(is_loss, splits[separator])) and not any(map(_NUMBER.fullmatch, splits[separator])):
            found = index, separator
    if found is None:
        first = next(line for line in [*lines, "..."] if line.strip())
        raise UnusableLog(
            f"no header with a loss column is in its first {_HEADER_WITHIN} lines, which begin with "
            f"{checks.shown(first)}. Add a header, or name the column with --loss-column"
        )
    return found


def _delimited(text: str, wanted: Wanted, is_loss: Wanted) -> Table:
    top = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    try:
        if all(_NUMBER.fullmatch(line.strip()) and "," not in line for line in top if line.strip()):
            return _rows(text, 0, ["loss"], ";", wanted)
        index, separator = _header(top, is_loss)
        body = "".join(text.split("\n", index + 1)[index + 1 :])
        if separator == " ":
            body = re.sub(r"^ +| +$", "", body, flags=re.MULTILINE)
        return _rows(body, index + 1, _cells(top[index].lstrip("#"), separator), separator, wanted)
    except csv.Error as error:
        raise UnusableLog(f"it is not CSV ({error}); look for a quote that is never closed") from error


def _rows(body: str, above: int, names: list[str], separator: str, wanted: Wanted) -> Table:
    if len(names) > MOST_COLUMNS:
        raise UnusableLog(f"it has more than the limit of {MOST_COLUMNS} columns")
    table, width = Table(names=names, separator=separator), len(names)
    table.columns = {name: [] for name in names if wanted(name)}
    for name in table.columns:
        if names.count(name) > 1:
            raise UnusableLog(f"it has two columns named {checks.shown(name)}; rename or remove one")
    targets = [(names.index(name), column) for name, column in table.columns.items()]
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True)
    for row in reader:
        if not row or row[0].startswith(("#", "```")) or row == names:
            continue
        if len(row) != width:
            if any(cell.strip() for cell in row[width:]):
                raise UnusableLog(
                    f"line {above + reader.line_num} has {len(row)} cells, and the header {width}. If the "
                    "numbers have decimal commas, quote them or separate the cells with semicolons"
                )
            row += [""] * (width - len(row))
        table.lines.append(above + reader.line_num)
        for place, column in targets:
            column.append(row[place])
    return table
