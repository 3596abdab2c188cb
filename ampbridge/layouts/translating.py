"""Rewriting the checkpoint of another framework's model in this run's names and layouts.

Each entry of the run's state says how it moves, in `StateEntry.transfer`. The result is then checked and
loaded as any checkpoint is. What the mapping leaves out keeps its present value, and starts with no moments.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array, Piece
from ampbridge.backend.layout import pieces_from_json
from ampbridge.backend.state import StateEntry
from ampbridge.layouts.differences import ambiguities, differences, guesses, splits
from ampbridge.layouts.pairing import pair_pieces
from ampbridge.layouts.pairs import Pair
from ampbridge.layouts.transfer import by_target, filled, unpaired
from ampbridge.spec import checks
from ampbridge.spec.errors import CheckpointError, SettingError

_CURE = "Name them in the mapping, or pass as the mapping what copy_weights(..., example=) returns for the two models."
_WINDOW_UNFIT = "the entries of its open window do not fit each other"


def entry_noun(group: str) -> str:
    """What an error calls an entry of this group."""
    nouns = {"weight": "master weight", "optimizer": "optimizer state"}
    return nouns.get(group.rstrip("0123456789"), f"{group} entry")


def require_neutral(header: Mapping[str, Any], ours: Sequence[str]) -> None:
    """Refuse to move a framework's own optimizer. `ours` are the kinds of those that this run has."""
    saved = header["settings"].get("optimizer")
    # A framework's own optimizer is called `torch.AdamW` and the like.
    natives = [kind for kind in saved if "." in str(kind)] if isinstance(saved, list) else []
    if natives or ours:
        raise CheckpointError(
            f"it was saved in {checks.shown(header.get('framework'))}, and {'it' if natives else 'this run'} "
            f"has the native optimizer {checks.shown((natives or ours)[0])}, whose state cannot be moved to "
            "another model. Train with a neutral optimizer from ampbridge.optim on both sides, or move only "
            "the weights with ampbridge.copy_weights"
        )


def translate(
    header: Mapping[str, Any],
    arrays: Mapping[str, Array],
    entries: Sequence[StateEntry],
    pieces: Sequence[Piece],
    mapping: Mapping[Any, Any] | None,
    across: bool,
) -> tuple[dict[str, Array], list[str]]:
    """Return the arrays as the run with these `entries` and `pieces` would have saved them, and warnings."""
    theirs, trainable = description(header)
    try:
        pairing = pair_pieces(theirs, pieces, mapping)
    except SettingError as error:
        raise CheckpointError(str(error)) from error
    if not pairing.complete:
        raise CheckpointError(unpaired(pairing, "the checkpoint", "this run's model"))
    if tied := splits(pairing.pairs) or splits([Pair(p.target, p.source, p.by) for p in pairing.pairs]):
        raise CheckpointError(f"only one of the two models ties {tied[0]}, so they would train differently")

    families: dict[str, list[StateEntry]] = {}
    for entry in entries:
        if entry.transfer != "as_is":
            families.setdefault(_prefix(entry), []).append(entry)
    mover = _Mover(theirs, trainable, pairing.pairs, families["weight/"])
    # The checkpoint's buffers go even if this run has none to put in their place.
    moved = {key: a for key, a in arrays.items() if not key.startswith((*families, "buffer/", "undo/"))}
    for prefix, family in families.items():
        saved = {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
        moved |= mover.move(family, saved)
    return moved, differences(pairing) + ambiguities(pairing, across_frameworks=across) + guesses(
        pairing, _CURE
    )


def _prefix(entry: StateEntry) -> str:
    """The part of its key that does not depend on the model, such as `optimizer0/m/`."""
    if entry.weight is not None:
        return entry.key.removesuffix(entry.weight.name)
    return f"{entry.group}/" if entry.transfer == "buffer" else entry.key


def description(header: Mapping[str, Any]) -> tuple[list[Piece], list[str]]:
    """A checkpoint's pieces, and the names of its weights that train."""
    if "pieces" not in header:
        raise CheckpointError(
            f"it was saved in {checks.shown(header.get('framework'))} without a description of its layers. "
            "Load it there and save it again"
        )
    trainable = header.get("trainable")
    if not isinstance(trainable, list) or not all(isinstance(name, str) for name in trainable):
        raise CheckpointError("its header lacks the names of the weights that train")
    try:
        return pieces_from_json(header["pieces"]), trainable
    except ValueError as error:
        raise CheckpointError("the description of the layers in its header is damaged") from error


class _Mover:
    """Carries arrays from the checkpoint's model to this run's, whose master weights are `masters`."""

    def __init__(
        self, theirs: Sequence[Piece], trainable: list[str], pairs: Sequence[Pair], masters: list[StateEntry]
    ) -> None:
        self._pairs, self._described = by_target(pairs), {piece.source for piece in theirs}
        self._masters = {entry.weight: entry.cell for entry in masters if entry.weight is not None}
        self._trainable, self._places = trainable, {name: place for place, name in enumerate(trainable)}
        for weight in self._masters:
            for source in self._sources(weight.name):
                if weight.trainable != (source in self._places):
                    raise CheckpointError(
                        f"its weight {checks.shown(source)} is {weight.name!r} here, and only one of the two "
                        "is frozen"
                    )

    def _sources(self, name: str) -> list[str]:
        return [pair.source.source for pair in self._pairs.get(name, [])]

    def move(self, family: Sequence[StateEntry], saved: Mapping[str, Array]) -> dict[str, Array]:
        """Fill entries whose keys share a prefix. `saved` is what the checkpoint has under that prefix."""
        first = family[0]
        if first.transfer == "reset":
            return {first.key: np.zeros(first.cell.full_shape, first.cell.dtype)}
        if first.transfer == "per_weight":
            return {first.key: self._flags(saved.get("", np.zeros(())), first.per_replica)}
        if first.transfer == "buffer":
            return {entry.key: self._buffer(entry, saved) for entry in family}
        if not first.per_replica:
            return self._weights(family, saved)
        counts = {array.shape[:1] for array in saved.values()}
        if len(counts) != 1 or counts & {(), (0,)}:
            raise CheckpointError(_WINDOW_UNFIT)
        (count,) = counts.pop()
        each = [self._weights(family, {n: a[i, ...] for n, a in saved.items()}) for i in range(count)]
        return {entry.key: np.stack([own[entry.key] for own in each]) for entry in family}

    def _tensor(self, name: str, base: Array, saved: Mapping[str, Array], group: str) -> Array:
        pairs, what = self._pairs.get(name, []), entry_noun(group)
        for piece in (pair.source for pair in pairs):
            array, shown = saved.get(piece.source), checks.shown(piece.source)
            if array is None:
                raise CheckpointError(f"it lacks the {what} {shown}, from which this run takes {name!r}")
            if array.size != piece.source_size or array.dtype.kind != "f":
                raise CheckpointError(f"its {what} {shown} is not of the size or type that its header gives")
        return filled(base, pairs, saved)

    def _weights(self, family: Sequence[StateEntry], saved: Mapping[str, Array]) -> dict[str, Array]:
        moved, ours = {}, {entry.weight: entry for entry in family}
        for weight, master in self._masters.items():
            if entry := ours.get(weight):
                from_zero = entry.transfer == "like_gradient"
                base = np.zeros(master.full_shape, np.float32) if from_zero else master.numpy()
                moved[entry.key] = self._tensor(weight.name, base, saved, entry.group)
            elif any(source in saved for source in self._sources(weight.name)):
                if family[0].group == "compensation":
                    raise CheckpointError(
                        f"it has {weight.name!r} in half precision, and this run in float32. Under Kahan "
                        "rounding, the layer lists must keep the same layers in float32 to move a run"
                    )
                raise CheckpointError(f"its optimizer updates {weight.name!r}, and this run's does not")
        return moved

    def _buffer(self, entry: StateEntry, saved: Mapping[str, Array]) -> Array:
        """A counter or a generator's state that the other side lacks stays as it is."""
        name, now = entry.name, entry.cell.numpy()
        same = None if name in self._described or now.dtype.kind == "f" else saved.get(name)
        if same is not None and same.shape == now.shape and same.dtype.kind == now.dtype.kind:
            return same.astype(now.dtype)
        return self._tensor(name, now, saved, entry.group)

    def _flags(self, saved: Array, per_replica: bool) -> Array:
        """A packed weight takes the largest flag or count among its parts."""
        if saved.shape[per_replica:] != (len(self._trainable),):
            raise CheckpointError(_WINDOW_UNFIT)
        columns = [[self._places[s] for s in self._sources(w.name)] for w in self._masters if w.trainable]
        return np.stack([saved[..., column].max(axis=-1, initial=0) for column in columns], axis=-1)
