"""Naming the place where two forward passes part, and the likely cause."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ampbridge.backend import Array, Piece
from ampbridge.backend.dropout import float32_setting
from ampbridge.comparison.exact.settings import differing_settings
from ampbridge.layouts import names
from ampbridge.layouts.differences import shown_setting
from ampbridge.layouts.pairs import Pair
from ampbridge.layouts.views import changes_of
from ampbridge.porting import activations
from ampbridge.porting.anchors import SideBySide
from ampbridge.porting.carrying import is_second_bias
from ampbridge.porting.profiles import Profile
from ampbridge.porting.watching import Call, Watched

_SHOWN_LAYERS = 5
_PROJECTIONS = ("query", "key", "value")
_OTHER_MASKS = (
    "drops other elements in each model, so call dropout in the same order, permute a feature map alike before it is "
    "flattened, and use a batch whose lengths differ from the numbers of channels"
)


class Cause(NamedTuple):
    """A clause, and the layer that it blames by its name in each model. None is the next that has weights."""

    text: str
    layer: str | None = None
    layer_in_b: str | None = None


class Locator:
    """Explains the first place where the passes differ.

    Args:
        seen: The passes.
        sides: What to call the two models, such as `the source`.
        whole_output: Runs the first model again, and returns the output of the call that has this index.
    """

    def __init__(
        self, seen: SideBySide, sides: tuple[str, str], whole_output: Callable[[int], Array | None]
    ) -> None:
        self._seen, self._sides, self._whole_output = seen, sides, whole_output
        self._passes, fault = (seen.ours, seen.theirs), seen.fault
        self._last = seen.agreed[-1] if seen.agreed else None
        self._ends = (fault.ours[0], fault.theirs[0]) if fault else (None, None)
        self._spans = [self._span(side) for side in (0, 1)]
        self._inputs = [self._given(side) for side in (0, 1)]
        self._has_same_inputs = seen.are_same(*self._inputs)

    def _span(self, side: int) -> list[Call]:
        """The calls from the last that agrees up to the one at fault."""
        calls, end = self._passes[side].calls, self._ends[side]
        stop = len(calls) if end is None else end.index
        agreed = (c.index for a in self._seen.agreed for c in (a.ours, a.theirs)[side] if c.index < stop)
        return calls[max(agreed, default=0) : stop]

    def _given(self, side: int) -> list[Profile]:
        """What the layer at fault was given. Without one it is what the models gave the loss."""
        end = self._ends[side]
        if end is None:
            return [x for call in self._passes[side].calls if call.parent is None for x in call.outputs]
        return end.inputs + (end.parent.inputs if end.parent and self._is_attention(side) else [])

    def _is_attention(self, side: int) -> bool:
        pairs = self._seen.fault.pairs if self._seen.fault else ()
        return any("heads" in (pair.source, pair.target)[side].settings for pair in pairs)

    def _each(self, ours: object, theirs: object) -> str:
        return f"{ours} in {self._sides[0]} and {theirs} in {self._sides[1]}"

    def _text(self, side: int, call: Call) -> str:
        return self._passes[side].backend.layer_text(call.layer)[:200]

    @property
    def gives_same_outputs(self) -> bool:
        """Whether the models agree to their ends, so that only what follows them can differ."""
        return self._seen.fault is None and self._has_same_inputs

    def cause(self) -> Cause:
        finders = [self._settings, self._mode, self._biases, self._stack, self._dropout, self._order]
        if not self._has_same_inputs:
            finders = [
                self._activation,
                self._dropout,
                self._twins,
                self._settings,
                self._mode,
                self._biases,
                self._stack,
                self._sequence,
            ]
        found = next(filter(None, (find() for find in finders)), None) or Cause(self._unexplained())
        ours, theirs = (end.name if end else None for end in self._ends)
        return found if found.layer is not None else Cause(found.text, ours, theirs)

    def evidence(self) -> str:
        """A clause on what agrees and what does not."""
        fault, parts = self._seen.fault, []
        if fault is not None:
            ours, theirs = fault.outputs
            apart = f"are at least {fault.gap:.2g} of their size apart"
            apart += (
                "" if ours.size == theirs.size else f", with the shape {self._each(ours.shape, theirs.shape)}"
            )
            parts.append(f"the outputs of {named(fault.ours[0].name)} {apart}")
        if self._last is not None:
            parts.append(
                f"{'those' if fault else 'the outputs'} of {named(self._last.ours[0].name)} still agree"
            )
        for side, span in enumerate(self._spans):
            run = [call for call in span[self._last is not None :] if call.is_leaf][-_SHOWN_LAYERS:]
            run += [end] if (end := self._ends[side]) and end.layer is not None else []
            if run:
                texts = (text for text, _ in itertools.groupby(self._text(side, call) for call in run))
                parts.append(f"{self._sides[side]} then runs {', '.join(texts)}")
        return "; ".join(parts) or "the models have no paired layer whose output can be seen"

    # The causes

    def _settings(self) -> Cause | None:
        for pair in self._seen.suspects():
            found = differing_settings(pair.source.behaviour, pair.target.behaviour)
            found.pop("momentum", None)
            if (
                (found.pop("flattened", None) or found.pop("unflattened", None))
                and not found
                and not changes_of(pair.source)
            ):
                return self._order()
            if found:
                values = (f"{name} {self._each(*map(shown_setting, both))}" for name, both in found.items())
                return _at(pair, f"{named(pair.source.layer)} has {', and '.join(values)}")
        return self._padding_row()

    def _padding_row(self) -> Cause | None:
        for pair in self._seen.suspects():
            zeros = ["padding_output" in piece.settings for piece in (pair.source, pair.target)]
            if zeros[0] != zeros[1] and self._has_same_inputs:
                text = f"gives zeros for its padding_idx in {self._sides[zeros[1]]}, and the row's values in the other"
                return _at(pair, f"{named(pair.source.layer)} {text}")
        return None

    def _mode(self) -> Cause | None:
        for pair in self._seen.suspects():
            ours, theirs = (
                pair.source.source in self._seen.ours.updated,
                pair.target.source in self._seen.theirs.updated,
            )
            if ours != theirs:
                return _at(
                    pair, f"{named(pair.source.layer)} is in training mode only in {self._sides[theirs]}"
                )
        return None

    def _biases(self) -> Cause | None:
        pairing = self._seen.pairing
        for side, unpaired in enumerate((pairing.unpaired_source, pairing.unpaired_target)):
            trained = {weight.name for weight in self._passes[side].backend.weights if weight.trainable}
            layers = {piece.layer for piece in unpaired if is_second_bias(piece) and piece.source in trained}
            for pair in self._seen.suspects():
                if (pair.source, pair.target)[side].layer in layers:
                    return _at(pair, two_biases(pair.source.layer, self._sides[side]))
        return None

    def _stack(self) -> Cause | None:
        for pair in self._seen.suspects():
            if (is_ours := is_in_stack(pair.source)) != is_in_stack(pair.target) and self._seen.ours.rounds:
                stack = f"{named(pair.source.layer)} is part of a stack only in {self._sides[not is_ours]}"
                return _at(
                    pair,
                    f"{stack}, where nothing is rounded between the layers, so check under Policy('float32')",
                )
        return None

    def _sequence(self) -> Cause | None:
        """The second model gives the layer the output of one that the first model runs only later."""
        end = self._ends[0]
        for pair in self._seen.pairing.pairs if end is not None else ():
            later, calls = (
                self._seen.ours.place_of(pair.source),
                self._seen.theirs.calls_of(pair.target.layer),
            )
            feeds = any(
                c in self._spans[1] and self._seen.are_same(c.outputs, self._inputs[1]) for c in calls
            )
            if feeds and end is not None and later is not None and later > end.index:
                places = self._each(f"after {named(end.name)}", "before it")
                return _at(pair, f"{named(pair.source.layer)} runs {places}")
        return None

    def _dropout(self) -> Cause | None:
        ours, theirs = (_sites(watched, end) for watched, end in zip(self._passes, self._ends, strict=True))
        place = (
            "in the loss or after the last layer"
            if self._ends[0] is None
            else f"before {named(self._ends[0].name)} returns"
        )
        whole = [_sites(watched, None) for watched in self._passes]
        if bool(whole[0]) != bool(whole[1]) and (ours or theirs):
            on, off = self._sides[bool(theirs)], self._sides[bool(ours)]
            return Cause(f"dropout runs in {on} and not in {off}, which lacks it or is not in training mode")
        if whole[0] == whole[1] or ours == theirs:
            return None
        for site, (one, other) in enumerate(zip(ours, theirs, strict=False), 1):
            if one[0] != other[0] and len(ours) == len(theirs):
                return Cause(
                    f"dropout number {site}, {place}, has the rate {self._each(f'{one[0]:.6g}', f'{other[0]:.6g}')}"
                )
            if one[1] != other[1] and len(ours) == len(theirs):
                sizes = self._each(f"{one[1]} elements", other[1])
                return Cause(
                    f"a tensor's axes are mixed up, since the mask of dropout number {site} has {sizes}"
                )
        return Cause(f"the number of times that dropout runs {place} is {self._each(len(ours), len(theirs))}")

    def _activation(self) -> Cause | None:
        if self._last is None or len(self._last.ours) > 1:
            return None
        before = self._last.ours[0]
        pools = [[x for call in span for x in (*call.inputs, *call.outputs)] for span in self._spans]
        x = self._whole_output(before.index)
        found = (
            [None, None]
            if x is None
            else activations.recognised(x, [p + i for p, i in zip(pools, self._inputs, strict=True)])
        )
        kinds = [
            one[0] if one else "no activation" if self._seen.are_same(before.outputs[:1], inputs) else None
            for one, inputs in zip(found, self._inputs, strict=True)
        ]
        if None in kinds or kinds[0] == kinds[1]:
            return None
        layers = [
            next(
                (c.name for c in span if one and c.is_leaf and self._seen.are_same([one[1]], c.outputs)),
                call.name,
            )
            for one, span, call in zip(found, self._spans, (before, self._last.theirs[0]), strict=True)
        ]
        return Cause(f"{named(before.name)} is followed by {self._each(*kinds)}", *layers)

    def _twins(self) -> Cause | None:
        """A layer without weights on each side that makes something else of the same input."""
        ours, theirs = (
            [call for call in span[self._last is not None :] if call.is_leaf] for span in self._spans
        )
        pools = [
            [x for call in span for x in (*call.inputs, *call.outputs)] + inputs
            for span, inputs in zip(self._spans, self._inputs, strict=True)
        ]
        for one in (call for call in ours if not self._seen.are_same(call.outputs, pools[1])):
            for other in (call for call in theirs if not self._seen.are_same(call.outputs, pools[0])):
                drops = {"Dropout" in type(call.layer).__name__ for call in (one, other)}
                if drops == {True} and self._seen.are_same(one.inputs, other.inputs):
                    return Cause(f"{named(one.name)} {_OTHER_MASKS}", one.name, other.name)
                if drops == {False} and self._seen.are_same(one.inputs, other.inputs):
                    texts = self._each(self._text(0, one), self._text(1, other))
                    return Cause(
                        f"{named(one.name)} gives other values for the same input: it is {texts}",
                        one.name,
                        other.name,
                    )
        return None

    def _order(self) -> Cause | None:
        ours, theirs = self._ends
        if ours is None or theirs is None:
            return None
        couples = [(x, y) for x in ours.inputs for y in theirs.inputs if self._seen.are_same([x], [y])]
        if not couples or not all(x.is_reordered(y) for x, y in couples):
            return None
        return Cause(
            f"{named(ours.name)} gets the same values in another order, so check the reshape or transpose before it"
        )

    def _unexplained(self) -> str:
        end, last = self._ends[0], self._last.ours[0].name if self._last else None
        if end is None:
            return (
                f"the models differ after {named(last)}, their last layer with weights"
                if last
                else "the models compute different things"
            )
        name = named(end.name)
        pairs = self._last.pairs if self._last else ()
        is_projection = any(
            names.leaf(p.layer) in _PROJECTIONS for pair in pairs for p in (pair.source, pair.target)
        )
        mapping = "the mapping, " if any(pair.by == "mapping" for pair in pairs) else ""
        if self._is_attention(0) or self._is_attention(1) or is_projection:
            if (
                self._has_same_inputs
                or is_projection
                or len({p.source.layer for p in self._seen.suspects()}) > 1
            ):
                return f"the attention at {name} differs, so check {mapping}its mask, its scale and its heads"
        elif self._has_same_inputs:
            return f"{name} gives other outputs for the same values, so check its arguments and its input's layout"
        if last is None:
            return f"{name}, the first layer with weights, is given different inputs"
        return f"an operation without weights differs, between {named(last)} and {name}"


def is_in_stack(piece: Piece) -> bool:
    """Whether it is in a recurrent layer that has another below it, within one built-in layer."""
    return piece.kind in ("lstm", "gru", "rnn") and bool(
        re.search(r"(^|\.)l[1-9]\d*(_reverse)?$", piece.layer)
    )


def two_biases(layer: str, side: str) -> str:
    return f"{named(layer)} has two biases in {side} and their sum in the other model, and the two train differently"


def _at(pair: Pair, text: str) -> Cause:
    return Cause(text, pair.source.layer, pair.target.layer)


def named(layer: str) -> str:
    """A layer's name for a sentence."""
    return f"layer {layer}" if layer.isdigit() else layer[:200] or "the model"


def _sites(watched: Watched, end: Call | None) -> Sequence[tuple[float, int]]:
    """The rate and the size of each mask that was drawn before a call returned."""
    drawn = watched.drawn if end is None else watched.drawn[: end.sites]
    return [(float32_setting(rate), math.prod(size or 0 for size in shape)) for rate, shape in drawn]
