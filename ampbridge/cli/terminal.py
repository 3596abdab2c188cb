"""Output that the commands share."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ampbridge.files.atomic import replacing
from ampbridge.spec.errors import SettingError


def printable(text: str) -> str:
    """Text from a user's file or a plugin, with no character that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def console() -> Console:
    """One that reads no markup in what it prints, and does not squeeze tables that go to a file."""
    output = Console(markup=False, emoji=False, highlight=False)
    if not output.is_terminal:
        output.width = 200
    return output


def table(*columns: str, right: Sequence[str] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        made.add_column(column, justify="right" if column in right else "left", overflow="fold")
    return made


def say(line: str) -> None:
    """One line that stays one line, however narrow the terminal."""
    console().print(printable(line), soft_wrap=True)


def require_writable(path: str | None) -> None:
    """Refuse a bad output path before the work, not after it."""
    if path is not None:
        folder = Path(path).absolute().parent
        if Path(path).is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise SettingError(f"Cannot write {path}: name a file in a folder that exists and is writable.")


def write_text(path: str, text: str) -> None:
    try:
        if Path(path).exists() and not Path(path).is_file():  # such as /dev/stdout
            Path(path).write_text(text, "utf-8")
            return
        with replacing(path) as draft:
            draft.write_text(text, "utf-8")
    except OSError as error:
        raise SettingError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_json(path: str, data: Any) -> None:
    write_text(path, json.dumps(data, indent=1, allow_nan=False) + "\n")
