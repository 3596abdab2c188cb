"""Line charts as inline SVG. Their size in bytes does not grow with the number of steps."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampbridge.backend import Array

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 70, 880, 12, 26
_COLUMNS = 400


@dataclass(frozen=True)
class Series:
    """One line of a chart.

    Args:
        style: A class of the page's style sheet.
        steps: The step of each point.
        values: The value of each point.
    """

    style: str
    steps: Array
    values: Array


@dataclass(frozen=True)
class Axis:
    """The horizontal axis that a page's charts share.

    Args:
        first: The first step.
        last: The last step.
        marked: The step to mark with a red line, if any.
        horizon: The step after which the chart is shaded, if any.
    """

    first: int
    last: int
    marked: int | None
    horizon: int | None = None

    def x(self, steps: Array | float) -> Array:
        """Return the horizontal coordinates of steps."""
        return np.asarray(_LEFT + (steps - self.first) / max(1, self.last - self.first) * (_RIGHT - _LEFT))

    def columns(self, steps: Array) -> Array:
        """Return the column that each step falls in. A chart draws at most two points in a column."""
        return np.asarray((steps - self.first) / max(1, self.last - self.first) * _COLUMNS, int)

    def frame(self, label: str, height: int, parts: Sequence[str]) -> str:
        """Return an SVG element with this axis and `parts`. `label` describes it to screen readers."""
        floor = height - _BOTTOM
        ticks = [
            f'<text x="{self.x(step):.0f}" y="{height - 8}" text-anchor="middle">{_step(step)}</text>'
            for step in _ticks(self.first, self.last, least=1)
        ]
        if self.horizon is not None:
            left = f"{self.x(self.horizon):.1f}"
            ticks.append(f'<path class="beyond" d="M{left} {_TOP - 6}H{_RIGHT}V{floor}H{left}z"/>')
        if self.marked is not None:
            ticks.append(f'<path class="mark" d="M{self.x(self.marked):.1f} {_TOP - 6}V{floor}"/>')
        return (
            f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{html.escape(label)}">'
            f'<path class="axis" d="M{_LEFT} {floor}H{_RIGHT}"/>{"".join([*ticks, *parts])}</svg>'
        )


def _step(step: float) -> str:
    return f"{step / 1e6:g}M" if step >= 1e6 and step % 1e4 == 0 else f"{step:,.0f}"


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Return about five round numbers between `low` and `high`."""
    rough = max((high - low) / 6, least, 1e-300)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def lines(label: str, axis: Axis, series: Sequence[Series], height: int, base: int | None = None) -> str:
    """Draw a line chart. A value that the vertical axis cannot show leaves a break in its line.

    Args:
        label: A description for screen readers.
        axis: The horizontal axis.
        series: The lines.
        height: The chart's height.
        base: 2 or 10 for a logarithmic vertical axis, or None for a linear one.

    Returns:
        An SVG element.
    """
    levels = [np.where(np.isfinite(one.values), one.values, np.nan) for one in series]
    with np.errstate(all="ignore"):
        levels = [np.clip(v, -1e300, 1e300) if base is None else np.log(v) / np.log(base) for v in levels]
    finite = np.concatenate([level[np.isfinite(level)] for level in levels])
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    if base is not None:
        low, high = math.floor(low + 1e-9), math.ceil(high - 1e-9)
    around_a_level = max(1, abs(high) / 2) if base is None else 1
    margin = max(0.04 * (high - low), 1e-5 * abs(high)) if high > low else around_a_level
    low, high = low - margin, high + margin

    def y(level: Array | float) -> Array:
        return np.asarray(_TOP + (high - level) / (high - low) * (height - _BOTTOM - _TOP))

    parts = []
    for tick in _ticks(low, high, least=0 if base is None else 1):
        text = f"{tick:.6g}" if base is None else f"1e{tick:.0f}" if base == 10 else f"2^{tick:.0f}"
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(tick) + 4:.1f}" text-anchor="end">{text}</text>')
    for one, level in zip(series, levels, strict=True):
        parts.append(f'<path class="line {one.style}" d="{_path(axis, one.steps, y(level))}"/>')
    return axis.frame(label, height, parts)


def _path(axis: Axis, steps: Array, y: Array) -> str:
    """Return a line's SVG path. Each column keeps its highest and its lowest point, so that no spike is lost."""
    y = np.where(np.isfinite(y), y, np.nan)
    starts = np.flatnonzero(np.diff(axis.columns(steps), prepend=-1))
    tops, bottoms = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)
    commands, drawing = [], False
    for x, top, bottom in zip(axis.x(steps[starts]), tops, bottoms, strict=True):
        if not math.isnan(top):
            commands.append(f"L{x:.1f} {top:.1f}" if drawing else f"M{x:.1f} {top:.1f}h0")
            commands.append(f"V{bottom:.1f}" if bottom - top > 0.1 else "")
        drawing = not math.isnan(top)
    return "".join(commands)


def events(label: str, axis: Axis, rows: Sequence[tuple[str, str, Array]]) -> str:
    """Draw rows of marks at the steps where something happened.

    Args:
        label: A description for screen readers.
        axis: The horizontal axis.
        rows: The name, the style and the steps of each row.

    Returns:
        An SVG element.
    """
    parts = []
    for index, (name, style, steps) in enumerate(rows):
        top = _TOP + 20 * index
        firsts = steps[np.unique(axis.columns(steps), return_index=True)[1]]
        marks = "".join(f"M{x:.1f} {top}v12" for x in axis.x(firsts))
        parts.append(f'<text x="{_LEFT - 8}" y="{top + 10}" text-anchor="end">{html.escape(name)}</text>')
        parts.append(f'<path class="event {style}" d="{marks}"/>')
    return axis.frame(label, _TOP + 20 * len(rows) + _BOTTOM, parts)
