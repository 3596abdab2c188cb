"""Replacing a file so that a kill or a full disk leaves the earlier one whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path in the same folder to write. It takes the place of `path` once it is on disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError("it is not a regular file")
    # The target's name may already be as long as the file system allows, so it is no part of the draft's.
    draft = target.with_name(f".ampbridge-{secrets.token_hex(8)}.tmp")
    try:
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        else:
            draft.chmod(mode)  # safetensors writes its files for the owner alone
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
                os.fsync(folder)
        finally:
            os.close(folder)
