"""A diagnosis as one page: the verdict, and each layer's ranges beside the limits of the half type."""

import math
from collections.abc import Sequence

from ampbridge.diagnosis.layers import LayerRanges, Range
from ampbridge.diagnosis.quantization import Quantization
from ampbridge.diagnosis.verdicts import CODE, share
from ampbridge.files.pages import document, escaped
from ampbridge.spec.formats import FORMATS

_STYLE = """
body { max-width: 1300px } pre { white-space: pre-wrap; background: var(--line); padding: .5rem .8rem; margin: .5rem 0 }
.scroll { overflow-x: auto } table { min-width: 900px; font-size: 13px; table-layout: fixed }
@media (min-width: 950px) { .scroll { overflow-x: visible } }
thead th { position: sticky; top: 0; z-index: 1; background: var(--paper); vertical-align: bottom }
td { padding-top: .1rem; padding-bottom: .1rem }
tr.first td { background: color-mix(in srgb, var(--bad) 9%, transparent) }
col.name { width: 30% } col.chart { width: 17% } td small { display: inline-block }
 .figure { text-align: right; white-space: nowrap }
td.chart, th.chart { padding-left: 1rem } .bad { color: var(--bad) }
.track, .ticks { position: relative; height: 14px } .track i, .ticks i { position: absolute; font-style: normal }
.ticks i { transform: translateX(-50%); font-size: 11px; font-weight: 400; color: var(--soft); white-space: nowrap }
.track i { top: 3px; height: 8px; min-width: 3px; border-radius: 4px }
i.half { background: var(--a) } i.wide { background: var(--soft); opacity: .55 } i.beyond { background: var(--bad) }
.legend i { display: inline-block; width: 22px; height: 10px; margin: 0 .4rem 0 0 }
.legend span { margin-right: 1.2rem; white-space: nowrap }
:root { --under: color-mix(in srgb, var(--b) 38%, transparent); --faint: color-mix(in srgb, var(--b) 15%, transparent);
  --over: color-mix(in srgb, var(--bad) 20%, transparent) }
"""


class _Axis:
    """Magnitudes on a logarithmic axis that holds all the ranges, and the limits too if they are near."""

    def __init__(self, layers: Sequence[LayerRanges], dtype: str) -> None:
        number_format = FORMATS[dtype]
        self.largest, self.normal = number_format.largest, number_format.smallest_normal
        self.least = self.normal * 2 * number_format.unit_roundoff
        ranges = [r for row in layers for r in (row.outputs, row.gradients) if r and r.peak]
        ends = [*(r.peak for r in ranges), *(max(r.low, r.peak / 1e6) for r in ranges)]
        ends += [self.least, self.largest] if number_format.has_narrow_range else [1]
        self._first, self._last = math.floor(math.log10(min(ends))) - 1, math.ceil(math.log10(max(ends))) + 1

    def at(self, value: float) -> float:
        position = (math.log10(max(value, 1e-300)) - self._first) / (self._last - self._first)
        return round(100 * min(max(position, 0), 1), 1)

    def ticks(self) -> str:
        stride = math.ceil((self._last - self._first) / 5)
        powers = [power for power in range(self._first + 1, self._last) if power % stride == 0]
        labels = (f'<i style="left:{self.at(10.0**p)}%">{f"1e{p}" if p else 1}</i>' for p in powers)
        return f'<div class="ticks">{"".join(labels)}</div>'

    def style(self) -> str:
        least, normal, largest = map(self.at, (self.least, self.normal, self.largest))
        zones = f"var(--under) {least}%, var(--faint) 0 {normal}%, transparent 0 {largest}%, var(--over) 0"
        return f".track {{ background: linear-gradient(to right, {zones}) }}"


def render(
    verdict: Sequence[str],
    layers: Sequence[LayerRanges],
    at_fault: str | None,
    dtype: str,
    scale: float,
    is_healthy: bool,
    fp8: Sequence[Quantization] = (),
) -> str:
    axis, (headline, *details) = _Axis(layers, dtype), verdict
    parts = [f'<div class="verdict{"" if is_healthy else " differs"}"><h2>{escaped(headline)}</h2>']
    for line in details:
        parts.append(
            f"<pre>{escaped(line.strip())}</pre>" if line.startswith(CODE) else f"<p>{escaped(line)}</p>"
        )
    if any(row.layer == at_fault for row in layers):
        parts.append('<p><a href="#fault">Go to that layer</a></p>')
    parts += ["</div>", _legend(axis, dtype, scale), _table(axis, layers, at_fault)]
    parts += [_fp8_table(fp8)] if fp8 else []
    return document("ampbridge diagnosis", "\n".join(parts), _STYLE + axis.style())


def error_cells(row: Quantization) -> list[str]:
    return ["" if error is None else share(error) for error in (row.weight, row.output, row.gradients)]


def _fp8_table(errors: Sequence[Quantization]) -> str:
    head = "".join(f'<th class="figure">{title}</th>' for title in ("Weight", "Output", "Gradients"))
    rows = []
    for row in errors:
        cells = "".join(f'<td class="figure">{cell}</td>' for cell in error_cells(row))
        opening = '<tr class="first">' if row.is_far else "<tr>"
        rows.append(f"{opening}<td>{escaped(row.layer or '(model)')}</td>{cells}</tr>")
    return (
        "<h3>FP8<small>each layer's own error, as a share of the norm</small></h3>"
        f'<div class="scroll"><table><thead><tr><th>Layer</th>{head}</tr></thead>{"".join(rows)}</table></div>'
    )


def _legend(axis: _Axis, dtype: str, scale: float) -> str:
    keys = {
        'class="half"': f"a projection in {dtype}",
        'class="wide"': "another layer, which may be float32",
        'class="beyond"': "not finite",
    }
    zones = {
        'style="background:var(--under)"': f"vanishes below {axis.least:.1g}",
        'style="background:var(--faint)"': f"loses digits below {axis.normal:.1g}",
        'style="background:var(--over)"': f"overflows above {axis.largest:.5g}",
    }
    lines = (
        "".join(f"<span><i {k}></i>{text}</span> " for k, text in part.items()) for part in (keys, zones)
    )
    return (
        "<h3>Layers<small>in the order in which they return</small></h3>"
        "<p>Each bar spans the magnitudes in float32, from the first percentile to the largest. Gradients are those "
        f"of the layer's output and weights, times the loss scale of {scale:g}. <i>Off by</i> is the distance from "
        "float32 as a share of the norm.</p>" + "".join(f'<p class="legend">{line}</p>' for line in lines)
    )


def _table(axis: _Axis, layers: Sequence[LayerRanges], at_fault: str | None) -> str:
    figures = '<th class="figure">Largest</th><th class="figure">Off by</th>'
    head = "".join(
        f'<th class="chart">{title}{axis.ticks()}</th>{figures}' for title in ("Outputs", "Gradients")
    )
    rows = []
    for row in layers:
        opening = (
            '<tr class="first" id="fault" style="scroll-margin:30vh">' if row.layer == at_fault else "<tr>"
        )
        cells = "".join(_cells(axis, found, row.is_rounded) for found in (row.outputs, row.gradients))
        name = f"{escaped(row.layer or '(model)')}<small>{escaped(row.kind)}</small>"
        rows.append(f"{opening}<td>{name}</td>{cells}</tr>")
    columns = '<col class="name">' + '<col class="chart"><col><col>' * 2
    body = "\n".join(rows)
    return f'<div class="scroll"><table>{columns}<thead><tr><th>Layer</th>{head}</tr></thead>\n{body}</table></div>'


def _cells(axis: _Axis, found: Range | None, is_rounded: bool) -> str:
    if found is None:
        return "<td></td>" * 3
    left, style = axis.at(found.low), "beyond" if not found.is_finite else "half" if is_rounded else "wide"
    bar = f'<i class="{style}" style="left:{left}%;width:{axis.at(found.peak) - left:.1f}%"></i>' * (
        found.peak > 0
    )
    distance = "" if found.distance is None else share(found.distance)
    return (
        f'<td class="chart"><div class="track" title="{found.low:.3g} to {found.peak:.3g}">{bar}</div></td>'
        f'<td class="figure">{found.peak:.3g}</td>'
        + (
            f'<td class="figure">{distance}</td>'
            if found.is_finite
            else '<td class="figure bad">not finite</td>'
        )
    )
