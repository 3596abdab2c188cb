"""Copying weights between equivalent models. All is checked and warned of before anything is written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ampbridge.backend import Array, Backend, Framework, Piece
from ampbridge.backend.discovery import plugins
from ampbridge.layouts.differences import differences, doubts, warn
from ampbridge.layouts.pairing import Pair, Pairing, label, pair_pieces
from ampbridge.layouts.transfer import by_target, filled, unpaired
from ampbridge.mixed_precision import RUNS, MixedPrecision, parts_of
from ampbridge.spec.errors import SettingError
from ampbridge.spec.policy import Policy
from ampbridge.training.masters import Masters

_ANY_STORAGE = (
    Policy("float32"),
    Policy("bfloat16", level="O2", master_weights=False),
    Policy("float16", level="O2", master_weights=False),
)
"""A backend takes only weights that its policy could train. One of these fits a model that has no run."""


def copy_weights(source: Any, target: Any, mapping: Mapping[Any, Any] | None = None) -> Pairing:
    """Copy weights and running statistics between equivalent models, of any frameworks; return the pairing.

    Each is a model, a list of models, or a MixedPrecision, which stands for its masters. `mapping` takes the
    name of a layer or tensor of the source to one of the target, to `(name, "transposed")`, or to None to
    leave it out. Its key None lists names of the target to leave as they are.
    """
    giver, taker = _Holder(source), _Holder(target)
    pairing, merged, zeroed = _with_one_bias(pair_pieces(giver.pieces(), taker.pieces(), mapping))
    if not pairing.complete:
        reason = unpaired(pairing, "the source", "the target")
        raise SettingError(f"Cannot copy the weights: {reason}. Nothing was copied.")
    values = giver.read({pair.source.source for pair in (*pairing.pairs, *merged)})
    groups = by_target(pairing.pairs)
    results = taker.read({*groups, *(piece.source for piece in zeroed)})
    for name, pairs in groups.items():
        results[name] = filled(results[name], pairs, values)
        _require_agreement(pairs, values)
    for pair in merged:
        pair.target.view_of(results[pair.target.source])[...] += pair.source.view_of(
            values[pair.source.source]
        )
    for piece in zeroed:
        piece.view_of(results[piece.source])[...] = 0

    across = giver.framework is not taker.framework
    sentences = differences(pairing) + doubts(pairing, across_frameworks=across)
    if merged or zeroed:
        sentences.append(
            f"The layer of {(zeroed or [merged[0].source])[0].source!r} has two biases in one model and their "
            "sum in the other. The outputs agree, but in training two biases move twice as fast as one."
        )
    warn(sentences, stacklevel=2)
    if not across:
        counters = giver.counters()
        results |= giver.read({n for n, shape in taker.counters().items() if counters.get(n) == shape})
    taker.write(results)
    return pairing


def _with_one_bias(pairing: Pairing) -> tuple[Pairing, list[Pair], list[Piece]]:
    """Keras's LSTM and simple RNN hold the sum of the others' two biases.

    Returns the pairing without the second biases, those to add to the target's one, and those to set to 0.
    """
    biases = [pair for pair in pairing.pairs if pair.source.role == pair.target.role == "bias"]
    sums, firsts = {p.source.layer: p.target for p in biases}, {p.target.layer for p in biases}
    merged = [
        Pair(piece, sums[piece.layer], "name")
        for piece in pairing.unpaired_source
        if _is_second_bias(piece) and piece.layer in sums
    ]
    zeroed = [piece for piece in pairing.unpaired_target if _is_second_bias(piece) and piece.layer in firsts]
    rest = replace(
        pairing,
        unpaired_source=tuple(p for p in pairing.unpaired_source if p not in [m.source for m in merged]),
        unpaired_target=tuple(p for p in pairing.unpaired_target if p not in zeroed),
    )
    return rest, merged, zeroed


def _is_second_bias(piece: Piece) -> bool:
    return piece.role == "recurrent_bias" and piece.kind in ("lstm", "rnn")


def _require_agreement(pairs: Sequence[Pair], values: Mapping[str, Array]) -> None:
    """A tensor that the target ties can take several of the source's only if they are equal."""
    firsts: dict[int, Pair] = {}
    for pair in pairs:
        first = firsts.setdefault(pair.target.part, pair)
        if first is not pair:
            blank = np.zeros(pair.target.source_size)
            one, other = (filled(blank, [p], values) for p in (first, pair))
            if not np.array_equal(one, other, equal_nan=True):
                raise SettingError(
                    f"The target ties {first.target.name!r} to {pair.target.name!r}, but the source's "
                    f"{label(first.source)!r} and {label(pair.source)!r} differ. Untie them, or leave one out "
                    "with mapping={name: None}. Nothing was copied."
                )


class _Holder:
    """The float32 values of some models' tensors: the masters, if a run holds them."""

    def __init__(self, given: Any) -> None:
        self._half = False
        self._masters: Masters | None = None
        if isinstance(given, MixedPrecision):
            models, run = parts_of(given).models, given if given in RUNS else None
        else:
            models = list(given) if isinstance(given, list | tuple) and given else [given]
            run = _run_of(models)
        self.framework = plugins().for_models(models)
        if run is None:
            self._backend = self._inspect(self.framework, models)
        else:
            parts = parts_of(run, before="copy_weights")
            self._backend, self._masters = parts.backend, parts.masters
        self._weights = {weight.name: weight for weight in self._backend.weights}
        self._buffers = {buffer.name: buffer for buffer in self._backend.buffers()}
        if not self._weights and not self._buffers:
            raise SettingError(
                "One of the models has no weights. Build it first, by running a batch through it."
            )

    def _inspect(self, framework: Framework, models: Sequence[Any]) -> Backend:
        refusals = []
        for policy in _ANY_STORAGE:
            try:
                backend = framework.backend(models, policy)
            except SettingError as refusal:
                refusals.append(refusal)
            else:
                self._half = policy.dtype != "float32"
                return backend
        raise SettingError(
            f"copy_weights cannot use this model. {refusals[0]} If it is being trained, you can also pass its "
            "MixedPrecision in its place."
        ) from refusals[0]

    def pieces(self) -> Sequence[Piece]:
        return self._backend.pieces()

    def counters(self) -> dict[str, tuple[int, ...]]:
        """Whole-number buffers, such as torch's count of batches, but not a random generator's state."""
        return {
            name: buffer.cell.full_shape
            for name, buffer in self._buffers.items()
            if buffer.undo and "float" not in buffer.cell.dtype
        }

    def read(self, names: set[str]) -> dict[str, Array]:
        """In the model's order, since replicas gather a sharded weight together."""
        read = self._masters.numpy if self._masters else lambda weight: weight.stored.numpy()
        with self._backend.outside():
            values = {name: read(weight) for name, weight in self._weights.items() if name in names}
            values |= {name: b.cell.numpy() for name, b in self._buffers.items() if name in names}
        return {name: np.asarray(value, order="C") for name, value in values.items()}

    def write(self, values: Mapping[str, Array]) -> None:
        weights = {weight: values[name] for name, weight in self._weights.items() if name in values}
        if self._half:  # Only a backend that is installed can write to weights that came in half.
            kept = self.read(self._weights.keys() - values.keys())
            self._backend.install()
            self._backend.restore({self._weights[name]: value for name, value in kept.items()} | weights)
        with self._backend.outside():
            for weight, value in weights.items():
                if self._masters is not None:
                    self._masters.load(weight, value)
                elif not self._half:
                    weight.stored.load(value)
            for name, buffer in self._buffers.items():
                if name in values:
                    buffer.cell.load(values[name])


def _run_of(models: Sequence[Any]) -> MixedPrecision | None:
    """The run of just these models, if it rounds their weights. Otherwise the weights are the masters."""
    for run in RUNS:
        parts = parts_of(run)
        if list(map(id, parts.models)) == list(map(id, models)) and any(
            w.half for w in parts.backend.weights
        ):
            return run
    return None
