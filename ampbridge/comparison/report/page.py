"""Comparisons as one HTML page that loads nothing and runs no script. All text is escaped by `_text`."""

import html
import math
from collections.abc import Sequence

import numpy as np

from ampbridge.comparison.exact import curves
from ampbridge.comparison.report import charts
from ampbridge.comparison.report.charts import Axis, Series
from ampbridge.comparison.report.verdict import verdict_lines
from ampbridge.comparison.result import Comparison
from ampbridge.spec.checks import printable

_MOST_TENSORS = 50
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2230; --soft: #5b6475; --line: #dde1e8; --paper: #fff;
  --a: #1f6fd0; --b: #d9730d; --good: #1a7f4b; --bad: #c5283d }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa3b4; --line: #333a47;
  --paper: #14171d; --a: #69a9f5; --b: #f2a04d; --good: #4cc38a; --bad: #f2707f } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 900px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin: 0 } h3 { font-size: 1rem; margin: 1.4rem 0 .2rem }
p { margin: .3rem 0 } ul, small { color: var(--soft) } small { font-weight: 400; margin-left: .5rem }
details { border-top: 1px solid var(--line); padding: .5rem 0 } summary { cursor: pointer }
.verdict { border-left: 4px solid var(--good); padding: .3rem 1rem; margin: 1rem 0 }
.verdict.differs { border-color: var(--bad) } summary.differs { color: var(--bad) }
.key { display: inline-block; width: 26px; border-top: 3px solid var(--a); margin: 0 .5rem .25rem 0 }
.key.b { border-top: 3px dashed var(--b) }
svg { width: 100%; display: block } svg text { fill: var(--soft); font-size: 12px } svg path { fill: none }
.grid { stroke: var(--line) } .axis { stroke: var(--soft) } .mark { stroke: var(--bad); stroke-dasharray: 3 3 }
svg path.beyond { fill: var(--soft); opacity: .13 }
.line { stroke-width: 2; stroke-linecap: round; stroke-linejoin: round } .event { stroke-width: 3 }
path.a { stroke: var(--a) } path.b { stroke: var(--b) } .line.b { stroke-dasharray: 5 6; stroke-width: 1.6 }
path.gap { stroke: var(--ink) } path.bound { stroke: var(--good); stroke-width: 1.2 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .6rem .2rem 0; border-bottom: 1px solid var(--line) }
td:has(.bar) { white-space: nowrap } tr.first { font-weight: 700; color: var(--bad) }
.bar { display: inline-block; height: .6rem; margin-left: .5rem; background: var(--soft) }
"""


def _text(text: object) -> str:
    return html.escape(printable(text))


def comparison_page(comparison: Comparison) -> str:
    """Render the page that `ampbridge compare --html` writes.

    Args:
        comparison: The comparison to show.

    Returns:
        An HTML document with the verdict, the charts and the tensors that are furthest apart.
    """
    return _document("ampbridge compare", _section(comparison))


def collection_page(title: str, lines: Sequence[str], comparisons: Sequence[tuple[str, Comparison]]) -> str:
    """Render several comparisons on one page. Those that match start collapsed.

    Args:
        title: The page's heading.
        lines: Paragraphs to put above the comparisons.
        comparisons: Each comparison, after its name.

    Returns:
        An HTML document.
    """
    parts = [f"<p>{_text(line)}</p>" for line in lines]
    for name, comparison in comparisons:
        opened = " open" if not comparison.matches or len(comparisons) == 1 else ""
        style, word = ("matches", "match") if comparison.matches else ("differs", "no match")
        summary = f'<summary class="{style}">{_text(name)}: {word}</summary>'
        parts.append(f"<details{opened}>{summary}{_section(comparison)}</details>")
    return _document(title, "\n".join(parts))


def _document(title: str, body: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{_text(title)}</h1>\n{body}\n</body></html>\n"
    )


def _section(comparison: Comparison) -> str:
    headline, *details = verdict_lines(comparison)
    parts = [f'<div class="verdict{"" if comparison.matches else " differs"}"><h2>{_text(headline)}</h2>']
    parts += [*(f"<p>{_text(line)}</p>" for line in details), "</div>"]
    for letter, curve in (("A", comparison.a), ("B", comparison.b)):
        key = f'<span class="key {letter.lower()}"></span><b>{letter}</b>'
        parts.append(f"<p>{key} {_text(curve.name)}<small>{len(curve.steps):,} steps</small></p>")
    if len(comparison.a.steps) and len(comparison.b.steps):
        parts += _charts(comparison)
    if comparison.tensors:
        parts.append(_tensors(comparison))
    if comparison.notes:
        parts += ["<h3>Notes</h3><ul>", *(f"<li>{_text(note)}</li>" for note in comparison.notes), "</ul>"]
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
    columns = {"Name": [_text(g.name) + ("<small>noise</small>" if g.noise else "") for g in shown]}
    if any(gap.name != gap.name_in_b for gap in shown):
        columns["In B"] = [_text(gap.name_in_b) for gap in shown]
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
