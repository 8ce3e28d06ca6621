"""History against a plain dict of every point ever written."""

import math

import numpy as np
import pytest

from scalewidget.data import run_data, table
from scalewidget.data.history import History
from scalewidget.data.layout import Layout
from scalewidget.data.records import Scalar, Vector
from scalewidget.data.run_data import RunData
from scalewidget.data.trace import Trace

from .samples import ABSENT, vector


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(table, "RECENT_ROWS", (256, 256))


def points_of(history, metric, name=""):
    return dict(zip(*(part.tolist() for part in history.series(metric, name)), strict=True))


@pytest.mark.usefixtures("small")
def test_thinning_keeps_real_points_spikes_and_the_first_nan():
    values = np.random.default_rng(0).uniform(1, 2, (30_000, 2))
    values[1234, 0], values[777, 1], values[4000:4010, 0] = 50, 1e-3, np.nan
    history, layout = History(), Layout(("a.w", "a.b"))
    for step, row in enumerate(values):
        history.add_vector(Vector(step, "grad_norm", layout, row))
    truth = {"a.w": values[:, 0], "a.b": values[:, 1], "a": np.hypot(*values.T)}
    for name, written in (truth | {"": truth["a"]}).items():
        steps, kept = history.series("grad_norm", name)
        np.testing.assert_allclose(kept, written[steps], rtol=1e-14)
        assert len(steps) < 800
        assert list(steps[-256:]) == list(range(30_000 - 256, 30_000))
        assert {np.nanargmax(written), np.nanargmin(written)} <= set(steps)
    assert math.isnan(points_of(history, "grad_norm", "a")[4000])


@pytest.mark.usefixtures("small")
def test_a_later_value_replaces_an_earlier_one_at_any_age():
    history = History()
    for step in range(5000):
        history.add_scalar(Scalar(step, "x", 100.0 if step == 10 else 1.0))
    assert points_of(history, "x")[10] == 100
    for step, value in ((10, 7.0), (4990, 8.0), (4999, 9.0), (4999, 10.0)):
        history.add_scalar(Scalar(step, "x", value))
    kept = points_of(history, "x")
    assert (kept[10], kept[4990], kept[4999]) == (7, 8, 10)
    assert list(kept) == sorted(kept)


def test_modules_count_a_tied_weight_once_and_skip_what_is_absent():
    history = History()
    layout = Layout(("a.w", "b.bias", "c.w"), aliases=(("b.w", 0),))
    history.add_vector(vector(1, "grad_norm", layout, [3.0, 4.0, ABSENT]))
    history.add_vector(vector(2, "grad_norm", layout, [3e200, 4e200, ABSENT]))
    assert points_of(history, "grad_norm", "b") == pytest.approx({1: 5, 2: 5e200})
    assert points_of(history, "grad_norm") == pytest.approx({1: 5, 2: 5e200})
    assert points_of(history, "grad_norm", "c") == {}


def test_a_modules_ratio_needs_all_its_members():
    history, layout = History(), Layout(("a.w", "a.b", "c.w"))
    moved, sizes = [0.3, 0.4, ABSENT], np.array([6.0, 8.0, 1.0])
    history.add_vector(vector(1, "update_ratio", layout, moved, sizes))
    assert points_of(history, "update_ratio", "a") == pytest.approx({1: 0.05})
    assert points_of(history, "update_ratio") == {}


def test_traces_are_thinned_evenly_and_kept_ones_stay(monkeypatch):
    monkeypatch.setattr(run_data, "MAX_TRACES", 12)
    data = RunData()
    for step in range(1001):
        data.add(Trace(step, (), (), (), keep=step == 337))
    steps = list(data.traces)
    assert len(steps) == 12
    assert {0, 1, 337, 1000} <= set(steps)
    assert np.diff(steps).max() < 300
