"""Reading any safetensors file. A failure is a `CheckpointError` whose text is a clause, or an `OSError`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from ampbridge.backend import Array
from ampbridge.spec.checks import shown
from ampbridge.spec.errors import CheckpointError

_LARGEST_HEADER = 100_000_000  # safetensors' own limit, in bytes
_FLOATS: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_COUNTERS = ("BOOL", "I32", "I64", "U32", "U64")


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    size = Path(path).stat().st_size
    if not Path(path).is_file():
        raise CheckpointError("it is not a regular file")
    with open(path, "rb") as file:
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
        with safe_open(Path(path), framework="numpy", backend="pread") as file:
            yield file
    except (SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"it is cut off or damaged ({error})") from error


def metadata_of(path: str | os.PathLike[str]) -> dict[str, str]:
    with opened(path) as file:
        return dict(file.metadata() or {})


def floats_of(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The floating-point tensors as float32, by names in which dots are the only separators."""
    arrays = {}
    with opened(path):
        for name, tensor in deserialize(Path(path).read_bytes()):
            if tensor["dtype"] in _FLOATS:
                values = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).reshape(tensor["shape"])
                arrays[name.removesuffix(":0").replace("/", ".")] = values.astype(np.float32, copy=False)
            elif tensor["dtype"] not in _COUNTERS and not name.endswith(("mask", "bias")):
                raise CheckpointError(f"its tensor {shown(name)} is quantized, as {tensor['dtype']}")
    return arrays
