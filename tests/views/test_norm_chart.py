import math

import bqplot
import numpy as np
import pytest

from scalewidget.data.layout import Layout
from scalewidget.data.metrics import METRICS, Metric
from scalewidget.data.records import Restart, Scalar, Vector
from scalewidget.data.run_data import RunData
from scalewidget.data.trace import Node, Trace
from scalewidget.views.norm_chart import MAX_LINES, MAX_POINTS, norm_chart

from ..data.samples import ABSENT, vector

LAYOUT = Layout(("a.weight", "a.bias", "b.weight"))


def run_of(*rows):
    data = RunData()
    for row in rows:
        add(data, row)
    return data


def add(data, row):
    data.add(vector((data.last_step or 0) + 1, "grad_norm", LAYOUT, row))


def chart_of(data, names=None, metric="grad_norm"):
    return norm_chart(data, metric, names, lambda: None)


def test_a_chart_made_before_training_fills_in():
    data = RunData()
    chart = chart_of(data, ["a", "b.weight", ""])
    assert isinstance(chart.figure, bqplot.Figure)
    add(data, [3, 4, 12])
    add(data, [6, 8, 24])
    chart.refresh()
    lines = chart.figure.marks[0]
    assert lines.labels == ["a", "b.weight", "whole model"]
    assert lines.x.tolist() == [[1, 2]] * 3
    assert lines.y.tolist() == [[5, 10], [12, 24], [13, 26]]


@pytest.mark.parametrize(
    ("selected", "label", "value"),
    [
        ("a.bias", "a.bias", 4),
        ("a", "a", 5),
        ("b:linear#0", "b", 12),
        ("a.activation", "a", 5),
        ("(loss):nll_loss#0", "whole model", 13),
    ],
)
def test_it_follows_the_selection(selected, label, value):
    selection = [None]
    chart = norm_chart(run_of([3, 4, 12], [3, 4, 12]), "grad_norm", None, lambda: selection[0])
    lines = chart.figure.marks[0]
    assert lines.y.tolist() == [13, 13]
    selection[0] = selected
    chart.refresh()
    assert (lines.labels, lines.y.tolist()) == ([label], [value, value])


def test_styling_survives_updates():
    data = run_of([3, 4, 12])
    chart = chart_of(data)
    lines, dots = chart.figure.marks[:2]
    chart.figure.title, lines.colors, lines.labels, lines.stroke_width = "Mine", ["red"], ["g"], 4
    chart.refresh()
    assert (dots.y.tolist(), dots.colors) == ([13], ["red"])
    add(data, [6, 8, 24])
    chart.refresh()
    assert chart.figure.marks[0] is lines
    assert lines.y.tolist() == [13, 26]
    assert len(dots.x) == 0
    assert (chart.figure.title, lines.colors, lines.labels) == ("Mine", ["red"], ["g"])
    assert lines.stroke_width == 4


def test_values_that_would_blank_a_log_axis_are_masked_and_flagged():
    values = [1, 2, math.nan, math.inf, 0, 3]
    chart = chart_of(run_of(*([v, 1, 1] for v in values)), ["a.weight"])
    lines, dots, *flags = chart.figure.marks
    np.testing.assert_array_equal(lines.y, [1, 2, math.nan, math.nan, math.nan, 3])
    assert [flag.x.tolist() for flag in flags] == [[3], [4], [5]]
    assert all(flag.display_legend for flag in flags)
    assert dots.x.tolist() == [6]


@pytest.mark.parametrize(
    ("low", "high", "ticks"),
    [
        (400.05, 400.45, [400.1, 400.2, 400.3, 400.4]),
        (0.9, 30, [1, 2, 5, 10, 20]),
        (5e-4, 2, [1e-3, 1e-2, 1e-1, 1]),
        (7, 7, [7]),
    ],
)
def test_a_log_axis_gets_round_ticks_until_the_user_sets_some(low, high, ticks):
    data = run_of([low, 1, 1], [high, 1, 1])
    chart = chart_of(data, ["a.weight"])
    axis = chart.figure.axes[1]
    assert axis.tick_values.tolist() == pytest.approx(ticks)
    axis.tick_values = [3, 4]
    add(data, [1e9, 1, 1])
    chart.refresh()
    assert axis.tick_values.tolist() == [3, 4]


def test_a_linear_axis_draws_zero_and_negative_values():
    data = RunData()
    data.add(*(Scalar(step, "reward", 2.0 - step) for step in (1, 2, 3)))
    lines, _, *flags = chart_of(data, metric="reward").figure.marks
    assert lines.y.tolist() == [1, 0, -1]
    assert not any(len(flag.x) or flag.display_legend for flag in flags)


def test_a_gap_is_neither_shifted_nor_flagged():
    data = run_of([1, 1, ABSENT], [1, 1, 7], [1, 1, 8])
    lines, _, nans, *_ = chart_of(data, ["a.bias", "b"]).figure.marks
    assert (lines.x[1, :2].tolist(), lines.y[1, :2].tolist()) == ([2, 3], [7, 8])
    assert len(nans.x) == 0


def test_a_long_run_is_bounded_and_keeps_its_spike_its_nan_and_its_end():
    data = RunData()
    odd = {777: 1e6, 12_345: math.nan}
    data.add(*(Scalar(s, "loss", odd.get(s, 2 + math.sin(s))) for s in range(1, 50_001)))
    lines, _, nans, *_ = chart_of(data, metric="loss").figure.marks
    assert len(lines.x) <= MAX_POINTS
    assert (lines.x[np.nanargmax(lines.y)], np.nanmax(lines.y)) == (777, 1e6)
    assert nans.x.tolist() == [12_345]
    assert lines.x[-1] == 50_000


def test_nothing_is_read_when_nothing_changed_or_the_figure_is_closed(monkeypatch):
    data = run_of([3, 4, 12], [3, 4, 12])
    chart = chart_of(data)
    monkeypatch.setattr(data.history, "series", lambda *_: pytest.fail("read the history"))
    data.add(Scalar(1, "loss", 1.0))
    chart.refresh()
    chart.figure.close()
    add(data, [6, 8, 24])
    chart.refresh()
    assert chart.figure.marks[0].y.tolist() == [13, 13]


@pytest.mark.parametrize(
    ("metric", "names", "error", "message"),
    [
        ("gradnorm", None, ValueError, "Did you mean 'grad_norm'"),
        ("zzz", None, ValueError, "Use one of weight_norm"),
        ("grad_norm", ["a.wieght"], ValueError, "Did you mean 'a.weight'"),
        ("grad_norm", [], ValueError, "1 to 12 names, not 0"),
        ("grad_norm", [str(i) for i in range(MAX_LINES + 1)], ValueError, "heatmap"),
        ("grad_norm", [3], TypeError, "as strings"),
    ],
)
def test_bad_arguments_are_explained(metric, names, error, message):
    with pytest.raises(error, match=message):
        chart_of(run_of([3, 4, 12]), names, metric)


def test_before_training_names_are_checked_against_the_probe():
    data = RunData()
    node = Node("a.weight", "a", "parameter", "parameter", (1,), "float32")
    data.add(Trace(0, (node,), (None,), (None,), {"": "Net", "a": "Linear", "spare": "Linear"}))
    assert chart_of(data, "a.weight").figure.marks[0].labels == ["a.weight"]
    assert chart_of(data, ["spare.weight"]).figure.marks[0].labels == ["spare.weight"]
    for name in ("a.bias", "other"):
        with pytest.raises(ValueError, match="The model has no"):
            chart_of(data, [name])


def test_a_metric_from_outside_the_core_keeps_its_sign(monkeypatch):
    monkeypatch.setitem(METRICS, "skew", Metric("skew", "Skewness", "layers"))
    data = RunData()
    data.add(*(Vector(s, "skew", Layout(("a", "b")), np.array([-1.0, 2]) * s) for s in (1, 2)))
    figure = chart_of(data, metric="skew").figure
    lines = figure.marks[0]
    assert (figure.title, lines.labels) == ("Skewness", ["a", "b"])
    assert lines.y.tolist() == [[-1, -2], [2, 4]]
    assert figure.axes[0].tick_values.tolist() == [1, 2]
    assert figure.axes[1].tick_values.tolist() == [-2, 0, 2, 4]


def test_a_restart_is_marked_and_no_line_crosses_it():
    data = run_of(*([value, 1, 1] for value in (1, 2, 3, 4)))
    chart = chart_of(data, ["a.weight"])
    data.add(Restart(2))
    for value in (8, 9):
        add(data, [value, 1, 1])
    chart.refresh()
    lines, *_, restarts = chart.figure.marks
    np.testing.assert_array_equal(lines.y, [1, 2, math.nan, 8, 9])
    assert (restarts.labels, restarts.x[0]) == (["restart"], 2.5)
