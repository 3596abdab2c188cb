"""Finding the pairing under which two models compute the same on an example."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ampbridge.backend import HALF_TYPES, Array
from ampbridge.backend.layout import DataLayout
from ampbridge.layouts.pairing import mapped, pair_rest
from ampbridge.layouts.pairs import Pair, Pairing
from ampbridge.porting.anchors import SideBySide
from ampbridge.porting.carrying import Cargo
from ampbridge.porting.locating import Locator
from ampbridge.porting.repairs import repairs
from ampbridge.porting.subjects import Subject, as_arrays
from ampbridge.porting.watching import Watched, watch
from ampbridge.spec import checks
from ampbridge.spec.errors import AmpError, SettingError
from ampbridge.spec.formats import FORMATS
from ampbridge.spec.policy import Policy

_POLICY = Policy("float32", arithmetic="exact")
_TOLERANCE = 1e-5
"""The share of the largest output by which equivalent float32 models may differ."""


def search(
    source: Subject,
    target: Subject,
    mapping: Any,
    ours: Watched,
    run_target: Callable[[], Watched],
    tolerance: float,
) -> tuple[SideBySide, Cargo]:
    """Pair in the order of running, then repair while that takes the first difference further on.

    The target is left holding the best pairing's weights.
    """
    own = target.state.read(target.state.names())

    def tried(pairing: Pairing) -> tuple[SideBySide, Cargo]:
        cargo = Cargo(pairing, source.state.read, lambda names: {name: own[name].copy() for name in names})
        target.rewrite(cargo.tensors)
        return SideBySide(ours, run_target(), pairing, tolerance), cargo

    def progress(seen: SideBySide) -> tuple[int, bool, bool]:
        """A layer that really differs is still best paired with the one that is given the same input."""
        fault = seen.fault
        is_met = fault is None or (
            not fault.is_attention and seen.are_same(fault.ours[0].inputs, fault.theirs[0].inputs)
        )
        return len(seen.agreed), seen.result_gap <= tolerance, is_met

    pieces = ours.in_order(source.state.pieces()), run_target().in_order(target.state.pieces())
    best, cargo = tried(pair_rest(mapped(*pieces, mapping)))
    while best.fault is not None or best.result_gap > tolerance:
        for pairing in repairs(best):
            with contextlib.suppress(SettingError):  # It fills a tied tensor unequally.
                seen, carried = tried(pairing)
                if progress(seen) > progress(best):
                    best, cargo = seen, carried
                    break
        else:
            target.rewrite(cargo.tensors)
            break
    return best, cargo


def confirmed(pairing: Pairing, seen: SideBySide) -> Pairing:
    """The pairing without doubt about the layers that ran."""

    def settled(pair: Pair) -> Pair:
        has_run = seen.ours.place_of(pair.source) is not None or seen.theirs.place_of(pair.target) is not None
        return replace(pair, by="example", is_guess=False) if has_run and pair.is_guess else pair

    return replace(pairing, pairs=tuple(map(settled, pairing.pairs)))


def copy_by_example(source: Subject, target: Subject, mapping: Any, example: Any) -> Cargo:
    """Write the weights under which the outputs agree, or raise. The caller puts the target back after an error."""
    if len(source.models) > 1 or len(target.models) > 1:
        raise SettingError("example= needs one model on each side, since it calls them. Nothing was copied.")
    example = as_arrays(example if isinstance(example, Mapping | tuple | list) else (example,))
    ours, tolerance = _run(source, example, "source"), _tolerance(source, target)
    if not ours.results or not all(np.isfinite(result).any() for result in ours.results):
        raise SettingError("The source gives no finite output for this example. Nothing was copied.")
    attempts, errors = [], []
    for inputs in _layouts(example, source, target):
        run_target = functools.partial(_run, target, inputs, "target")
        try:
            seen, cargo = search(source, target, mapping, ours, run_target, tolerance)
        except _CannotRun as error:
            errors.append(error)
            continue
        if seen.result_gap <= tolerance:
            cargo.pairing = confirmed(cargo.pairing, seen)
            return cargo
        attempts.append(seen)
    if not attempts:
        raise errors[0]
    seen = max(attempts, key=lambda attempt: len(attempt.agreed))
    locator = Locator(
        seen, ("the source", "the target"), lambda index: _run(source, example, "source", index).kept
    )
    raise SettingError(checks.printable(_failure(seen, locator)))


class _CannotRun(SettingError):
    """A model has raised an error on the example."""


def _run(subject: Subject, example: Any, side: str, keep: int | None = None) -> Watched:
    backend, inputs = subject.state.backend, subject.tensors(example)
    args, keywords = ((), inputs) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    try:
        with backend.evaluating():
            return watch(
                backend, lambda: backend.call_model(subject.models[0], args, keywords), _POLICY, keep=keep
            )
    except AmpError:
        raise
    except Exception as error:
        raise _CannotRun(
            f"The {side} cannot run the example, which must be the source's inputs as a tuple or a dict of NumPy "
            f"arrays. Nothing was copied. It raised {type(error).__name__}: {error}"
        ) from error


def _tolerance(source: Subject, target: Subject) -> float:
    """Weights that the target stores in a half type of its own are rounded on their way there."""
    ours, theirs = ({w.stored.dtype for w in subject.state.backend.weights} for subject in (source, target))
    rounding = theirs.intersection(HALF_TYPES) if ours != theirs else ()
    return max([_TOLERANCE, *(16 * FORMATS[dtype].unit_roundoff for dtype in rounding)])


def _layouts(example: Any, source: Subject, target: Subject) -> Iterator[Any]:
    """The example as it is, and then as a target would take it that has its channels or its time axis elsewhere."""
    ours, theirs = (DataLayout.of(subject.state.pieces()) for subject in (source, target))
    yield example
    if ours.channels_last != theirs.channels_last:
        yield _moved(example, (1, -1) if theirs.channels_last else (-1, 1))
    if ours.time_first != theirs.time_first:
        yield _moved(example, (0, 1))


def _moved(value: Any, move: tuple[int, int]) -> Any:
    if isinstance(value, Mapping):
        return {key: _moved(item, move) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_moved(item, move) for item in value)
    is_map = isinstance(value, np.ndarray) and value.ndim > 2 and value.dtype.kind == "f"
    return np.ascontiguousarray(np.moveaxis(value, *move)) if is_map else value


def _failure(seen: SideBySide, locator: Locator) -> str:
    def shapes(results: Sequence[Array]) -> str:
        return ", ".join(str(result.shape) for result in results[:4]) or "no tensor"

    gap = f"are {seen.result_gap:.2g} of their size apart"
    if np.isinf(seen.result_gap):
        ours, theirs = shapes(seen.ours.results), shapes(seen.theirs.results)
        gap = f"do not correspond: the source gives {ours}, and the target {theirs}"
    text = f"With the weights copied, the outputs for the example {gap}. "
    if locator.gives_same_outputs:
        return f"{text}They hold the same values in another order. Nothing was copied."
    cause = locator.cause()
    if cause.layer is not None:
        other = "" if cause.layer_in_b in (None, cause.layer) else f" ({cause.layer_in_b!r} in the target)"
        text += f"The first layer that differs is {cause.layer!r}{other}. "
    return f"{text}Likely cause: {cause.text}. The evidence: {locator.evidence()}. Nothing was copied."
