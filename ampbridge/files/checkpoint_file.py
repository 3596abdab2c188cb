"""A state dict as a safetensors file. Nothing is ever unpickled."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ampbridge.backend import Replicas
from ampbridge.files.atomic import replacing
from ampbridge.files.parsing import parse_json
from ampbridge.files.tensor_file import opened
from ampbridge.spec.checks import printable, shown
from ampbridge.spec.errors import CheckpointError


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
        return checked(path)


def is_checkpoint(metadata: Mapping[str, str]) -> bool:
    """Return whether a safetensors file with this `metadata` is one that `write` saved."""
    return "header" in metadata and "crc32" in metadata


def checked(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what `read` does for `path`, but fail with the bare cause."""
    with opened(path) as file:
        metadata = file.metadata() or {}
        if not is_checkpoint(metadata):
            raise CheckpointError("it is a safetensors file, but not one that amp.save wrote")
        names = file.keys()
        state = {name: file.get_tensor(name) for name in names} | {"header": metadata["header"]}
        recorded = dict(parse_json(metadata["crc32"]))
    found = _checksums(state)
    for name in recorded | found:
        if name not in found:
            raise CheckpointError(f"it lacks the entry {shown(name)}")
        if found[name] != recorded.get(name):
            raise CheckpointError(f"its entry {shown(name)} is damaged or was edited: the checksum differs")
    return state
