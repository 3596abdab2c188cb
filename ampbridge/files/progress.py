"""One line of progress on a terminal."""

import sys


def show_progress(text: str) -> None:
    """Replace the line. An empty `text` clears it, and nothing is written unless stderr is a terminal."""
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
