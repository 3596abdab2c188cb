"""Printing and file output that the subcommands share."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ampbridge.files.text import write_text
from ampbridge.spec.checks import printable
from ampbridge.spec.errors import SettingError


def console() -> Console:
    """Return a console that interprets no markup, and does not squeeze tables that go to a file."""
    output = Console(markup=False, emoji=False, highlight=False)
    if not output.is_terminal:
        output.width = 200
    return output


def table(*columns: str, right: Sequence[str] = ()) -> Table:
    """Start a table in the commands' style.

    Args:
        columns: The column headings.
        right: The headings of the columns to align to the right.

    Returns:
        A table with no rows.
    """
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        made.add_column(column, justify="right" if column in right else "left", overflow="fold")
    return made


def say(*lines: str) -> None:
    """Print lines without wrapping them. Control characters, and any that the output cannot encode, are escaped."""
    output = console()
    for line in map(printable, lines):
        output.print(line.encode(output.encoding, "backslashreplace").decode(output.encoding), soft_wrap=True)


def require_writable(*paths: str | None) -> None:
    """Refuse a bad output path before the work and not after it. A path that is None was not asked for."""
    for path in (path for path in paths if path is not None):
        try:
            os.stat(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise SettingError(f"Cannot write {path}: {error.strerror}.") from error
        folder = Path(path).absolute().parent
        if Path(path).is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise SettingError(f"Cannot write {path}: name a file in a folder that exists and is writable.")


def write_json(path: str, data: Any) -> None:
    """Write `data` to `path` as strict JSON, which has no NaN or infinity."""
    write_text(path, json.dumps(data, indent=1, allow_nan=False) + "\n")
