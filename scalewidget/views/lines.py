"""A metric's series made ready to draw, for the charts that Python draws itself."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ..data import points
from ..data.run_data import RunData

Series = tuple[NDArray[np.int64], NDArray[np.float64]]


def bounded(series: Series, limit: int) -> Series:
    """At most `limit` real points, with the spikes and the newest among them."""
    steps, values = series
    if len(steps) <= limit:
        return series
    rows = points.full(steps, values[:, None], np.ones((len(steps), 1), bool))
    thinned = points.thin(rows, points.span_for(rows, limit // 3 - 1))
    return points.join([thinned, rows.take(slice(-1, None))]).series(0)


def broken(series: Series, data: RunData) -> NDArray[np.float64]:
    """Rows of steps and of values, with a point of NaNs wherever a line must not be drawn.

    That is at each restart, and after the probe, whose batch was not one of training's.
    """
    rows = np.array(series, float)[:, series[0] >= first_drawn(data)]
    probe = [1] * any(trace.origin == "probe" for trace in data.traces.values())
    at = np.unique(np.searchsorted(rows[0], [*probe, *restart_steps(data)]))
    return np.insert(rows, at[(at > 0) & (at < rows.shape[1])], np.nan, axis=1)


def first_drawn(data: RunData) -> int:
    """Where the step axis starts. The probe is left out if training starts later than step 1."""
    late = 1 < data.first_trained < math.inf
    return int(data.first_trained) if late else data.first_step or 0


def restart_steps(data: RunData) -> list[int]:
    """The first step of each job that went on with the run."""
    return [step + 1 for step in data.restarts]
