"""A checkpoint of another framework's model, rewritten in this run's names and layouts.

The result is then checked and loaded as any checkpoint is. What the mapping leaves out keeps its present value,
and starts with no moments.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import Array, Piece, Weight
from ampbridge.backend.layout import pieces_from_json
from ampbridge.layouts.differences import differences, doubts, splits
from ampbridge.layouts.pairing import Pair, pair_pieces
from ampbridge.layouts.transfer import by_target, filled, unpaired
from ampbridge.spec import checks
from ampbridge.spec.errors import CheckpointError, SettingError
from ampbridge.training.step import Step
from ampbridge.training.updaters import NeutralUpdater

Sections = dict[str, dict[str, Array]]


def require_neutral(step: Step, header: Mapping[str, Any]) -> None:
    saved = header["settings"].get("optimizer")
    # A framework's own optimizer is called `torch.AdamW` and the like.
    natives = [kind for kind in saved if "." in str(kind)] if isinstance(saved, list) else []
    ours = [updater.kind for updater in step.updaters if not isinstance(updater, NeutralUpdater)]
    if natives or ours:
        raise CheckpointError(
            f"it was saved in {checks.shown(header.get('framework'))}, and {'it' if natives else 'this run'} "
            f"has the native optimizer {checks.shown((natives or ours)[0])}, whose state cannot be moved to "
            "another model. Train with a neutral optimizer from ampbridge.optim on both sides, or move only "
            "the weights with ampbridge.copy_weights"
        )


def translate(
    step: Step, header: Mapping[str, Any], sections: Sections, mapping: Mapping[Any, Any] | None, across: bool
) -> tuple[Sections, list[str]]:
    """The sections as this run would have saved them, and what to warn of."""
    theirs, trainable = _description(header)
    try:
        pairing = pair_pieces(theirs, step.backend.pieces(), mapping)
    except SettingError as error:
        raise CheckpointError(str(error)) from error
    if not pairing.complete:
        raise CheckpointError(unpaired(pairing, "the checkpoint", "this run's model"))
    if tied := splits(pairing.pairs) or splits([Pair(p.target, p.source, p.by) for p in pairing.pairs]):
        raise CheckpointError(f"only one of the two models ties {tied[0]}, so they would train differently")

    mover = _Mover(step, theirs, pairing.pairs)
    moved = dict(sections)
    moved["weight"] = mover.weights(sections.get("weight", {}), step.backend.weights, "master weight")
    mover.require_same_training(trainable)
    moved["buffer"] = mover.buffers(sections.get("buffer", {}), "buffer", undone_only=False)
    if step.average is not None:
        moved["average"] = mover.weights(sections.get("average", {}), step.weights, "average")
    for index, updater in enumerate(step.updaters):
        moved[f"optimizer{index}"] = mover.slots(sections.get(f"optimizer{index}", {}), updater.weights)
    if "out_of_range" in sections.get("counter", {}):  # A place in their list of weights; each step sets it.
        moved["counter"] = sections["counter"] | {"out_of_range": np.zeros((), np.int32)}
    if header.get("open_window") is not None:
        moved["window"] = mover.window(sections.get("window", {}), trainable)
        moved["undo"] = mover.buffers(sections.get("undo", {}), "undo entry", undone_only=True)
    return moved, differences(pairing) + doubts(pairing, across_frameworks=across)


def _description(header: Mapping[str, Any]) -> tuple[list[Piece], list[str]]:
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


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _zeros(weight: Weight) -> Array:
    return np.zeros(weight.stored.full_shape, np.float32)


class _Mover:
    def __init__(self, step: Step, theirs: Sequence[Piece], pairs: Sequence[Pair]) -> None:
        self._step, self._pairs = step, by_target(pairs)
        self._described = {piece.source for piece in theirs}

    def _tensor(self, name: str, base: Array, saved: Mapping[str, Array], what: str) -> Array:
        pairs = self._pairs.get(name, [])
        for piece in (pair.source for pair in pairs):
            array, shown = saved.get(piece.source), checks.shown(piece.source)
            if array is None:
                raise CheckpointError(f"it lacks the {what} {shown}, from which this run takes {name!r}")
            if array.size != piece.source_size or array.dtype.kind != "f":
                raise CheckpointError(f"its {what} {shown} is not of the size or type that its header gives")
        return filled(base, pairs, saved)

    def weights(
        self,
        saved: Mapping[str, Array],
        weights: Sequence[Weight],
        what: str,
        base: Callable[[Weight], Array] | None = None,
    ) -> dict[str, Array]:
        base = base or self._step.masters.numpy
        return {w.name: self._tensor(w.name, base(w), saved, what) for w in weights}

    def require_same_training(self, trainable: Sequence[str]) -> None:
        theirs = set(trainable)
        for weight in self._step.backend.weights:
            for pair in self._pairs.get(weight.name, []):
                if weight.trainable != (pair.source.source in theirs):
                    raise CheckpointError(
                        f"its weight {checks.shown(pair.source.source)} is {weight.name!r} here, and only one "
                        "of the two is frozen"
                    )

    def buffers(self, saved: Mapping[str, Array], what: str, *, undone_only: bool) -> dict[str, Array]:
        """A counter or a generator's state that the other side lacks stays as it is."""
        moved = {}
        for buffer in self._step.backend.buffers():
            if buffer.undo or not undone_only:
                name, now = buffer.name, buffer.cell.numpy()
                same = None if name in self._described or now.dtype.kind == "f" else saved.get(name)
                if same is not None and same.shape == now.shape and same.dtype.kind == now.dtype.kind:
                    moved[name] = same.astype(now.dtype)
                else:
                    moved[name] = self._tensor(name, now, saved, what)
        return moved

    def slots(self, saved: Mapping[str, Array], weights: Sequence[Weight]) -> dict[str, Array]:
        moved: dict[str, Array] = {}
        ours = {weight.name for weight in weights}
        for slot in dict.fromkeys(name.partition("/")[0] for name in saved):
            theirs = _under(f"{slot}/", saved)
            for name, pairs in self._pairs.items():
                if name not in ours and any(pair.source.source in theirs for pair in pairs):
                    raise CheckpointError(f"its optimizer updates {name!r}, and this run's does not")
            arrays = self.weights(theirs, weights, "optimizer state of", _zeros)
            moved |= {f"{slot}/{name}": array for name, array in arrays.items()}
        return moved

    def window(self, saved: Mapping[str, Array], trainable: Sequence[str]) -> dict[str, Array]:
        """Entries have a first axis for the replicas, and the flags a second for the weights that train."""
        weights, sums = self._step.weights, _under("sum/", saved)
        replicas = math.prod(saved["loss"].shape) if "loss" in saved else 0
        flags = {name: saved.get(name, np.zeros(())) for name in ("used", "spoiled")}
        if (
            not replicas
            or any(array.shape[:1] != (replicas,) for array in sums.values())
            or any(array.shape != (replicas, len(trainable)) for array in flags.values())
        ):
            raise CheckpointError("the entries of its open window do not fit each other")
        each = [
            self.weights({name: a[index, ...] for name, a in sums.items()}, weights, "window sum", _zeros)
            for index in range(replicas)
        ]
        moved = {name: array for name, array in saved.items() if not name.startswith("sum/")}
        moved |= {f"sum/{w.name}": np.stack([sums[w.name] for sums in each]) for w in weights}
        places = {name: place for place, name in enumerate(trainable)}
        columns = [[places[pair.source.source] for pair in self._pairs.get(w.name, [])] for w in weights]
        for name, array in flags.items():  # A packed weight was used, or spoiled, if one of its parts was.
            moved[name] = np.stack([array[:, column].max(axis=1, initial=0) for column in columns], axis=1)
        return moved
