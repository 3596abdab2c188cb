"""What `amp.diagnose` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ampbridge.diagnosis import page
from ampbridge.diagnosis.faults import Cause
from ampbridge.diagnosis.layers import LayerRanges, Range
from ampbridge.diagnosis.quantization import Quantization
from ampbridge.diagnosis.verdicts import share
from ampbridge.files.text import write_text
from ampbridge.spec.checks import printable
from ampbridge.spec.policy import Policy

_ROWS = 6


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Why a batch fails in half precision, and the cure. Print it for the verdict and a short table.

    Args:
        cause: `data`, `model`, `overflow`, `underflow` or `rounding`, or None if the batch is healthy.
        layer: The first layer at fault, named as in `deny_layers`. The model itself is the empty name, and code
            outside every layer is `(loss)`. It is None for bad data and for a healthy batch.
        policy: A policy that cured this batch when it was tried, or None.
        verdict: The sentences that are printed.
        layers: The range of each layer's outputs and gradients, in the order in which the layers return.
        dtype: The type that the run computes in.
        scale: The loss scale that the gradients in `layers` are multiplied by.
        passes: How many times the loss function was called.
        fp8: Under `Policy(fp8=...)`, each quantized layer's error in its `weight`, its `output` and its `gradients`.
    """

    cause: Cause | None
    layer: str | None
    policy: Policy | None
    verdict: Sequence[str]
    layers: Sequence[LayerRanges]
    dtype: str
    scale: float
    passes: int
    fp8: Sequence[Quantization] = ()

    def html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, with each layer's ranges beside the limits of the half type.

        Args:
            path: The file to write.
        """
        is_healthy = self.cause is None
        write_text(
            path,
            page.render(self.verdict, self.layers, self.layer, self.dtype, self.scale, is_healthy, self.fp8),
        )

    def __repr__(self) -> str:
        rows = [["", "layer", "largest output", "from float32", "largest gradient", "from float32"]]
        for row in self._shown():
            mark = ">" if row.layer == self.layer else ""
            rows.append(
                [mark, printable(row.layer or "(model)"), *_cells(row.outputs), *_cells(row.gradients)]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            f"{mark:1} {name:{widths[1]}}  " + "  ".join(map(str.rjust, figures, widths[2:]))
            for mark, name, *figures in rows
        ]
        lines = [*map(printable, self.verdict), *(["", *table] if rows[1:] else [])]
        return "\n".join(line.rstrip() for line in [*lines, *self._quantized()])

    def _quantized(self) -> list[str]:
        """The layers that FP8 moves most, in the model's order."""
        worst = sorted(self.fp8, key=lambda row: (row.is_far, row.output or row.weight))[-_ROWS:]
        rows = [
            (row.is_far, printable(row.layer or "(model)"), page.error_cells(row))
            for row in self.fp8
            if row in worst
        ]
        rows.insert(0, (False, "FP8's error in", ["weight", "output", "gradients"]))
        width = max(len(name) for _, name, _ in rows)
        table = [
            f"{'>' * far:1} {name:{width}}" + "".join(f"{cell:>11}" for cell in cells)
            for far, name, cells in rows
        ]
        return ["", *table] if self.fp8 else []

    def _shown(self) -> Sequence[LayerRanges]:
        """The layers around the one at fault, or else those that are nearest to an overflow."""
        names = [row.layer for row in self.layers]
        if self.layer in names:
            start = max(0, min(names.index(self.layer) - _ROWS // 2, len(names) - _ROWS))
            return self.layers[start : start + _ROWS]
        if self.cause is not None:
            return []
        rounded = [row for row in self.layers if row.is_rounded] or self.layers
        peaks = {row.layer: max(r.peak if r else 0 for r in (row.outputs, row.gradients)) for row in rounded}
        nearest = sorted(peaks, key=peaks.__getitem__)[-_ROWS:]
        return [row for row in rounded if row.layer in nearest]


def _cells(found: Range | None) -> list[str]:
    if found is None:
        return ["", ""]
    distance = "" if found.distance is None else share(found.distance)
    return [f"{found.peak:.3g}", distance if found.is_finite else "not finite"]
