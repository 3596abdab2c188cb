"""Comparisons as one HTML page."""

import math
from collections.abc import Sequence

import numpy as np

from ampbridge.comparison.exact import curves
from ampbridge.comparison.report import charts
from ampbridge.comparison.report.charts import Axis, Series
from ampbridge.comparison.report.verdict import format_value, verdict_lines
from ampbridge.comparison.result import Comparison
from ampbridge.files.pages import document, escaped

_MOST_TENSORS = 50
_STYLE = """
.key { display: inline-block; width: 26px; border-top: 3px solid var(--a); margin: 0 .5rem .25rem 0 }
.key.b { border-top: 3px dashed var(--b) }
svg { width: 100%; display: block } svg text { fill: var(--soft); font-size: 12px } svg path { fill: none }
.grid { stroke: var(--line) } .axis { stroke: var(--soft) } .mark { stroke: var(--bad); stroke-dasharray: 3 3 }
svg path.beyond { fill: var(--soft); opacity: .13 }
.line { stroke-width: 2; stroke-linecap: round; stroke-linejoin: round } .event { stroke-width: 3 }
path.a { stroke: var(--a) } path.b { stroke: var(--b) } .line.b { stroke-dasharray: 5 6; stroke-width: 1.6 }
path.gap { stroke: var(--ink) } path.bound { stroke: var(--good); stroke-width: 1.2 }
td:has(.bar) { white-space: nowrap }
.bar { display: inline-block; height: .6rem; margin-left: .5rem; background: var(--soft) }
"""


def comparison_page(comparison: Comparison, title: str = "ampbridge compare") -> str:
    """Render the page that `ampbridge compare --html` writes.

    Args:
        comparison: The comparison to show.
        title: The page's heading.

    Returns:
        An HTML document with the verdict, the charts and the tensors that are furthest apart.
    """
    return document(title, _section(comparison), _STYLE)


def collection_page(title: str, lines: Sequence[str], comparisons: Sequence[tuple[str, Comparison]]) -> str:
    """Render several comparisons on one page. Those that match start collapsed.

    Args:
        title: The page's heading.
        lines: Paragraphs to put above the comparisons.
        comparisons: Each comparison, after its name.

    Returns:
        An HTML document.
    """
    parts = [f"<p>{escaped(line)}</p>" for line in lines]
    for name, comparison in comparisons:
        opened = " open" if not comparison.matches or len(comparisons) == 1 else ""
        style, word = ("matches", "match") if comparison.matches else ("differs", "no match")
        summary = f'<summary class="{style}">{escaped(name)}: {word}</summary>'
        parts.append(f"<details{opened}>{summary}{_section(comparison)}</details>")
    return document(title, "\n".join(parts), _STYLE)


def _section(comparison: Comparison) -> str:
    headline, *details = verdict_lines(comparison)
    parts = [f'<div class="verdict{"" if comparison.matches else " differs"}"><h2>{escaped(headline)}</h2>']
    parts += [*(f"<p>{escaped(line)}</p>" for line in details), "</div>"]
    for letter, curve in (("A", comparison.a), ("B", comparison.b)):
        key = f'<span class="key {letter.lower()}"></span><b>{letter}</b>'
        parts.append(
            f"<p>{key} {escaped(curve.name)}<small>{len(curve.steps):,} step{'s' * (len(curve.steps) != 1)}</small></p>"
        )
    if len(comparison.a.steps) == len(comparison.b.steps) == 1:
        ours, theirs = (format_value(float(curve.losses[0])) for curve in (comparison.a, comparison.b))
        parts.append(_heading("Loss", f"{ours} in A and {theirs} in B"))
    elif len(comparison.a.steps) and len(comparison.b.steps):
        parts += _charts(comparison)
    if comparison.tensors:
        parts.append(_tensors(comparison))
    if comparison.notes:
        parts += ["<h3>Notes</h3><ul>", *(f"<li>{escaped(note)}</li>" for note in comparison.notes), "</ul>"]
    return "\n".join(parts)


def _heading(title: str, remark: str = "") -> str:
    return f"<h3>{title}<small>{remark}</small></h3>"


def _charts(comparison: Comparison) -> list[str]:
    runs, found = {"a": comparison.a, "b": comparison.b}, comparison.difference
    ends = [int(curve.steps[end]) for curve in runs.values() for end in (0, -1)]
    ends += [found.step] if found else []
    horizon = comparison.horizon.step if comparison.horizon else None
    axis = Axis(min(ends), max(ends), found.step if found else None, horizon)
    remarks = ["by step", *(["the red line marks the first difference"] if found else [])]
    if horizon is not None:
        remarks.append(f"the shaded steps, after {horizon:,}, were compared only loosely")
    for letter, curve in runs.items():
        if bad := np.count_nonzero(~np.isfinite(curve.losses)):
            remarks.append(f"{bad:,} in {letter.upper()} not finite")
    losses = [Series(style, curve.steps, curve.losses) for style, curve in runs.items()]
    parts = [_heading("Loss", "; ".join(remarks)), charts.lines("Both loss curves", axis, losses, 250)]

    x, y = curves.at_shared_steps(comparison.a, comparison.b)
    gaps, allowed = curves.gaps(x.losses, y.losses), comparison.allowed_gaps
    if gaps.any():
        series, remark = [Series("gap", x.steps, gaps)], "between the losses; blank where they are equal"
        if allowed is not None and np.count_nonzero(allowed) > 1:
            series.append(Series("bound", x.steps[: len(allowed)], allowed))
            remark += "; the green line is the gap allowed"
        parts += [_heading("Gap", remark), charts.lines("The gap between the losses", axis, series, 170, 10)]
    else:
        parts.append(_heading("Gap", "none: the losses are equal at every step that both runs have"))

    scales = [Series(style, c.steps, c.scales) for style, c in runs.items() if c.scales is not None]
    parts.append(_heading("Loss scale", "after each step" if scales else "not logged"))
    if scales:
        parts.append(charts.lines("Both loss scales", axis, scales, 150, 2))
    skips = [(s.upper(), s, c.steps[c.skipped]) for s, c in runs.items() if c.skipped is not None]
    counts = ", ".join(f"{len(steps):,} in {name}" for name, _, steps in skips)
    parts.append(_heading("Skipped steps", counts or "not logged"))
    if any(len(steps) for _, _, steps in skips):
        parts.append(charts.events("The skipped steps", axis, skips))
    return parts


def _tensors(comparison: Comparison) -> str:
    gaps, found = comparison.tensors, comparison.difference
    remark = f"at step {comparison.tensors_step}; distance as a share of the norm, largest first"
    if len(gaps) > _MOST_TENSORS:
        remark += f"; {_MOST_TENSORS} of {len(gaps):,}"
    shown = gaps[:_MOST_TENSORS]
    columns = {"Name": [escaped(g.name) + ("<small>noise</small>" if g.noise else "") for g in shown]}
    if any(gap.name != gap.name_in_b for gap in shown):
        columns["In B"] = [escaped(gap.name_in_b) for gap in shown]
    if any(gap.gradient is not None for gap in shown):
        columns["Gradient"] = [_bar(gap.gradient) for gap in shown]
    columns["Weight"] = [_bar(gap.weight) for gap in shown]
    rows = ["<tr>" + "".join(f"<th>{title}</th>" for title in columns) + "</tr>"]
    for gap, *cells in zip(shown, *columns.values(), strict=True):
        opening = '<tr class="first">' if found and found.tensor == gap.name else "<tr>"
        rows.append(opening + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    return f"{_heading('Tensors', remark)}<table>{''.join(rows)}</table>"


def _bar(share: float | None) -> str:
    """Show a relative distance with a bar whose length is logarithmic, from 1e-9 to 1."""
    if not share:
        return "" if share is None else "equal"
    if not math.isfinite(share):
        return "not finite"
    width = min(90, max(1, 10 * (9 + math.log10(share))))
    return f'{share:.1e}<span class="bar" style="width:{width:.0f}px"></span>'
