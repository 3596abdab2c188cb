"""The recording file: JSON lines that are only ever appended. docs/compare.md describes the format.

A step's whole tensors are written before the step's own line, so a file that is cut at any byte holds complete
steps followed by a remainder that can be ignored.
"""

import array
import base64
import codecs
import functools
import json
import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from ampbridge.backend import Array
from ampbridge.backend.layout import Piece, pieces_from_json, pieces_to_json
from ampbridge.comparison.recordings.fingerprints import FINGERPRINT
from ampbridge.comparison.result import Curve
from ampbridge.files.parsing import BeyondLimit, parse_json
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.formats import FORMATS

FORMAT = "ampbridge.recording"
VERSION = 1
LONGEST_LINE = 2**31
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError)

TensorKey = tuple[str, str, int]
"""The kind of tensor (weight, gradient or output), its name, and for an output which call of the layer made it."""


def json_value(value: Any) -> Any:
    """Prepare a value for JSON, which has no NaN or infinity.

    Args:
        value: A number, or a list or dict that may hold numbers.

    Returns:
        The same, with each float that is not finite replaced by the string that `float` reads back.
    """
    if isinstance(value, dict):
        return {key: json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_value(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def packed(values: Array) -> str:
    """Return an array's bytes as base64 text."""
    return base64.b64encode(values.tobytes()).decode()


def line(entry: Mapping[str, Any]) -> bytes:
    """Return one line of a recording that holds these keys and values."""
    plain = {key: json_value(value) if isinstance(value, float) else value for key, value in entry.items()}
    return json.dumps(plain, separators=(",", ":"), default=str).encode() + b"\n"


def header_line(pieces: Sequence[Piece], **facts: Any) -> bytes:
    """Encode the first line of a recording.

    Args:
        pieces: The model's tensors, in the order of their fingerprints.
        facts: The header's other keys, which docs/compare.md lists.

    Returns:
        The line.
    """
    return line({"format": FORMAT, "version": VERSION, **facts, "pieces": pieces_to_json(pieces)})


def tensor_line(key: TensorKey, value: Array) -> bytes:
    """Encode a whole tensor as float32.

    Args:
        key: Which tensor it is.
        value: Its values.

    Returns:
        The line.
    """
    kind, name, call = key
    data = packed(value.astype("<f4"))
    return line({"tensor": name, "of": kind, "call": call, "shape": value.shape, "data": data})


def is_recording(path: str) -> bool:
    """Return whether the file at `path` begins as a recording does. Raise `SettingError` if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return os.path.isfile(path) and f'"{FORMAT}"'.encode() in file.readline(200)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror or error}.") from error


def _entry(line: bytes) -> Any:
    return parse_json(line.removeprefix(codecs.BOM_UTF8).decode())


def _fits_an_array(piece: Piece) -> bool:
    """Apply NumPy's limits. The axes are counted first, since the product of very many takes quadratic time."""
    return len(piece.view) <= 64 and piece.source_size < 2**63


class RecordedStep:
    """One step of a recording.

    Args:
        entry: The step's line. docs/compare.md lists its keys.
        tensors: The file offsets of the step's whole tensors, in the order in which they were computed.

    Attributes:
        loss: The unscaled loss.
        scale: The loss scale after the step.
        norm: The global gradient norm.
        lr: The learning rate.
        applied: Whether the step updated the weights.
        skipped: Whether it skipped the update because of an overflow.
        ends_accumulation: Whether it was the last micro-batch of an update.
        overflowed: The parameters whose gradients were not finite.
        gradients: The packed fingerprints of the gradients, if they were recorded.
        weights: The packed fingerprints of the weights, if they were updated.
    """

    def __init__(self, entry: Mapping[str, Any], tensors: dict[TensorKey, int]) -> None:
        self.loss, self.scale = float(entry["loss"]), float(entry["scale"])
        self.norm, self.lr = float(entry["norm"]), float(entry["lr"])
        self.applied, self.skipped = bool(entry["applied"]), bool(entry["skipped"])
        self.ends_accumulation = self.applied or self.skipped
        self.overflowed = {str(name) for name in entry.get("overflowed", ())}
        self.gradients: str | None = entry.get("gradients")
        self.weights: str | None = entry.get("weights")
        self.tensors = tensors


class Recording:
    """An open recording. It is read a step at a time, and only four numbers of each step are kept.

    Args:
        path: The file's name, for messages.
        file: The file, open for reading bytes.

    Raises:
        SettingError: The file is damaged, or has a newer format.
    """

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path, self._file, self._line = path, file, 1
        self._curve = array.array("d")
        self._is_complete = self._lacks_gradients = self.has_updates = False
        self.steps = self._read_steps()
        """An iterator over the steps that have not been read yet."""
        with self._reading():
            header = _entry(file.readline(LONGEST_LINE))
            version = operator.index(header["version"])
        if version != VERSION:
            found = checks.shown(version)
            raise SettingError(f"{path} has format version {found}, and not {VERSION}; upgrade ampbridge.")
        with self._reading():
            self.framework = str(header["framework"])
            self.policy = dict(header["policy"])
            self.dtype = checks.choice("dtype", self.policy["dtype"], FORMATS)
            self.exact = self.policy["arithmetic"] == "exact"
            self.optimizers = [str(text) for text in header["optimizers"]]
            self.pieces = pieces_from_json(header["pieces"])
            if not all(map(_fits_an_array, self.pieces)):
                raise ValueError("a shape is impossible")
            self.transposed = {str(name): int(digest) for name, digest in header["transposed"].items()}
            self.initial_weights = self.fingerprints(header["weights"])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            cause = f"it {error}" if isinstance(error, BeyondLimit) else checks.shown(error)
            raise SettingError(
                f"{self.path} is damaged at line {self._line} ({cause}). Record it again."
            ) from error

    def fingerprints(self, text: str) -> Array:
        """Unpack a step's `weights` or `gradients` into one fingerprint for each tensor."""
        with self._reading():
            return np.frombuffer(base64.b64decode(text, validate=True), FINGERPRINT).reshape(len(self.pieces))

    @functools.cached_property
    def first_update(self) -> Array | None:
        """The fingerprints of the weights after the first update, if there is one. `steps` is not moved."""
        with open(self.path, "rb") as file:
            steps = Recording(self.path, file).steps
            weights = next((step.weights for step in steps if step.applied), None)
        return None if weights is None else self.fingerprints(weights)

    def tensor(self, offset: int) -> Array:
        """Return the whole tensor at this offset in the file, without losing the position of `steps`."""
        resume = self._file.tell()
        with self._reading():
            self._file.seek(offset)
            entry = _entry(self._file.readline(LONGEST_LINE))
            self._file.seek(resume)
            data = base64.b64decode(entry["data"], validate=True)
            return np.frombuffer(data, "<f4").reshape(entry["shape"])

    def read_to_end(self) -> tuple[Curve, list[str]]:
        """Read the remaining steps, and return the whole run's curve with notes on the recording."""
        for _ in self.steps:
            pass
        if not self._curve:
            raise SettingError(f"{self.path} holds no step. Take the steps inside the with block.")
        losses, scales, skipped, applied = np.array(self._curve).reshape(-1, 4).T
        self.has_updates = bool(applied.any())
        policy = " ".join(str(self.policy.get(key)) for key in ("dtype", "level", "arithmetic"))
        notes = [f"{self.framework}, {policy}"]
        if not self._is_complete:
            notes.append(f"the run was cut off after step {len(losses)}, or is still going")
        if self._lacks_gradients:
            notes.append("its gradients were not recorded, so only their norm is compared")
        return Curve(self.path, np.arange(1, len(losses) + 1), losses, scales, skipped != 0), notes

    def _read_steps(self) -> Iterator[RecordedStep]:
        tensors: dict[TensorKey, int] = {}
        with self._reading():
            while text := self._file.readline(LONGEST_LINE):
                self._line += 1
                if len(text) == LONGEST_LINE:
                    raise ValueError("the line is longer than 2 GiB")
                if not text.endswith(b"\n"):
                    return
                if text.isspace():
                    continue
                entry = _entry(text)
                if "tensor" in entry:
                    key = (str(entry["of"]), str(entry["tensor"]), int(entry["call"]))
                    tensors[key] = self._file.tell() - len(text)
                elif "end" in entry:
                    self._is_complete = True
                else:
                    if entry["step"] != (count := len(self._curve) // 4 + 1):
                        raise ValueError(f"step {count} is missing")
                    step, tensors = RecordedStep(entry, tensors), {}
                    self._curve.extend((step.loss, step.scale, step.skipped, step.applied))
                    self._lacks_gradients |= step.applied and step.gradients is None
                    yield step
