"""A live bqplot figure of one metric.

The figure's marks are made once: `marks[0]` holds the lines, `marks[1]` a dot for each point that
has no neighbour, and the rest flag values that the axis can't show. An update writes only their
data and labels, so whatever the user restyles stays.
"""

from __future__ import annotations

import difflib
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import bqplot
import numpy as np
from numpy.typing import NDArray

from ..data import points
from ..data.layout import ancestors
from ..data.metrics import METRICS, metric_named
from ..data.run_data import RunData

#: bqplot resends and redraws whole arrays, so both the lines and their points are limited.
MAX_LINES = 12
MAX_POINTS = 900

#: Label: marker, colour, and height as a share of the figure's.
_FLAGS = {
    "NaN": ("cross", "#d32f2f", 0.98),
    "inf": ("triangle-up", "#d32f2f", 0.98),
    "zero or less": ("triangle-down", "#888888", 0.02),
}

_Series = tuple[NDArray[np.int64], NDArray[np.float64]]


class NormChart:
    """A figure, and the means to bring it up to date from any thread."""

    def __init__(self, data: RunData, metric: str, names: Callable[[], Sequence[str]]) -> None:
        self._data = data
        self._metric = metric
        self._names = names
        self._lock = threading.Lock()
        self._drawn: object = None

        x = bqplot.LinearScale()
        y = bqplot.LogScale() if metric_named(metric).axis == "log" else bqplot.LinearScale()
        edge = {"x": x, "y": bqplot.LinearScale(min=0, max=1, allow_padding=False)}
        self._lines = bqplot.Lines(scales={"x": x, "y": y}, stroke_width=1.5, display_legend=True)
        self._dots = bqplot.Scatter(scales={"x": x, "y": y}, default_size=24)
        self._flags = [
            bqplot.Scatter(
                scales=edge, labels=[label], marker=marker, colors=[color], default_size=36
            )
            for label, (marker, color, _) in _FLAGS.items()
        ]
        self._flagged = [False] * len(_FLAGS)
        self._labels: list[str] = []
        # With no format, bqplot fails on a log axis that spans too little to hold a tick.
        self._axis = bqplot.Axis(scale=y, side="left", tick_format="~g")
        self._ticks: Any = None  # the last ticks chosen here; any others are the user's
        self.figure = bqplot.Figure(
            title=metric,
            marks=[self._lines, self._dots, *self._flags],
            axes=[bqplot.Axis(scale=x, label="step", tick_format="~r"), self._axis],
            fig_margin={"top": 44, "bottom": 44, "left": 72, "right": 24},
            legend_location="bottom-left",
            legend_style={"stroke-width": 0},
            layout={"height": "340px"},
        )
        self.refresh()

    def refresh(self) -> None:
        """Redraws, unless nothing has changed or the figure was closed."""
        if self.figure.comm is None:
            return
        with self._lock:
            log = isinstance(self._lines.scales["y"], bqplot.LogScale)
            with self._data.lock:
                names = list(self._names())
                tables = self._data.history.tables
                versions = [t.version for key, t in tables.items() if key[0] == self._metric]
                state = (names, versions, log, list(self._lines.colors))
                if state == self._drawn:
                    return
                series = [self._data.history.series(self._metric, name) for name in names]
            self._draw(names, [_bounded(*one) for one in series], log)
            self._drawn = state

    def _draw(self, names: list[str], series: list[_Series], log: bool) -> None:
        # Lines are padded with NaN, which bqplot leaves out. It would squeeze a width of 1 away.
        shape = (len(series), max(2, *(len(steps) for steps, _ in series)))
        x, values = np.full(shape, np.nan), np.full(shape, np.nan)
        for row, (steps, numbers) in enumerate(series):
            x[row, : len(steps)], values[row, : len(steps)] = steps, numbers
        held = ~np.isnan(x)
        flagged = [held & np.isnan(values), np.isinf(values), np.isfinite(values) & (values <= 0)]
        flagged[2] &= log
        shown = np.isfinite(values) & ~flagged[2]

        labels = [
            (name or "whole model") + ("" if row.any() or not held.any() else " (no data)")
            for name, row in zip(names, held, strict=True)
        ]
        changed: dict[str, Any] = {} if labels == self._labels else {"labels": labels}
        self._labels = labels
        _update(self._lines, x=x, y=np.where(shown, values, np.nan), **changed)
        if np.array_equal(self._axis.tick_values, self._ticks) and not self._axis.num_ticks:
            ticks = _log_ticks(values[shown]) if log and shown.any() else None
            self._axis.tick_values = self._ticks = ticks

        beside = np.pad(shown, ((0, 0), (1, 1)))
        alone = shown & ~beside[:, :-2] & ~beside[:, 2:]
        palette = self._lines.colors or bqplot.CATEGORY10
        colors = [palette[row % len(palette)] for row in np.nonzero(alone)[0]]
        _update(self._dots, x=x[alone], y=values[alone], colors=colors or palette)

        for i, (_, _, height) in enumerate(_FLAGS.values()):
            at = np.unique(x[flagged[i]])
            changed = {} if bool(len(at)) == self._flagged[i] else {"display_legend": bool(len(at))}
            self._flagged[i] = bool(len(at))
            _update(self._flags[i], x=at, y=np.full(len(at), height), **changed)


def norm_chart(
    data: RunData,
    metric: str,
    names: Sequence[str] | None,
    selection: Callable[[], str | None],
) -> NormChart:
    """A chart of `names`, or with None, of whatever `selection` gives at each refresh."""
    with data.lock:
        metrics = {*METRICS, *(metric for metric, _ in data.history.tables)}
        if metric not in metrics:
            advice = f"Use one of {', '.join(METRICS)}, or one that was already recorded."
            raise ValueError(f"Unknown metric {metric!r}. {_suggest(metric, metrics) or advice}")
        fixed = None if names is None else _checked(data, names)
    return NormChart(data, metric, lambda: fixed or [_followed(data, metric, selection())])


def _checked(data: RunData, names: Sequence[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError("names must be parameter names or module paths, as strings.")
    listed = list(dict.fromkeys(listed))
    if not 1 <= len(listed) <= MAX_LINES:
        raise ValueError(
            f"A chart takes 1 to {MAX_LINES} names, not {len(listed)}. Pass names=None to follow "
            "the selection, or see every layer at once in the Training view's heatmap."
        )
    layers = [table for (_, scope), table in data.history.tables.items() if scope == "layers"]
    known = {name for table in layers for name in table.columns}
    unseen: set[str] = set()  # modules that have not run, whose parameters no trace can list
    for trace in list(data.traces.values())[-1:]:
        known |= {*trace.modules, *(n.id for n in trace.nodes if n.kind == "parameter")}
        unseen = set(trace.modules) - {a for n in trace.nodes for a in ancestors(f"{n.module}.")}
    for name in listed:
        if name and known and name not in known and name.rpartition(".")[0] not in unseen:
            advice = 'Use a parameter name, a module path, or "" for the whole model.'
            raise ValueError(f"The model has no {name!r}. {_suggest(name, known) or advice}")
    return listed


def _suggest(word: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(word), known, 1)
    return f"Did you mean {close[0]!r}?" if close else ""


def _followed(data: RunData, metric: str, selected: str | None) -> str:
    """The selection, or the nearest module around it that has the metric."""
    table = data.history.tables.get((metric, "layers"))
    if table is None or not selected:
        return ""
    if selected not in table.columns and ":" in selected:  # an op stands for its module
        selected = selected.rpartition(":")[0]
    return next((name for name in (selected, *ancestors(selected)) if name in table.columns), "")


def _bounded(steps: NDArray[np.int64], values: NDArray[np.float64]) -> _Series:
    """At most `MAX_POINTS` real points, with the spikes and the newest among them."""
    if len(steps) <= MAX_POINTS:
        return steps, values
    rows = points.full(steps, values[:, None], np.ones((len(steps), 1), bool))
    thinned = points.thin(rows, points.span_for(rows, MAX_POINTS // 3 - 1))
    return points.join([thinned, rows.take(slice(-1, None))]).series(0)


def _log_ticks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A few round numbers across positive values. bqplot's own are too many, or none."""
    low, high = np.log10([values.min(), values.max()])
    if high - low >= 3:
        return 10 ** np.arange(np.ceil(low), np.floor(high) + 1, np.ceil((high - low) / 6))
    if high - low >= 1:
        ticks = np.outer(10 ** (np.floor(low) + np.arange(4)), [1, 2, 5]).ravel()
        return ticks[(ticks >= values.min()) & (ticks <= values.max())]
    spread = np.ptp(values) / 5
    if spread <= 1e-6 * values.max():
        return values[:1]
    step = next(
        s for s in 10 ** np.floor(np.log10(spread)) * np.array([1, 2, 5, 10]) if s >= spread
    )
    return step * np.arange(np.ceil(values.min() / step), np.floor(values.max() / step) + 1)


def _update(mark: bqplot.Mark, **traits: object) -> None:
    """Sets the traits in one message, so that the browser never pairs new x with old y."""
    with mark.hold_sync():
        for name, value in traits.items():
            setattr(mark, name, value)
