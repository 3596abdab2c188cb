"""Reads a user's text file in any of the encodings that editors, shells and spreadsheets save."""

import os

import charset_normalizer

from ampbridge.spec.errors import SettingError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: str | os.PathLike[str], *, limit: int | None = None, head: int | None = None) -> str:
    """Read a file in UTF-8, in UTF-16 with a byte-order mark, or in Windows-1252.

    Args:
        path: The file.
        limit: Refuse a file of more bytes than this.
        head: Return only the characters that lie within this many bytes of the file's start.

    Returns:
        The text without its byte-order mark, and with every line ending as a line feed.

    Raises:
        SettingError: The file cannot be read, is too large or is not text. The message names it.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(-1 if limit is None else limit + 1)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror or error}.") from error
    if limit is not None and len(data) > limit:
        raise SettingError(f"Cannot read {path}: it is larger than the limit of {limit / 2**20:g} MiB.")
    # The library ranks encodings by how much a sample looks like prose, which progress bars, colour codes and
    # emoji do not. With an empty sample it takes the first encoding in which the whole file is valid. It must
    # also not take a phrase such as "encoding: cp1252" in the text for a declaration.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise SettingError(f"Cannot read {path}: it is not text. Save it as plain text in UTF-8.")
    if head is not None:
        text = data[:head].decode(match.encoding, "ignore").removeprefix("\N{BYTE ORDER MARK}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
