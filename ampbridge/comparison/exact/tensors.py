"""Finds which tensor of two runs differs, and describes how."""

from collections.abc import Sequence

import numpy as np

from ampbridge.backend import Array
from ampbridge.comparison.exact.curves import gaps, relative, same
from ampbridge.comparison.recordings.cursor import RunCursor
from ampbridge.comparison.recordings.fingerprints import common_factor, distances, larger_norms
from ampbridge.comparison.result import Difference, Stage, TensorGap


def furthest_element(a: Array, b: Array) -> tuple[list[int], float, float]:
    """Find where two arrays are furthest apart.

    Args:
        a: An array.
        b: Another of the same shape.

    Returns:
        The element's index, its value in `a` and its value in `b`.
    """
    index = np.unravel_index(np.argmax(gaps(a.astype(float), b)), a.shape)
    return [int(i) for i in index], float(a[index]), float(b[index])


def rank_tensors(a: RunCursor, b: RunCursor, noisy: Array) -> list[TensorGap]:
    """Measure how far apart each pair of tensors is at the current step.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.
        noisy: Which tensors have gradients that are mostly rounding noise.

    Returns:
        The tensors, with the furthest apart first and the noisy ones last.
    """

    def apart(packed_a: str | None, packed_b: str | None) -> list[float]:
        x, y = a.unpack(packed_a), b.unpack(packed_b)
        return list(map(float, relative(distances(x, y), larger_norms(x, y))))

    gradients: Sequence[float | None] = [None] * len(a.names)
    if a.step and a.current.skipped != b.current.skipped and a.current.gradients and b.current.gradients:
        gradients = apart(a.current.gradients, b.current.gradients)
    elif a.last_gradients and b.last_gradients:
        gradients = apart(a.last_gradients, b.last_gradients)
    gradients = [None if statistic else gap for statistic, gap in zip(a.is_statistic, gradients, strict=True)]
    rows = map(TensorGap, a.names, b.names, gradients, apart(a.weights, b.weights), noisy.tolist())
    return sorted(rows, key=lambda gap: (gap.noise, -max(gap.gradient or 0, gap.weight or 0)))


def unpaired_difference(a: RunCursor, b: RunCursor) -> Difference | None:
    """Check that the two models have the same tensors.

    Args:
        a: The cursor of run A.
        b: The cursor of run B.

    Returns:
        A difference that lists the tensors without a partner, or None if there are none.
    """
    if not (unpaired := [*a.unpaired, *b.unpaired]):
        return None
    in_a, in_b = (", ".join(f"{p.name} {list(p.shape)}" for p in run.unpaired) or "nothing" for run in (a, b))
    why = "the models do not have the same tensors; if they do under other names, pair the layers with --pair"
    return Difference(
        0,
        "start",
        "what has no partner",
        in_a,
        in_b,
        why,
        unpaired[0].name,
        cause=f"{unpaired[0].name} has no partner in the other model",
    )


def tensor_difference(
    runs: tuple[RunCursor, RunCursor], stage: Stage, x: Array, y: Array, allowed: Array, rounding: Array
) -> Difference | None:
    """Compare the weights or the gradients of two runs.

    Args:
        runs: The cursors of A and B.
        stage: `gradient` for gradients, and `start` or `update` for weights.
        x: The fingerprints of A's tensors.
        y: Those of B's.
        allowed: The gap that is allowed in each tensor.
        rounding: The gap in each that float32 rounding would explain. A tensor beyond it points to a bug, and
            is reported in preference to the others.

    Returns:
        The first weight that differs, or the last gradient, since the backward pass computes that one first.
        None if all agree.
    """
    a, b = runs
    apart = distances(x, y)
    beyond = (apart > allowed) | np.isinf(apart)
    defects = beyond & ((apart > rounding) | np.isinf(apart))
    faulty = np.flatnonzero(defects if defects.any() else beyond)
    if not faulty.size:
        return None
    index = int(faulty[-1 if stage == "gradient" else 0])
    norm, is_rounding = larger_norms(x, y)[index], not defects.any()
    cause, why = "", f"the tensors are about {apart[index] / norm:.2g} of their size apart"
    if is_rounding:
        why += ", which is in float32's last bits"
    elif np.isinf(apart[index]):
        why = "it is not finite in one run"
    elif stage == "start" and b.recording.transposed.get(b.names[index]) == x["digest"][index]:
        cause, why = f"{a.names[index]} was copied transposed", "B's tensor is A's transposed"
    elif x["unordered_digest"][index] == y["unordered_digest"][index]:
        cause = f"{a.names[index]} has its elements in another order"
        why = "the tensors hold the same values in other places"
    elif stage == "gradient" and (factor := common_factor(x["sketch"], y["sketch"])) is not None:
        cause = f"a wrong clipping or loss scale, since B's gradients are {factor:.3g} times A's"
        why = f"all of B's gradients are {factor:.3g} times A's, as after a wrong clipping or loss scale"
    else:
        why += f", and precision explains {max(allowed[index], rounding[index]) / norm:.2g}"
    if len(faulty) > 1:
        why += f" ({len(faulty)} of {len(apart)} tensors differ)"
    kind = "gradient" if stage == "gradient" else "weight"
    values = _clearest_values(a, b, kind, index, x[index], y[index])
    return Difference(a.step, stage, *values, why, a.names[index], b.names[index], is_rounding, cause)


def _clearest_values(
    a: RunCursor, b: RunCursor, kind: str, index: int, x: Array, y: Array
) -> tuple[str, float, float]:
    """Choose the quantity that best shows how one tensor differs, and return it with its two values."""
    if a.step and index not in a.pooled:
        whole_a, whole_b = a.whole_tensor(kind, a.names[index]), b.whole_tensor(kind, b.names[index])
        if whole_a is not None and whole_b is not None and whole_a.shape == whole_b.shape:
            element, in_a, in_b = furthest_element(whole_a, whole_b)
            return f"element {element} of the {kind}", in_a, in_b
    (sample,), in_a, in_b = furthest_element(x["samples"], y["samples"])
    if not same(in_a, in_b):
        return f"element {a.sampled_element(index, sample)} of the {kind}", in_a, in_b
    if f"{x['norm']:.9g}" != f"{y['norm']:.9g}":
        return f"the norm of the {kind}", float(x["norm"]), float(y["norm"])
    return f"a weighted sum of the {kind}", *furthest_element(x["sketch"], y["sketch"])[1:]
