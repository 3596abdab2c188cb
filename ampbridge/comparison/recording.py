"""The recording's file: JSON lines, only ever appended to. docs/compare.md describes the format.

A step's whole tensors come before its own line, so a file cut at any byte holds whole steps and a rest.
"""

import base64
import json
import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from ampbridge.backend import Array
from ampbridge.backend.layout import Piece, pieces_from_json, pieces_to_json
from ampbridge.comparison.fingerprints import FINGERPRINT
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.policy import DTYPES

FORMAT = "ampbridge.recording"
VERSION = 1
LONGEST_LINE = 2**31
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)

TensorKey = tuple[str, str, int]
"""What it is (weight, gradient or output), its name, and for an output which call of the layer made it."""


def packed(array: Array) -> str:
    return base64.b64encode(array.tobytes()).decode()


def line(entry: Mapping[str, Any]) -> bytes:
    """JSON has no NaN or infinity, so they are the strings that `float` reads back."""
    plain = {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in entry.items()}
    return json.dumps(plain, separators=(",", ":"), default=str).encode() + b"\n"


def header_line(pieces: Sequence[Piece], **facts: Any) -> bytes:
    return line({"format": FORMAT, "version": VERSION, **facts, "pieces": pieces_to_json(pieces)})


def tensor_line(key: TensorKey, value: Array) -> bytes:
    what, name, call = key
    data = packed(value.astype("<f4"))
    return line({"tensor": name, "of": what, "call": call, "shape": value.shape, "data": data})


def is_recording(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return os.path.isfile(path) and f'"{FORMAT}"'.encode() in file.readline(200)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror or error}.") from error


@dataclass
class Entry:
    """One step. Fingerprints stay packed until they are wanted."""

    loss: float
    scale: float
    applied: bool
    skipped: bool
    norm: float
    lr: float
    overflowed: list[str]
    gradients: str | None
    weights: str | None
    tensors: dict[TensorKey, int]
    """Where in the file its whole tensors are, in the order that they were made."""

    @property
    def ends_window(self) -> bool:
        return self.applied or self.skipped


class Recording:
    """An open recording. It is read a step at a time, so its length costs no memory."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path, self._file, self._line = path, file, 1
        self.ended = False
        """Whether the steps read so far were followed by the mark of an orderly end."""
        with self._reading():
            header = json.loads(file.readline(LONGEST_LINE))
            version = operator.index(header["version"])
        if version != VERSION:
            raise SettingError(
                f"{path} has format version {checks.shown(version)}, and this ampbridge reads {VERSION}; "
                "upgrade it."
            )
        with self._reading():
            self.framework = str(header["framework"])
            self.policy = dict(header["policy"])
            self.dtype = checks.choice("dtype", self.policy["dtype"], DTYPES)
            self.exact = self.policy["arithmetic"] == "exact"
            self.optimizers = [str(text) for text in header["optimizers"]]
            self.pieces = pieces_from_json(header["pieces"])
            if any(piece.source_size >= 2**63 for piece in self.pieces):
                raise ValueError("a shape is impossible")
            self.transposed = {str(name): int(digest) for name, digest in header["transposed"].items()}
            self.start = self.fingerprints(header["weights"])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise SettingError(
                f"{self.path} is damaged at line {self._line} ({checks.shown(error)}). Record it again."
            ) from error

    def fingerprints(self, text: str) -> Array:
        """One for each piece."""
        with self._reading():
            return np.frombuffer(base64.b64decode(text, validate=True), FINGERPRINT).reshape(len(self.pieces))

    def tensor(self, place: int) -> Array:
        resume = self._file.tell()
        with self._reading():
            self._file.seek(place)
            entry = json.loads(self._file.readline(LONGEST_LINE))
            self._file.seek(resume)
            return np.frombuffer(base64.b64decode(entry["data"], validate=True), "<f4").reshape(
                entry["shape"]
            )

    def __iter__(self) -> Iterator[Entry]:
        tensors: dict[TensorKey, int] = {}
        count = 0
        with self._reading():
            while text := self._file.readline(LONGEST_LINE):
                self._line += 1
                if len(text) == LONGEST_LINE:
                    raise ValueError("the line is longer than 2 GiB")
                if not text.endswith(b"\n"):
                    return
                if text.isspace():
                    continue
                entry = json.loads(text)
                if "tensor" in entry:
                    key = (str(entry["of"]), str(entry["tensor"]), int(entry["call"]))
                    tensors[key] = self._file.tell() - len(text)
                elif "end" in entry:
                    self.ended = True
                else:
                    count += 1
                    if entry["step"] != count:
                        raise ValueError(f"step {count} is missing")
                    yield _entry(entry, tensors)
                    tensors = {}


def _entry(entry: Mapping[str, Any], tensors: dict[TensorKey, int]) -> Entry:
    return Entry(
        float(entry["loss"]),
        float(entry["scale"]),
        bool(entry["applied"]),
        bool(entry["skipped"]),
        float(entry["norm"]),
        float(entry["lr"]),
        [str(name) for name in entry.get("overflowed", ())],
        entry.get("gradients"),
        entry.get("weights"),
        tensors,
    )
