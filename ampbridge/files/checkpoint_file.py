"""A state dict as a safetensors file. Nothing is ever unpickled."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ampbridge.backend import Replicas
from ampbridge.files.atomic import replacing
from ampbridge.files.parsing import parse_json
from ampbridge.spec.checks import printable, shown
from ampbridge.spec.errors import CheckpointError

_LARGEST_HEADER = 100_000_000  # safetensors' own limit, in bytes


def _checksums(state: Mapping[str, Any]) -> dict[str, int]:
    """One for each entry, so that an error can name the damaged one."""
    return {
        name: zlib.crc32(value.encode() if isinstance(value, str) else np.ascontiguousarray(value).data)
        for name, value in state.items()
    }


@contextlib.contextmanager
def _failing_as(verb: str, path: object, outcome: str) -> Iterator[None]:
    """Turn any failure into a `CheckpointError` that names the file, the cause and what became of the state."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"A checkpoint needs a file's path; got a {type(path).__name__}.")
    try:
        yield
    except (CheckpointError, OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(printable(f"Cannot {verb} {path}: {cause}. {outcome}")) from error


def write(path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    """Save a state dict atomically, with a checksum for each entry.

    Args:
        path: The file.
        state: Arrays by name, and the text `header`.

    Raises:
        CheckpointError: The file cannot be written.
    """
    arrays = {name: np.asarray(value, order="C") for name, value in state.items() if name != "header"}
    with _failing_as("write", path, "An earlier file there is unchanged."), replacing(path) as draft:
        save_file(arrays, draft, metadata={"header": state["header"], "crc32": json.dumps(_checksums(state))})


def write_once(path: str | os.PathLike[str], state: Mapping[str, Any], replicas: Replicas | None) -> None:
    """Have the first process `write` the file. All of them wait for it, and all raise if it fails.

    Args:
        path: The file.
        state: The state dict.
        replicas: The processes of the run.
    """
    if replicas is None:
        write(path, state)
        return
    failure = ""
    if replicas.is_first:
        try:
            write(path, state)
        except CheckpointError as error:
            failure = str(error)
    if failure := replicas.share_text(failure)[0]:
        raise CheckpointError(failure)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Load a state dict that `write` saved, and check every entry.

    Args:
        path: The file.

    Returns:
        The state dict.

    Raises:
        CheckpointError: The file cannot be read, is damaged or is not a checkpoint.
    """
    with _failing_as("load", path, "Nothing was loaded."):
        return _read(Path(path))


def _read(path: Path) -> dict[str, Any]:
    size = path.stat().st_size
    if not path.is_file():
        raise CheckpointError("it is not a regular file")
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{":
        cause = "it is cut off" if size < 9 else "it is not a safetensors file"
        if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
            cause += " but a pickle or a zip archive, which ampbridge never opens"
        raise CheckpointError(cause)
    claimed = int.from_bytes(start[:8], "little")
    if claimed > min(size - 8, _LARGEST_HEADER):
        raise CheckpointError(f"it is cut off or damaged: its header claims {claimed} bytes of {size}")
    try:
        # A mapped file would count as a second copy in the process's memory.
        with safe_open(path, framework="numpy", backend="pread") as file:
            metadata = file.metadata() or {}
            if "header" not in metadata or "crc32" not in metadata:
                raise CheckpointError("it is a safetensors file, but not one that amp.save wrote")
            names = file.keys()
            state = {name: file.get_tensor(name) for name in names} | {"header": metadata["header"]}
        recorded = dict(parse_json(metadata["crc32"]))
    except (SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"it is cut off or damaged ({error})") from error
    found = _checksums(state)
    for name in recorded | found:
        if name not in found:
            raise CheckpointError(f"it lacks the entry {shown(name)}")
        if found[name] != recorded.get(name):
            raise CheckpointError(f"its entry {shown(name)} is damaged or was edited: the checksum differs")
    return state
