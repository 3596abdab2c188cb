"""Opens two files, each a recording or a loss log, and chooses how to compare them."""

import itertools
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from ampbridge.comparison.drift.comparator import NativeComparator
from ampbridge.comparison.exact import curves
from ampbridge.comparison.exact.causes import differing_setting
from ampbridge.comparison.exact.comparator import Comparator
from ampbridge.comparison.exact.settings import setting_notes
from ampbridge.comparison.exact.tensors import rank_tensors
from ampbridge.comparison.logs.columns import LogOptions, read_log
from ampbridge.comparison.logs.compare import compare_logs
from ampbridge.comparison.recordings.cursor import RunCursor, paired_cursors
from ampbridge.comparison.recordings.recording import Recording, is_recording
from ampbridge.comparison.result import Comparison, Difference
from ampbridge.spec.formats import FORMATS


def compare_files(
    path_a: str,
    path_b: str,
    logs: LogOptions | None = None,
    *,
    dtype: str | None = None,
    tolerance: float | None = None,
    mapping: Mapping[Any, Any] | None = None,
) -> Comparison:
    """Find the first difference between two runs, as `ampbridge compare` does.

    Two recordings are compared tensor by tensor. If either file is a loss log, only the losses, loss scales
    and skipped steps are compared.

    Args:
        path_a: The recording or loss log of run A.
        path_b: That of run B.
        logs: How to read a log whose columns or numbers are ambiguous.
        dtype: The type whose rounding error is allowed. The default is the coarser recorded one, or float16.
        tolerance: A relative gap to allow between the losses, in place of the default tolerance.
        mapping: Pairs layers of A with layers of B, as in `ampbridge.copy_weights`.

    Returns:
        The first difference, if any, with both curves and notes on how the files were read.

    Raises:
        SettingError: A file cannot be read, or is ambiguous.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("a.csv").write_text("step,loss\\n1,2.5\\n2,2.25\\n")
        >>> _ = Path("b.csv").write_text("step,loss\\n1,2.5\\n2,1.75\\n")
        >>> found = compare_files("a.csv", "b.csv").difference
        >>> found.step, found.a, found.b
        (2, 2.25, 1.75)
    """
    with ExitStack() as stack, np.errstate(all="ignore"):
        a, b = (
            Recording(path, stack.enter_context(open(path, "rb"))) if is_recording(path) else path
            for path in (path_a, path_b)
        )
        dtypes = [run.dtype for run in (a, b) if isinstance(run, Recording)] or ["float16"]
        dtype = dtype or max(dtypes, key=lambda name: FORMATS[name].unit_roundoff)
        if isinstance(a, Recording) and isinstance(b, Recording):
            is_exact = a.exact and b.exact and a.dtype == b.dtype and not tolerance
            cursors = paired_cursors(a, b, mapping, pools=is_exact)
            comparator = Comparator(*cursors) if is_exact else NativeComparator(*cursors, dtype, tolerance)
            return concluded(comparator, comparator.first_difference())
        logs_a = logs_b = logs or LogOptions()
        if os.path.samefile(path_a, path_b):  # Two runs in one file, as in a chart's export.
            logs_b = replace(logs_a, loss_columns=logs_a.loss_columns[::-1])
        (curve_a, notes_a), (curve_b, notes_b) = (
            run.read_to_end() if isinstance(run, Recording) else read_log(run, options)
            for run, options in ((a, logs_a), (b, logs_b))
        )
        result = compare_logs(curve_a, curve_b, dtype, tolerance)
        result.notes += _labelled(notes_a, notes_b)
        return result


def concluded(comparator: Comparator, found: Difference | None) -> Comparison:
    """Complete the comparison of two recordings.

    Args:
        comparator: It has compared them up to their end, or up to a difference.
        found: That difference.

    Returns:
        The result.
    """
    a, b, noisy = comparator.a, comparator.b, comparator.tolerances.noisy
    tensors, tensors_step, horizon = rank_tensors(a, b, noisy), a.step, None
    if isinstance(comparator, NativeComparator) and (horizon := comparator.horizon):
        found = comparator.first_difference_after(horizon)
    if found is not None and not found.is_rounding:
        found.cause = differing_setting(found, a, b) or found.cause

    (x, notes_a), (y, notes_b) = a.recording.read_to_end(), b.recording.read_to_end()
    if found is None and len(x.steps) != len(y.steps):
        found = curves.length_difference(x, y)
    if found is not None:
        found.cause = found.likely_cause
    no_update = None if a.recording.has_updates else "no update was applied"
    inconclusive = curves.why_inconclusive(x, y) or no_update
    notes = [*_labelled(notes_a, notes_b), *setting_notes(a, b), *_labelled(_left_out(a), _left_out(b))]
    if noisy.any():
        names = ", ".join(itertools.compress(a.names, noisy))
        notes.append(f"Weights that were not checked, as their gradients are mostly rounding noise: {names}.")
    standard, allowed = comparator.tolerances.describe(), np.array(comparator.allowed_gaps)
    return Comparison(x, y, standard, found, inconclusive, notes, allowed, tensors, tensors_step, horizon)


def _left_out(run: RunCursor) -> list[str]:
    pooled = (run.recording.pieces[index].name for parts in run.pooled.values() for index in parts)
    seen = {*run.names, *pooled, *(piece.name for piece in run.unpaired)}
    names = [piece.name for piece in run.recording.pieces if piece.name not in seen]
    return [f"left out, and not compared: {', '.join(names)}"] if names else []


def _labelled(notes_a: list[str], notes_b: list[str]) -> list[str]:
    return [f"{letter}: {note}." for letter, notes in (("A", notes_a), ("B", notes_b)) for note in notes]
