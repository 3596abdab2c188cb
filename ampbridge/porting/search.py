"""Finding the pairing under which two forward passes agree, by trying it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ampbridge.layouts import names
from ampbridge.layouts.pairing import mapped, pair_rest
from ampbridge.layouts.pairs import Pair, Pairing
from ampbridge.porting.anchors import SideBySide
from ampbridge.porting.carrying import Cargo
from ampbridge.porting.repairs import repairs, rivals
from ampbridge.porting.subjects import Subject
from ampbridge.porting.watching import Watched
from ampbridge.spec.errors import SettingError


class Search:
    """Pairs in the order of running, then repairs while that takes the first difference further on.

    Each model comes with a function that runs it. The target is left holding the best pairing's weights.

    Attributes:
        seen: Both passes under that pairing.
        cargo: What it copies.
        doubts: The source's layers that agree just as well when they are exchanged, if it `seeks_doubts`.
    """

    def __init__(
        self,
        source: tuple[Subject, Callable[[], Watched]],
        target: tuple[Subject, Callable[[], Watched]],
        mapping: Any,
        tolerance: float,
        *,
        seeks_doubts: bool = False,
    ) -> None:
        (self._source, run_source), (self._target, self._run_target) = source, target
        self._tolerance, self._own = tolerance, self._target.state.read(self._target.state.names())
        self.doubts: set[str] = set()
        with _without_blanks(self._source) as had_blanks:
            ours, pieces = run_source(), self._target.state.pieces()
            rest = mapped(
                ours.in_order(self._source.state.pieces()), self._run_target().in_order(pieces), mapping
            )
            self.seen, self.cargo = self._tried(ours, pair_rest(rest))
            while (self.seen.fault is not None or not self.seen.results_agree) and self._repair():
                pass
            for layers, pairing in rivals(self.seen) if seeks_doubts and self.seen.results_agree else ():
                with contextlib.suppress(SettingError):
                    self.doubts |= layers if self._tried(ours, pairing)[0].results_agree else set()
        if had_blanks:
            self.seen, self.cargo = self._tried(run_source(), self.seen.pairing)
        self._target.rewrite(self.cargo.tensors)

    def _tried(self, ours: Watched, pairing: Pairing) -> tuple[SideBySide, Cargo]:
        cargo = Cargo(
            pairing, self._source.state.read, lambda wanted: {n: self._own[n].copy() for n in wanted}
        )
        self._target.rewrite(cargo.tensors)
        return SideBySide(ours, self._run_target(), pairing, self._tolerance), cargo

    def _repair(self) -> bool:
        for pairing in repairs(self.seen):
            with contextlib.suppress(SettingError):  # It fills a tied tensor unequally.
                seen, cargo = self._tried(self.seen.ours, pairing)
                if _progress(seen) > _progress(self.seen):
                    self.seen, self.cargo = seen, cargo
                    return True
        return False

    def confirmed(self) -> Pairing:
        """The pairing, without doubt about the layers that have shown their partners."""

        def settled(pair: Pair) -> Pair:
            places = self.seen.ours.place_of(pair.source), self.seen.theirs.place_of(pair.target)
            is_shown = places != (None, None) and pair.source.layer not in self.doubts
            return replace(pair, by="example", is_guess=False) if is_shown and pair.is_guess else pair

        return replace(self.cargo.pairing, pairs=tuple(map(settled, self.cargo.pairing.pairs)))


def _progress(seen: SideBySide) -> tuple[int, bool, bool]:
    """A layer that really differs is still best paired with the one that is given the same input."""
    fault = seen.fault
    is_met = fault is None or (
        not fault.is_attention and seen.are_same(fault.ours[0].inputs, fault.theirs[0].inputs)
    )
    return len(seen.agreed), seen.results_agree, is_met


@contextlib.contextmanager
def _without_blanks(subject: Subject) -> Iterator[bool]:
    """Put noise into weights that start at zero, which would hide all that comes before them. Yield whether any do."""
    state, rng = subject.state, np.random.default_rng(0)
    weights = {p.source for p in state.pieces() if not names.role(p).endswith("bias")} & state.shapes().keys()
    blanks = {name: value for name in sorted(weights) if not (value := state.read([name])[name]).any()}
    try:
        subject.rewrite(
            {name: rng.normal(0, 0.1, value.shape).astype(np.float32) for name, value in blanks.items()}
        )
        yield bool(blanks)
    finally:
        subject.rewrite(blanks)
