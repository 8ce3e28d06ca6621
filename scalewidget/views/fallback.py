"""What a notebook shows where the widget cannot run: a static summary with no script.

Styles are inline and plain, since viewers of untrusted notebooks strip everything else.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from ..data.finding import Finding, when
from ..data.layout import ancestors
from ..data.run_data import RunData
from ..data.stats import Stats
from ..data.trace import Trace

MAX_ROWS = 32
MAX_FINDINGS = 8
#: Bars span these powers of two.
_LOW, _HIGH = -32, 16
_BAR_PIXELS = 240
_COLOURS = ("#1f74d0", "#e0700b")
_CELL = "padding:1px 8px;text-align:left"


def summary_line(data: RunData) -> str:
    with data.lock:
        info, step = data.info, data.last_step
        _, losses = data.history.series("loss")
    facts = [info.name or "scalewidget", f"{info.parameters:,} params", *info.dtypes, *info.devices]
    if step is not None:
        facts.append(f"step {step}")
    if len(losses):
        facts.append(f"loss {losses[-1]:.4g}")
    return " · ".join(facts)


def fallback_html(
    data: RunData,
    findings: Sequence[Finding] = (),
    advice: str = "Run the cell for the interactive view.",
) -> str:
    with data.lock:
        trace = next(reversed(data.traces.values()), None)
        notes = [*data.notices.values(), *(trace.notices if trace else ())]
    notes.append(f"A static summary. {advice}")
    return (
        f'<div class="scalewidget-summary"><p><b>{escape(summary_line(data))}</b></p>'
        + "".join(map(_finding, findings[:MAX_FINDINGS]))
        + (_table(trace) if trace else "<p>No forward pass had been captured yet.</p>")
        + "".join(f"<p><small>{escape(note)}</small></p>" for note in notes)
        + "</div>"
    )


def _finding(finding: Finding) -> str:
    head = ", ".join([finding.severity.title(), *when(finding)])
    return f"<p><b>{head}:</b> {escape(finding.message)}</p>"


def _rows(trace: Trace) -> dict[str, int]:
    """Node indices by name: the outputs of the deepest level of modules that fits, else ops."""
    depths = {path: len(list(ancestors(path))) for path in trace.outputs if path}
    best: list[str] = []
    for limit in sorted(set(depths.values())):
        within = [path for path, depth in depths.items() if depth <= limit]
        parents = {parent for path in within for parent in ancestors(path)}
        level = [path for path in within if path not in parents]
        if len(level) > MAX_ROWS and len(best) > MAX_ROWS // 4:
            break
        best = level
    if not best:
        return {node.id: i for i, node in enumerate(trace.nodes) if not node.view}
    return {path: trace.outputs[path] for path in sorted(best, key=trace.outputs.__getitem__)}


def _table(trace: Trace) -> str:
    rows = list(_rows(trace).items())
    head = (f"output at step {trace.step}", "mean |x|, log₂ scale", "forward", "backward")
    lines = ["".join(f'<th style="{_CELL}">{text}</th>' for text in head)]
    for name, index in rows[:MAX_ROWS]:
        both = (trace.fwd[index], trace.bwd[index])
        cells = (escape(name), "".join(map(_bar, both, _COLOURS)), *map(_value, both))
        lines.append("".join(f'<td style="{_CELL}">{cell}</td>' for cell in cells))
    if len(rows) > MAX_ROWS:
        lines.append(f'<td colspan="4" style="{_CELL}">and {len(rows) - MAX_ROWS:,} more</td>')
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _bar(stats: Stats | None, colour: str) -> str:
    pixels = 0
    if stats and stats.mean_abs > 0:
        share = (math.log2(stats.mean_abs) - _LOW) / (_HIGH - _LOW)
        pixels = max(round(min(share, 1) * _BAR_PIXELS), 1)
    return f'<div style="width:{pixels}px;height:6px;margin:1px;background-color:{colour}"></div>'


def _value(stats: Stats | None) -> str:
    if stats is None:
        return "–"
    faults = [f"{n:,} {name}" for n, name in ((stats.nans, "NaN"), (stats.infs, "inf")) if n]
    finite = [f"{stats.mean_abs:.3g}"] if stats.finite else []
    return ", ".join(finite + faults) or "empty"
