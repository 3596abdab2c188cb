"""Parses delimited text, as loggers and spreadsheets save it."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from ampbridge.comparison.logs.tables import MOST_COLUMNS, IsLoss, Log, Table, UnusableLog
from ampbridge.spec import checks

_HEADER_WITHIN = 100
_SEPARATORS = (",", ";", "\t", "|", " ")
_FILLED_LINE = re.compile(r"^[^\S\n]*+\S.*", re.MULTILINE)
_PRINTED_LOSS = re.compile(r"loss[:= ] *-?\d+\.\d", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*(e[-+]?\d+)?|[.,]\d+|nan|inf)|tensor\(.*", re.IGNORECASE)


def parse_csv_log(text: str, is_loss: IsLoss) -> Log:
    """Find a log's header and separator.

    Args:
        text: The log, which is not blank.
        is_loss: Recognises the loss's name, and so the header.

    Returns:
        The log. Numbers alone, one on each line, are its column `loss`.

    Raises:
        UnusableLog: It has no header, or is malformed.
    """
    found = list(itertools.islice(_FILLED_LINE.finditer(text), _HEADER_WITHIN))
    top = [match[0] for match in found]
    if all(_NUMBER.fullmatch(line.strip()) and "," not in line for line in top):
        return Log(["loss"], functools.partial(_rows, text, 0, ["loss"], ";"))
    with _csv_errors():
        index, separator = _header(top, is_loss)
        names = _cells(top[index].lstrip("#"), separator)
    if len(names) > MOST_COLUMNS:
        raise UnusableLog(f"it has more than the limit of {MOST_COLUMNS} columns")
    end = found[index].end()
    body, above = text[end + 1 :], text.count("\n", 0, end) + 1
    if separator == " ":
        body = "\n".join(line.strip(" ") for line in body.split("\n"))
    return Log(list(dict.fromkeys(names)), functools.partial(_rows, body, above, names, separator))


@contextlib.contextmanager
def _csv_errors() -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise UnusableLog(f"it is not CSV ({error}); look for a quote that is never closed") from error


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _header(lines: Sequence[str], is_loss: IsLoss) -> tuple[int, str]:
    """Return the header's line and separator. A title may mention the loss too, so the last candidate wins."""
    found: tuple[int, str] | None = None
    names: list[str] = []
    for index, (line, below) in enumerate(itertools.pairwise([*lines, ""])):
        splits = {separator: _cells(line, separator) for separator in _SEPARATORS}
        if found is not None:
            cells = zip(names, splits[found[1]], strict=False)
            if any(_NUMBER.fullmatch(cell) and is_loss(name) for name, cell in cells):
                return found
        marks = [s for s in _SEPARATORS[:-1] if len(splits[s]) > 1]
        separator = max(marks, key=lambda s: (s != ",", len(splits[s]))) if marks else ";"
        if not marks and 1 < len(splits[" "]) == len(below.split()):
            separator = " "
        if any(map(is_loss, splits[separator])) and not any(map(_NUMBER.fullmatch, splits[separator])):
            found, names = (index, separator), splits[separator]
    if found is None:
        raise UnusableLog(
            f"no header with a loss column is in its first {_HEADER_WITHIN} lines, which begin with "
            f"{checks.shown(lines[0])}. Add a header, or name the column with --loss-column"
        )
    if _PRINTED_LOSS.search(lines[found[0]]):
        raise UnusableLog(
            f"it has printed lines such as {checks.shown(lines[found[0]])}, and no table. Log to CSV or JSON, "
            "as Keras's CSVLogger does"
        )
    return found


def _rows(body: str, above: int, names: list[str], separator: str, chosen: Collection[str]) -> Table:
    table, width = Table(columns={name: [] for name in chosen}, separator=separator), len(names)
    for name in chosen:
        if names.count(name) > 1:
            raise UnusableLog(f"it has two columns named {checks.shown(name)}; rename or remove one")
    targets = [(names.index(name), column) for name, column in table.columns.items()]
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True)
    with _csv_errors():
        for row in reader:
            if not row or row[0].startswith(("#", "```")) or row == names:
                continue
            if len(row) > width and any(cell.strip() for cell in row[width:]):
                raise UnusableLog(
                    f"line {above + reader.line_num} has {len(row)} cells, and the header {width}. If the "
                    "numbers have decimal commas, quote them or separate the cells with semicolons"
                )
            table.lines.append(above + reader.line_num)
            for place, column in targets:
                column.append(row[place] if place < len(row) else "")
    return table
