"""Copying so that two models compute the same on an example."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ampbridge.backend import HALF_TYPES, Array, nested_items
from ampbridge.backend.layout import DataLayout
from ampbridge.porting.anchors import SideBySide
from ampbridge.porting.carrying import Cargo
from ampbridge.porting.locating import Locator
from ampbridge.porting.search import Search
from ampbridge.porting.subjects import Subject, as_arrays
from ampbridge.porting.watching import Watched, watch
from ampbridge.spec import checks
from ampbridge.spec.errors import AmpError, SettingError
from ampbridge.spec.formats import FORMATS
from ampbridge.spec.policy import Policy

_POLICY = Policy("float32", arithmetic="exact")
_TOLERANCE = 1e-5
"""The share of the largest output by which equivalent float32 models may differ."""


def copy_by_example(source: Subject, target: Subject, mapping: Any, example: Any) -> tuple[Cargo, bool]:
    """Write the weights under which the outputs agree, or raise. The caller puts the target back.

    Also return whether the example was varied enough to show the layers' layouts.
    """
    if len(source.models) > 1 or len(target.models) > 1:
        raise SettingError("example= needs one model on each side, since it calls them. Nothing was copied.")
    example = as_arrays(example if isinstance(example, Mapping | tuple | list) else (example,))
    run_source, tolerance = functools.partial(_run, source, example, "source"), _tolerance(source, target)
    attempts, errors = [], []
    for inputs in _layouts(example, source, target):
        run_target = functools.partial(_run, target, inputs, "target")
        try:
            found = Search((source, run_source), (target, run_target), mapping, tolerance, seeks_doubts=True)
        except _CannotRun as error:
            errors.append(error)
            continue
        if not found.seen.ours.results or not all(
            np.isfinite(result).any() for result in found.seen.ours.results
        ):
            raise SettingError("The source gives no finite output for this example. Nothing was copied.")
        if found.seen.results_agree:
            arrays = [x for _, x in nested_items(example) if isinstance(x, np.ndarray)]
            is_varied = not arrays or any(x.any() for x in arrays)
            found.cargo.pairing = found.confirmed() if is_varied else found.cargo.pairing
            return found.cargo, is_varied
        attempts.append(found.seen)
    if not attempts:
        raise SettingError(str(errors[0])) from errors[0].__cause__
    seen = max(attempts, key=lambda attempt: len(attempt.agreed))
    locator = Locator(seen, ("the source", "the target"), lambda index: run_source(index).kept)
    raise SettingError(checks.printable(_failure(seen, locator)))


class _CannotRun(SettingError):
    """A model has raised an error on the example."""


def _run(subject: Subject, example: Any, side: str, keep: int | None = None) -> Watched:
    backend, inputs = subject.state.backend, subject.tensors(example)
    args, keywords = ((), inputs) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    try:
        with backend.evaluating():
            return watch(
                backend,
                functools.partial(backend.call_model, subject.models[0]),
                (args, keywords),
                _POLICY,
                keep=keep,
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
    if (
        isinstance(example, list | tuple)
        and len(example) == 1
        and isinstance(example[0], list | tuple | Mapping)
    ):
        yield example[0]  # Keras takes several inputs as one argument.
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
