"""Writing a run down as it goes."""

import collections
import contextlib
import numbers
import os
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from ampbridge.backend import Array, Piece, Report, Tensor
from ampbridge.comparison.recordings import recording
from ampbridge.comparison.recordings.fingerprints import FINGERPRINT, fingerprint
from ampbridge.files.policy_file import policy_table
from ampbridge.layouts.views import as_plain
from ampbridge.mixed_precision import MixedPrecision
from ampbridge.spec import checks
from ampbridge.spec.errors import AmpError, AmpWarning, SettingError

_FIELDS = ("loss", "scale", "applied", "skipped", "grad_norm", "lr", "overflowed")
_GRADIENT = "gradient/"
_EVERY_STEP = range(1, 2**62)

Steps = bool | int | Iterable[int]


@contextlib.contextmanager
def record(
    amp: MixedPrecision, path: str | os.PathLike[str], *, tensors: Steps = (), outputs: Steps = ()
) -> Iterator["Recorder"]:
    """Write the steps taken in a block to a file, for `ampbridge compare`.

    Each step's loss, loss scale and a fingerprint of each gradient and weight are kept. Every replica must
    record, and the first writes the file.

    Args:
        amp: The run to follow.
        path: The file to write.
        tensors: The steps, counted from 1, whose gradients and weights are kept whole. True means all.
        outputs: The steps whose built-in layers' outputs are kept.

    Returns:
        A context manager that yields the recorder. Only a graph of your own needs to call that.

    Example:
        >>> import torch
        >>> from ampbridge import MixedPrecision, Policy, optim, record
        >>> model = torch.nn.Linear(4, 1)
        >>> amp = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16", arithmetic="exact"))
        >>> with record(amp, "run.jsonl") as recorder:
        ...     report = amp.step(lambda x: model(x).square().mean(), torch.ones(8, 4))
        >>> recorder.steps
        1
    """
    if not isinstance(amp, MixedPrecision):
        raise SettingError(f"record needs the MixedPrecision first; got {checks.shown(amp)}.")
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"record needs the path of a file to write; got {checks.shown(path)}.")
    recorder = Recorder(amp, os.fspath(path), _chosen("tensors", tensors), _chosen("outputs", outputs))
    with amp.observed_by(recorder), recorder._writing():
        yield recorder
    if not recorder.steps:
        warnings.warn(
            f"{checks.printable(path)} holds no step. In your own tf.function, a v1 graph or a Paddle "
            "program, pass each step's values to the recorder's add().",
            AmpWarning,
            stacklevel=3,
        )


@contextlib.contextmanager
def record_views(amp: MixedPrecision, path: str, views: Sequence[Piece]) -> Iterator[None]:
    """`record` only these pieces, each as a pairing sees it."""
    recorder = Recorder(amp, path, (), (), views)
    with amp.observed_by(recorder), recorder._writing():
        yield


def _chosen(name: str, steps: Steps) -> Container[int]:
    if isinstance(steps, bool):
        return _EVERY_STEP if steps else ()
    if isinstance(steps, range) and (not steps or min(steps[0], steps[-1]) >= 1):
        return steps
    listed = [steps] if isinstance(steps, numbers.Number | str) or not isinstance(steps, Iterable) else steps
    return {checks.integer(f"A step in {name}", step, least=1) for step in listed}


class Recorder:
    """What `record` yields. It needs calling only where ampbridge cannot see the steps run."""

    def __init__(
        self,
        amp: MixedPrecision,
        path: str,
        whole: Container[int],
        outputs: Container[int],
        views: Sequence[Piece] | None = None,
    ) -> None:
        self.steps = 0
        self._amp, self._model, self._path = amp, amp.model_state, path
        self._whole, self._with_outputs = whole, outputs
        self._pieces, self._sharded = list(views or self._model.pieces()), self._model.is_sharded
        self._shapes = self._model.shapes()
        self._file: BinaryIO | None = None
        self._open = False
        self._outputs: list[tuple[str, Array]] = []
        self._lacked_outputs = False
        self._last: Report | None = None

    # For graphs

    @staticmethod
    def fetches(report: Report) -> dict[str, Tensor]:
        """In a v1 graph or a program, fetch these tensors and pass their values to `add`, by the same names."""
        gradients = report.fields.get("gradients") or {}
        own = {name: report.fields[name] for name in _FIELDS}
        return own | {_GRADIENT + name: gradient for name, gradient in gradients.items()}

    def add(self, report: Report | Mapping[str, Any]) -> None:
        """Write the step that has just run: a report that your own graph returned, or fetched values."""
        if not self._open:
            raise AmpError(
                f"The recording {checks.printable(self._path)} has ended. Call add() inside its with block."
            )
        if isinstance(report, Report):
            if report is self._last:
                return
            values: Mapping[str, Any] = self.fetches(report)
        elif isinstance(report, Mapping) and all(name in report for name in _FIELDS):
            values = report
        else:
            raise SettingError("add needs a report, or the values of fetches(report) by the same names.")
        self._write_step(values)
        self._last = report if isinstance(report, Report) else None

    # The observer's side

    def wants_outputs(self) -> bool:
        self._outputs.clear()  # An earlier autocast block since the last step was an evaluation.
        return self.steps + 1 in self._with_outputs

    def keep_output(self, layer: str, output: Array) -> None:
        self._outputs.append((layer, np.array(output, np.float32)))

    def stepped(self, report: Report) -> None:
        self.add(report)

    # Writing

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        header = self._header()
        with contextlib.ExitStack() as stack:
            if self._amp.is_first:
                with self._file_errors():
                    self._file = stack.enter_context(open(self._path, "wb", buffering=0))
            self._write(header)
            self._open = True
            try:
                yield
                self._write(recording.line({"end": self.steps}))
            finally:
                self._open, self._last = False, None

    @contextlib.contextmanager
    def _file_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SettingError(
                f"Cannot write {checks.printable(self._path)}: {error.strerror or error}."
            ) from error

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._file_errors():
            while rest and self._file is not None:
                rest = rest[self._file.write(rest) :]

    def _state(self) -> dict[str, Array]:
        """Collective, where weights are sharded."""
        return self._model.read({piece.source for piece in self._pieces} & set(self._model.names()))

    def _header(self) -> bytes:
        state = self._state()
        squares = [p for p in self._pieces if len(p.shape) == 2 and p.shape[0] == p.shape[1]]
        return recording.header_line(
            list(map(as_plain, self._pieces)),
            framework=self._amp.framework,
            policy=policy_table(self._amp.policy),
            optimizers=list(self._amp.optimizer_settings),
            weights=self._fingerprints("weight", state, whole=False),
            transposed={p.name: str(fingerprint(p.view_of(state[p.source]).T)["digest"]) for p in squares},
        )

    def _fingerprints(self, what: str, sources: Mapping[str, Any], *, whole: bool) -> str:
        """Packed, one for each piece. A weight without a gradient counts as having zeros."""
        made = np.zeros(len(self._pieces), FINGERPRINT)
        for index, piece in enumerate(self._pieces if self._amp.is_first else ()):
            if piece.source in sources:
                value = piece.view_of(self._array(sources[piece.source]))
                if whole:
                    self._write(recording.tensor_line((what, piece.name, 0), value))
            else:
                value = np.zeros(piece.shape, np.float32)
            made[index] = fingerprint(value)
        return recording.packed(made)

    def _array(self, value: Any) -> Array:
        plain = isinstance(value, np.ndarray | np.generic | numbers.Number | list | tuple)
        array = np.asarray(value) if plain else self._model.to_numpy(value)
        if array is None:
            raise AmpError("This report is part of a graph, and has no values. Fetch fetches(report) first.")
        return array

    def _write_step(self, values: Mapping[str, Any]) -> None:
        loss, scale, applied, skipped, norm, lr = (self._array(values[name]).item() for name in _FIELDS[:-1])
        step = self.steps + 1
        if self._model.shapes() != self._shapes:
            raise AmpError(
                "A weight was added, removed, renamed or resized, and a recording describes one set of "
                f"weights. Step {step} was taken, but not recorded. Begin another recording after such a change."
            )
        entry = {"step": step, "loss": loss, "scale": scale, "applied": bool(applied)}
        entry |= {"skipped": bool(skipped), "norm": norm, "lr": lr}
        self._write_outputs(step)
        if skipped:
            flags = zip(self._amp.trainable_names, self._array(values["overflowed"]), strict=True)
            entry["overflowed"] = [name for name, flag in flags if flag]
        gradients = {k.removeprefix(_GRADIENT): v for k, v in values.items() if k.startswith(_GRADIENT)}
        if (applied or skipped) and gradients and not self._sharded:
            entry["gradients"] = self._fingerprints("gradient", gradients, whole=step in self._whole)
        if applied or step in self._whole:
            entry["weights"] = self._fingerprints("weight", self._state(), whole=step in self._whole)
        self._write(recording.line(entry))
        self.steps = step

    def _write_outputs(self, step: int) -> None:
        if step in self._with_outputs and not self._outputs and not self._lacked_outputs:
            self._lacked_outputs = True
            warnings.warn(
                f"Step {step} gave no layer outputs to record. They come from built-in layers in eager steps.",
                AmpWarning,
                stacklevel=2,
            )
        calls = collections.Counter[str]()
        for layer, output in self._outputs:
            self._write(recording.tensor_line(("output", layer, calls[layer]), output))
            calls[layer] += 1
        self._outputs.clear()
