"""Merged statistics equal those of all the values together, however they were split."""

import math
from collections import Counter

import numpy as np
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from scalewidget.data.stats import Stats, merge
from tests.measure.truth import assert_stats, close_to, moments

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
parts_of_values = st.lists(st.lists(st.floats(), max_size=8), max_size=6)
BIGGEST = float(np.finfo(np.float64).max)


def exact(values):
    finite = [value for value in values if math.isfinite(value)]
    nans = sum(map(math.isnan, values))
    counts = len(values), finite.count(0), nans, len(values) - len(finite) - nans
    if not finite:
        return Stats(*counts)
    mean, mean_abs, spread, _ = moments(np.array(finite))
    sizes = [abs(value) for value in finite if value]
    bins = Counter(math.frexp(size)[1] - 1 for size in sizes)
    low = min(bins, default=0)
    histogram = np.array([bins[e] for e in range(low, max(bins, default=-1) + 1)], np.int64)
    extremes = min(finite), max(finite), min(sizes, default=math.nan)
    return Stats(*counts, mean, mean_abs, spread, *extremes, low, histogram)


def together(parts):
    return np.array([value for part in parts for value in part], np.float64)


@quick
@given(parts_of_values)
@example([[BIGGEST, -BIGGEST], [BIGGEST], [-BIGGEST]])
@example([[0.1], [0.1, 0.1], [0.1] * 7])
@example([[1.0], [1.0], [1.0 + 2**-52]])
@example([[0.1] * 3, [math.nextafter(0.1, 1)] * 4, []])
def test_merging_parts(parts):
    whole, pieces = exact(together(parts).tolist()), [exact(part) for part in parts]
    means_are_exact = not any(piece.spread > 0 for piece in pieces)
    assume(means_are_exact or whole.spread > 1e-11 * whole.abs_mean)
    assert_stats(merge(pieces), together(parts))


@quick
@given(st.lists(st.lists(st.floats(width=32), max_size=8), max_size=6), st.integers(0, 6))
def test_merging_merges_in_any_order(parts, cut):
    halves = merge(map(exact, parts[cut:])), merge(map(exact, reversed(parts[:cut])))
    assert_stats(merge(halves), together(parts))


def test_many_parts_with_a_large_mean():
    values = 100 + 1e-3 * np.random.default_rng(0).standard_normal((500, 4))
    running = Stats()
    for part in values.tolist():
        running = merge([running, exact(part)])
    assert_stats(running, values.ravel())
    assert running.std == close_to(values.std(ddof=1))


@quick
@given(st.lists(st.floats(width=32), max_size=8), st.integers(-40, 40))
def test_dividing_by_a_power_of_two(values, power):
    assert_stats(exact(values).divided_by(2.0**power), np.array(values, np.float64) / 2.0**power)


def test_derived_statistics():
    stats = exact([-4.0, 0.0, 1.0, math.nan, math.inf])
    assert (stats.finite, stats.abs_min, stats.abs_max, stats.abs_mean) == (3, 0, 4, 1)
    assert stats.std == close_to(math.sqrt(7))
    assert exact([-4.0, 1.0]).abs_min == 1
    assert math.isnan(exact([3.0]).std)
