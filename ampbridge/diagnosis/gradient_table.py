"""How each layer's gradient fits the half type: one batch run in the policy's precision and in float32."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ampbridge.backend import Array, Casting, Fields, Tensor
from ampbridge.spec.checks import printable
from ampbridge.spec.errors import AmpError
from ampbridge.spec.formats import FORMATS
from ampbridge.training import dropout
from ampbridge.training.arguments import with_extras
from ampbridge.training.step import Step


class LayerGradient(NamedTuple):
    """One row of a `GradientTable`."""

    layer: str
    underflow: float
    """The share of the nonzero float32 gradient that is 0 under the policy."""
    subnormal: float
    """The share that survives only as a subnormal, with fewer digits."""
    headroom: float
    """How many times the scale can double before the largest value overflows; negative if it does now."""
    overflowed: bool
    """Whether the gradient was not finite under the policy, here or further along the backward pass."""


class GradientTable:
    """Print it, or read `rows()`. In a graph, fetch `values` and pass the result to `rows` or `format`."""

    def __init__(
        self, names: Sequence[str], dtype: str, values: Tensor, fetch: Callable[[Tensor], Array | None]
    ) -> None:
        self._names, self._dtype, self._fetch = names, dtype, fetch
        self.values = values

    def rows(self, fetched: Array | None = None) -> list[LayerGradient]:
        """Return one row for each layer. In a graph, `fetched` is the fetched value of `values`."""
        values = self._fetch(self.values) if fetched is None else fetched
        if values is None:
            raise AmpError("This table is part of a graph. Fetch table.values and pass it to table.rows().")
        layers: dict[str, list[Array]] = {}
        for name, row in zip(self._names, np.reshape(values, (len(self._names), -1)), strict=True):
            layers.setdefault(name.rpartition(".")[0] or name, []).append(row)
        largest = FORMATS[self._dtype].largest
        rows = []
        for layer, parts in layers.items():
            nonzero, lost, faint, bad, _ = map(float, np.sum(parts, axis=0))
            peak, count = float(np.max(parts, axis=0)[-1]), max(nonzero, 1)
            headroom = math.log2(largest) - math.log2(peak) if peak else math.inf
            rows.append(LayerGradient(layer, lost / count, faint / count, headroom, bad > 0))
        return rows

    def format(self, fetched: Array | None = None) -> str:
        """Return the rows as text. `fetched` is as in `rows`."""
        rows = self.rows(fetched)
        names = [printable(row.layer) for row in rows]
        width = max(len("layer"), *map(len, names))
        lines = [f"{'layer':<{width}}  underflow  subnormal  doublings to overflow"]
        for name, row in zip(names, rows, strict=True):
            figures = f"{row.underflow:9.1%}  {row.subnormal:9.1%}  {row.headroom:21.1f}"
            lines.append(f"{name:<{width}}  {figures}{'  overflowed' if row.overflowed else ''}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.format()


def measure_gradients(step: Step, loss_fn: Callable[..., Any], batch: tuple[Any, ...]) -> GradientTable:
    backend, ops, policy = step.backend, step.backend.ops, step.policy
    zero = step.f.number(0)

    def gradients(casting: Casting) -> list[Tensor]:
        with dropout.trying(step.dropout, backend):
            loss, _, tape = backend.run_forward(with_extras(loss_fn), batch, casting)
        backend.scalar(loss, "The loss")
        found = backend.backward(loss, step.scale(), casting, tape)
        backend.clear_gradients()
        return [zero if g is None else ops.abs(ops.cast(g, "float32")) for g in found]

    def count(flags: Tensor) -> Tensor:
        return ops.sum(ops.cast(flags, "float64"))

    def work() -> Fields:
        statistics = [(cell, ops.pack([cell.read()])) for cell in step.state.rolled_back().values()]
        with backend.unrounded():
            reference = gradients(
                dataclasses.replace(policy.casting, dtype="float32", half_weights=False, fp8=None)
            )
        mixed = gradients(policy.casting)
        for cell, value in statistics:
            cell.write(ops.unpack(value, [cell.shape])[0])
        tiny = step.f.number(FORMATS[policy.dtype].smallest_normal)
        figures = []
        for true, seen in zip(reference, mixed, strict=True):
            figures += [
                count(true > zero),
                count(ops.both(true > zero, seen <= zero)),
                count(ops.both(true > zero, ops.both(seen > zero, seen < tiny))),
                count(ops.negate(ops.isfinite(seen))),
                ops.cast(ops.max(true), "float64"),
            ]
        return {"values": ops.pack(figures)}

    values = backend.run(work)["values"]
    return GradientTable(step.alarms.names, policy.dtype, values, backend.to_numpy)
