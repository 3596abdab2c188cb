"""A log as text, and as the columns of raw values that the parsers make of it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ampbridge.files.text import read_text
from ampbridge.spec.errors import SettingError

LARGEST_FILE = 2**29
MOST_COLUMNS = 1000

IsLoss = Callable[[str], bool]
"""Says whether a column's name could be that of the loss."""


class UnusableLog(SettingError):
    """Says why a log cannot be used. `read_log` adds the file's name."""


@dataclass
class Table:
    """Some columns of a log, before their cells are read as numbers.

    Args:
        lines: Each row's number in the file.
        columns: The cells by their column's name. A cell is text, a JSON value or None.
        separator: What separates the cells, or None for JSON.
        notes: What was left out while reading.
        unit: What `lines` counts.
    """

    lines: list[int] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    separator: str | None = None
    notes: list[str] = field(default_factory=list)
    unit: str = "line"

    def place(self, row: int) -> str:
        """Say where a row is in the file, as in `line 7`."""
        return f"{self.unit} {self.lines[row]}"


@dataclass(frozen=True)
class Log:
    """A log whose columns can be chosen before any is built, so that the others cost nothing.

    Args:
        names: The names of all columns.
        table: Returns the columns with the given names.
        lengths: The length of each column, if the file holds them as separate lists.
    """

    names: list[str]
    table: Callable[[Collection[str]], Table]
    lengths: dict[str, int] = field(default_factory=dict)


def log_text(path: str) -> str:
    """Return a log's text. Raise `SettingError` if it has none."""
    if Path(path).name.startswith("events.out.tfevents.") and Path(path).suffix not in (".csv", ".json"):
        raise UnusableLog(
            "it is TensorBoard's binary event file. Download the loss from there as CSV or JSON"
        )
    text = read_text(path, limit=LARGEST_FILE).rstrip("\x1a")  # DOS ends a file with Ctrl-Z.
    if not text or text.isspace():
        raise UnusableLog("it is empty")
    return text
