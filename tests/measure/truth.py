"""Expected values, from float64 NumPy and exact rationals. Nothing here uses the product."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

#: Two steps of float64's subnormals: no result can be closer than that.
GRAIN = 1e-323

#: A norm that is missing, as an item of `Norms`.
ABSENT = None


def as_float64(tensor):
    return tensor.detach().cpu().double().resolve_neg().flatten().clone().numpy()


def _root(fraction):
    shift = (fraction.numerator.bit_length() - fraction.denominator.bit_length()) // 2
    return math.sqrt(fraction / Fraction(4) ** shift) * 2.0 ** (shift // 2) * 2.0 ** -(-shift // 2)


def _exact_moments(x):
    values = [Fraction(value) for value in x.tolist()]
    n = len(values)
    mean = sum(values) / n
    squares = sum(value * value for value in values) / n
    return float(mean), float(sum(map(abs, values)) / n), _root(squares - mean**2), _root(squares)


def moments(x):
    """Mean, mean of abs, standard deviation with divisor n, and root mean square."""
    if len(x) <= 64:
        return _exact_moments(x)
    power = int(np.frexp(np.abs(x).max())[1])
    y = np.ldexp(x, -power)
    found = y.mean(), np.abs(y).mean(), (y - np.median(y)).std(), np.sqrt(np.mean(y * y))
    return tuple(np.ldexp(found, power).tolist())


def true_norm(x):
    if not np.isfinite(x).all():
        return math.nan if np.isnan(x).any() else math.inf
    return math.hypot(*x.tolist())


def close_to(expected):
    if isinstance(expected, list):
        return [item if item is ABSENT else close_to(item) for item in expected]
    return pytest.approx(expected, rel=1e-5, abs=GRAIN, nan_ok=True)


def assert_stats(stats, values):
    """`values` is a float64 array of all the elements."""
    x = values[np.isfinite(values)]
    nonzero = np.abs(x[x != 0])
    assert (stats.numel, stats.zeros, stats.nans, stats.infs) == (
        len(values),
        len(x) - len(nonzero),
        np.isnan(values).sum(),
        np.isinf(values).sum(),
    )
    bins = dict(enumerate(stats.exp_counts.tolist(), stats.exp_low))
    assert +Counter(bins) == Counter((np.frexp(nonzero)[1] - 1).tolist())
    if len(nonzero):
        assert stats.exp_counts[[0, -1]].all()
        assert stats.abs_min_nonzero == nonzero.min()
    else:
        assert not bins
        assert math.isnan(stats.abs_min_nonzero)
    if not len(x):
        assert np.isnan([stats.mean, stats.mean_abs, stats.spread, stats.min, stats.max]).all()
        return
    mean, mean_abs, spread, rms = moments(x)
    assert (stats.min, stats.max) == (x.min(), x.max())
    assert abs(stats.mean - mean) <= 1e-5 * mean_abs + GRAIN
    assert stats.mean_abs == close_to(mean_abs)
    assert stats.spread == close_to(spread)
    assert stats.rms == close_to(rms)
    if x.min() == x.max():
        assert stats.spread == 0
