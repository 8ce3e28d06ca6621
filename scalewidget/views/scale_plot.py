"""A trace as a matplotlib figure: a row per tensor, on a log₂ axis.

The figure is sized from its rows and labels, and styled artist by artist, so it is the same under
any theme and changes none. Marks of one kind are one collection, which keeps big models quick.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator, LogFormatterMathtext, NullLocator
from matplotlib.transforms import IdentityTransform, ScaledTranslation, Transform
from numpy.typing import NDArray

from ..data.stats import Stats
from ..data.trace import Node, Trace

COLORS = {"forward": "#1f74d0", "backward": "#e0700b"}
_TEXT, _MUTED, _GRID, _BAND, _ERROR = "#1f2328", "#656c76", "#e4e7eb", "#f4f6f8", "#cf222e"
_FONT = 7.5
#: In inches.
_ROW, _WIDTH, _TOP, _TITLE, _BOTTOM, _RIGHT = 0.165, 5.6, 0.78, 0.28, 0.3, 0.55
#: Rows left free above the first, for the names of the format limits.
_HEADROOM = 1.6
#: Whiskers stretch the axis by at most this many powers of two past the marks.
_REACH = 10
#: Past this, a value is a mask that holds a dtype's minimum, and doesn't stretch the axis.
_HUGE = 2.0**120


class Limit(NamedTuple):
    value: float
    label: str
    #: Of the wider format, so dashed rather than dotted.
    wide: bool


def draw(
    trace: Trace,
    metric: str,
    *,
    title: str,
    xlabel: str,
    limits: Sequence[Limit],
    arrows: bool,
    whiskers: bool,
    zeros: bool,
    xmin: float | None,
    xmax: float | None,
) -> Axes:
    sides = {"forward": trace.fwd, "backward": trace.bwd}
    sides = {name: side for name, side in sides.items() if any(side) or name == "forward"}
    values = {name: _column(side, metric) for name, side in sides.items()}
    ends = {
        name: np.stack([_column(side, "abs_min_nonzero"), _column(side, "abs_max")], axis=1)
        for name, side in sides.items()
        if whiskers
    }
    low, high = _span([*values.values()], [*ends.values()], limits, xmin, xmax)
    weights = np.array([node.kind == "parameter" for node in trace.nodes])

    ax = _axes(_labels(trace.nodes), title, xlabel, low, high)
    _bands(ax, trace.nodes)
    _limits(ax, [limit for limit in limits if low <= limit.value <= high])
    for name, side in sides.items():
        color, backward = COLORS[name], name == "backward"
        shown = values[name] if zeros else np.where(values[name] == 0, math.nan, values[name])
        if whiskers:
            _whiskers(ax, ends[name], (0.14 if backward else -0.14) * (len(sides) > 1), color)
        if arrows:
            ax.add_collection(_Arrows(trace.nodes, shown.clip(low, high), backward, color), False)
        _marks(ax, shown, weights, name)
        _faults(ax, side, backward, color)
    _legend(ax, list(sides), bool(weights.any()), whiskers)
    return ax


def _column(side: Sequence[Stats | None], name: str) -> NDArray[np.float64]:
    return np.array([math.nan if stats is None else getattr(stats, name) for stats in side], float)


def _span(
    marks: list[NDArray],
    ends: list[NDArray],
    limits: Sequence[Limit],
    xmin: float | None,
    xmax: float | None,
) -> tuple[float, float]:
    def exponents(arrays: list[NDArray]) -> NDArray:
        found = np.concatenate([[], *(array.ravel() for array in arrays)])
        return np.log2(found[(found > 0) & (found < _HUGE)])

    core = exponents(marks)
    core = core if len(core) else np.zeros(1)
    reach = exponents(ends).clip(core.min() - _REACH, core.max() + _REACH)
    lines = np.log2([limit.value for limit in limits])
    every = np.concatenate([core, reach, lines - 6, lines + 3])
    low, high = 2.0 ** max(every.min() - 1, -1022), 2.0 ** (every.max() + 1)
    if xmin is not None:
        low, high = xmin, max(high, 4 * xmin)
    if xmax is not None:
        low, high = low if low < xmax else xmax / 4, xmax
    return low, high


def _labels(nodes: Sequence[Node]) -> list[str]:
    """Ids, with an op's number only where its module shows several of that op."""
    repeats = Counter((node.module, node.op) for node in nodes)

    def label(node: Node) -> str:
        if not node.id.startswith(f"{node.module}:"):
            return node.id
        op = node.op if repeats[node.module, node.op] == 1 else node.id[len(node.module) + 1 :]
        return " · ".join(filter(None, (node.module, node.label or op)))

    return [text if len(text) <= 100 else f"…{text[-99:]}" for text in map(label, nodes)]


def _axes(labels: list[str], title: str, xlabel: str, low: float, high: float) -> Axes:
    font = FontProperties(size=_FONT)
    longest = sorted(labels, key=len)[-20:]
    points = max(text_to_path.get_text_width_height_descent(t, font, False)[0] for t in longest)
    left, top = 1.06 * points / 72 + 0.25, _TOP + _TITLE * len(title.splitlines())
    inner = _ROW * (len(labels) + _HEADROOM + 0.5)
    width, height = left + _WIDTH + _RIGHT, top + inner + _BOTTOM
    figure = plt.figure(figsize=(width, height), facecolor="white", layout="none")
    box = left / width, _BOTTOM / height, _WIDTH / width, inner / height
    ax = figure.add_axes(box, facecolor="white", axisbelow=True)

    ax.set_xscale("log", base=2)
    ax.set(xlim=(low, high), ylim=(len(labels), -0.5 - _HEADROOM))
    first, last = math.log2(low), math.log2(high)
    stride = 2 ** max(0, math.ceil(math.log2((last - first) / 16)))
    powers = range(math.ceil(first / stride) * stride, math.floor(last) + 1, stride)
    ax.xaxis.set_major_locator(FixedLocator([2.0**power for power in powers]))
    ax.xaxis.set_major_formatter(LogFormatterMathtext(base=2))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_ticks_position("top")
    ax.xaxis.set_label_position("top")
    ax.set_xlabel(xlabel, color=_TEXT, size=_FONT + 1.5)
    ax.tick_params(color=_MUTED, labelcolor=_TEXT, width=0.6, direction="out")
    ax.tick_params("x", labelsize=_FONT + 1, length=3, pad=2, labelbottom=len(labels) > 30)
    ax.tick_params("y", labelsize=_FONT, length=0, pad=5)
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.grid(True, axis="y", color=_GRID, linewidth=0.4, linestyle="-")
    ax.grid(False, axis="x")
    for spine in ax.spines.values():
        spine.set(visible=True, color=_MUTED, linewidth=0.6)
    if title:
        ax.set_title(title, y=1, pad=_TOP * 72 + 2, color=_TEXT, size=11, weight="bold")
    return ax


def _bands(ax: Axes, nodes: Sequence[Node]) -> None:
    """Shades every other numbered block, such as `h.0`, `h.2`, …"""
    matches = (re.match(r"(.*?\.)??\d+(?=\.|$)", node.module) for node in nodes)
    blocks = [found and found[0] for found in matches]
    row, shaded = -0.5, False
    for block, members in groupby(blocks):
        rows = len(list(members))
        shaded = block is not None and not shaded
        if shaded and rows < len(nodes):
            ax.axhspan(row, row + rows, color=_BAND, linewidth=0, zorder=0)
        row += rows


def _limits(ax: Axes, limits: Sequence[Limit]) -> None:
    """The wider format's names face outwards and the other's inwards, where there is room."""
    for value, label, wide in limits:
        ax.axvline(value, color=_MUTED, linewidth=0.7, dashes=(4, 2) if wide else (1, 2), zorder=1)
        place = ax.transLimits.transform((math.log2(value), 0))[0]
        rightwards = place < 0.11 or (place < 0.95 and wide == (value > 1))
        ax.text(
            value,
            1,
            label,
            transform=_shifted(ax, ax.get_xaxis_transform(), 2.5 if rightwards else -2.5, -3),
            ha="left" if rightwards else "right",
            va="top",
            size=_FONT - 1.5,
            color=_MUTED,
            linespacing=1.05,
            clip_on=True,
        )


def _whiskers(ax: Axes, ends: NDArray, shift: float, color: str) -> None:
    """An end beyond the axis has no cap."""
    rows = np.flatnonzero(ends[:, 0] < ends[:, 1])
    low, high = ax.get_xlim()
    x, y = ends[rows], np.repeat(rows + shift, 2).reshape(-1, 2)
    faint = to_rgba(color, 0.35)
    lines = np.stack([x.clip(low, high), y], axis=2)
    ax.add_collection(LineCollection(list(lines), color=faint, lw=0.8, gid="whiskers"), False)
    capped = (x >= low) & (x <= high)
    ax.scatter(x[capped], y[capped], 12, marker="|", color=faint, linewidths=0.8)


def _marks(ax: Axes, values: NDArray, weights: NDArray, name: str) -> None:
    low, high = ax.get_xlim()
    inside = (values >= low) & (values <= high)
    kinds = {
        "tensors": (inside & ~weights, "o", 20),
        "weights": (inside & weights, "v", 34),
        "below": ((values > 0) & (values < low), "<", 30),
        "above": (values > high, ">", 30),
    }
    style: dict[str, Any] = {"color": COLORS[name], "zorder": 4, "clip_on": False}
    for kind, (chosen, marker, size) in kinds.items():
        if chosen.any():
            at = values[chosen].clip(low, high), np.flatnonzero(chosen)
            gid = f"{name} {kind}"
            ax.scatter(*at, size, marker=marker, edgecolors="white", lw=0.4, gid=gid, **style)
    beside = _shifted(ax, ax.transData, 5 if name == "forward" else 11, 0)
    for row in np.flatnonzero(values == 0).tolist():
        ax.text(low, row, "0", size=_FONT, ha="center", va="center", transform=beside, **style)


def _faults(ax: Axes, side: Sequence[Stats | None], backward: bool, color: str) -> None:
    """Names NaNs and infinities in the right margin. Marks cover the finite values only."""
    margin = _shifted(ax, ax.get_yaxis_transform(), 22 if backward else 4, 0)
    for row, stats in enumerate(side):
        if stats is not None and stats.finite < stats.numel:
            text = "NaN" if stats.nans else "inf"
            box = {"boxstyle": "round,pad=0.15", "fc": "none", "ec": _ERROR, "lw": 0.6}
            style: dict[str, Any] = {"size": _FONT - 1.5, "bbox": box if stats.nans else None}
            ax.text(1, row, text, color=color, va="center", transform=margin, **style)


def _legend(ax: Axes, sides: list[str], weights: bool, whiskers: bool) -> None:
    keys = {
        f"{name} pass": Line2D([], [], color=COLORS[name], marker="o", ms=4, ls="")
        for name in sides
    }
    if weights:
        keys["weight"] = Line2D([], [], color=_MUTED, marker="v", ms=5, ls="")
    if whiskers:
        keys["smallest to largest non-zero |x|"] = Line2D([], [], color=_MUTED, lw=0.8, alpha=0.6)
    ax.legend(
        list(keys.values()),
        list(keys),
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        bbox_transform=_shifted(ax, ax.transAxes, 0, 32),
        ncols=len(keys),
        frameon=False,
        fontsize=_FONT + 0.5,
        labelcolor=_TEXT,
        handlelength=1.4,
        handletextpad=0.4,
        columnspacing=1.4,
    )


def _shifted(ax: Axes, base: Transform, right: float, up: float) -> Transform:
    """By a distance in points."""
    return base + ScaledTranslation(right / 72, up / 72, ax.figure.dpi_scale_trans)


class _Arrows(LineCollection):
    """Open-headed arrows that stop short of their marks, laid out in pixels at each draw."""

    def __init__(self, nodes: Sequence[Node], x: NDArray, backward: bool, color: str) -> None:
        links = [(p, row) for row, node in enumerate(nodes) for p in node.producers]
        rows = np.array(links, int).reshape(-1, 2)[:, :: -1 if backward else 1]
        rows = rows[np.isfinite(x[rows]).all(axis=1)]
        #: [arrow, tail or head, x or y]
        self.ends = np.stack([x[rows], rows], axis=2)
        # Long arrows, such as a residual's, fade so as not to hide the rows that they cross.
        alphas = np.interp(abs(rows[:, 1] - rows[:, 0]), [2, 12, 60], [0.6, 0.3, 0.1])
        colors = [to_rgba(color, alpha) for alpha in alphas] or color
        gid = "backward arrows" if backward else "forward arrows"
        super().__init__(
            [], colors=colors, lw=0.6, transform=IdentityTransform(), gid=gid, zorder=3
        )

    def draw(self, renderer: Any) -> None:
        if self.axes is None or not len(self.ends):
            return
        point = renderer.points_to_pixels(1)
        tail, head = (self.axes.transData.transform(self.ends[:, end]) for end in (0, 1))
        along = (head - tail) / np.linalg.norm(head - tail, axis=1, keepdims=True) * point
        across = along[:, ::-1] * [1, -1]
        tail, head = tail + 3 * along, head - 3 * along
        barbs = head - 2.8 * along + 1.3 * across, head - 2.8 * along - 1.3 * across
        self.set_segments(list(np.stack([tail, head, barbs[0], head, barbs[1]], axis=1)))
        super().draw(renderer)
