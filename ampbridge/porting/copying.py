"""Copying weights between equivalent models. All is checked and warned of before anything is written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ampbridge.backend import HALF_TYPES, Array, Framework, Piece, refusals
from ampbridge.backend.discovery import plugins
from ampbridge.layouts.differences import ambiguities, differences, warn
from ampbridge.layouts.pairing import Pair, Pairing, label, pair_pieces
from ampbridge.layouts.transfer import by_target, filled, unpaired
from ampbridge.mixed_precision import MixedPrecision
from ampbridge.spec.errors import SettingError
from ampbridge.spec.policy import Policy
from ampbridge.training.model_state import ModelState
from ampbridge.training.state import RunState


def copy_weights(source: Any, target: Any, mapping: Mapping[Any, Any] | None = None) -> Pairing:
    """Copy weights and running statistics between equivalent models, of the same framework or not.

    Built-in layers are converted between the frameworks' layouts. Settings that differ, such as a norm's
    epsilon, are warned of. If some tensor has no partner, nothing is copied.

    Args:
        source: A model, a list of models, or a MixedPrecision, which stands for its master weights.
        target: The same, to copy into.
        mapping: Pairs that cannot be found by name or order. It takes the name of a layer or tensor of the
            source to one of the target, to `(name, "transposed")`, or to None to leave it out. Its key None
            lists names of the target to leave as they are.

    Returns:
        The pairing. Print it to see which tensor went where.

    Example:
        >>> import torch
        >>> from ampbridge import copy_weights
        >>> source, target = torch.nn.Linear(4, 2), torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> len(copy_weights(source, target).pairs), torch.equal(source.weight, target[0].weight)
        (2, True)
    """
    (source_framework, giver), (target_framework, taker) = _state_of(source), _state_of(target)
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
        second_bias = pair.source.view_of(values[pair.source.source])
        pair.target.view_of(results[pair.target.source])[...] += second_bias
    for piece in zeroed:
        piece.view_of(results[piece.source])[...] = 0

    across = source_framework != target_framework
    sentences = differences(pairing) + ambiguities(pairing, across_frameworks=across)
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


def _state_of(given: Any) -> tuple[str, ModelState]:
    """The framework's name, and the tensors of some models. If a run holds them, those are its masters."""
    if isinstance(given, MixedPrecision):
        models, runs = given.models, [given] if given.is_running else []
    else:
        models = tuple(given) if isinstance(given, list | tuple) and given else (given,)
        # Only under O2 can a run hold other values than the model's own.
        runs = [run for run in MixedPrecision.running() if run.policy.casting.half_weights]
        runs = [run for run in runs if list(map(id, run.models)) == list(map(id, models))]
    if runs and runs[0].awaits_update:
        raise refusals.update_missing("copy_weights")
    framework = plugins().for_models(models)
    state = runs[0].model_state if runs else _inspect(framework, models)
    if not state.names():
        raise SettingError("One of the models has no weights. Build it first, by running a batch through it.")
    return framework.name, state


def _inspect(framework: Framework, models: Sequence[Any]) -> ModelState:
    """A backend takes only weights that its policy could train, so look for a policy that fits the models."""
    plain, errors = Policy("float32"), []
    for policy in (plain, *(Policy(dtype, level="O2", master_weights=False) for dtype in HALF_TYPES)):
        try:
            state = RunState(framework.backend(models, policy), plain)
        except SettingError as error:
            errors.append(error)
        else:
            break
    else:
        raise SettingError(
            f"copy_weights cannot use this model. {errors[0]} If it is being trained, you can also pass its "
            "MixedPrecision in its place."
        ) from errors[0]
    return (ModelState if policy is plain else _HalfModelState)(lambda: state)


class _HalfModelState(ModelState):
    """Models that came in half and have no run. Only an installed backend can write to their weights."""

    def write(self, values: Mapping[str, Array]) -> None:
        weights = {weight.name: weight for weight in self._backend.weights}
        every = self.read(weights.keys() - values.keys()) | dict(values)
        self._backend.install()
        self._backend.restore({weight: every[name] for name, weight in weights.items()})
        super().write({name: value for name, value in values.items() if name not in weights})
