"""Reads text in any of the encodings that editors, shells and spreadsheets save, and writes it in UTF-8."""

import os
import re
from pathlib import Path

from ampbridge.files.atomic import replacing
from ampbridge.spec.checks import printable
from ampbridge.spec.errors import SettingError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_CHARACTER_START = re.compile(rb"[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf]")
"""Two bytes that continue neither a UTF-8 sequence nor a UTF-16 surrogate pair."""


def read_text(path: str | os.PathLike[str], *, limit: int, truncate: bool = False) -> str:
    """Read a file in UTF-8, in UTF-16 with a byte-order mark, or in Windows-1252.

    Args:
        path: The file.
        limit: The most bytes to read, which must be an even number.
        truncate: Whether to cut a larger file between two characters. Otherwise it is refused.

    Returns:
        The text without its byte-order mark, and with every line ending as a line feed.

    Raises:
        SettingError: The file cannot be read, is too large or is not text. The message names it.
    """
    import charset_normalizer  # Here, since training does without it.

    try:
        with open(path, "rb") as file:
            data = file.read(limit + 2)
    except OSError as error:
        raise SettingError(f"Cannot read {printable(path)}: {error.strerror or error}.") from error
    if len(data) > limit and not truncate:
        raise SettingError(
            f"Cannot read {printable(path)}: it is larger than the limit of {limit / 2**20:g} MiB."
        )
    if len(data) > limit:
        data = data[: next((end for end in range(limit, 0, -2) if _CHARACTER_START.match(data, end)), limit)]
    # The library ranks encodings by how much a sample looks like prose, which progress bars, colour codes and
    # emoji do not. With an empty sample it takes the first encoding in which the whole file is valid. It must
    # also not take a phrase such as "encoding: cp1252" in the text for a declaration.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise SettingError(f"Cannot read {printable(path)}: it is not text. Save it as plain text in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a file in UTF-8. A regular file is replaced atomically.

    Args:
        path: The file, or a device such as `/dev/stdout`.
        text: Its new content.

    Raises:
        SettingError: The file cannot be written. The message names it.
    """
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_text(text, "utf-8")
            return
        with replacing(path) as draft:
            draft.write_text(text, "utf-8")
    except OSError as error:
        raise SettingError(f"Cannot write {printable(path)}: {error.strerror or error}.") from error
