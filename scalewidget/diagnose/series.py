"""What the rules read of the history. Each read holds the run's lock only while it copies."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..data.history import Scope
from ..data.points import NO_STEP, Points, empty
from ..data.run_data import RunData

Series = tuple[NDArray[np.int64], NDArray[np.float64]]


class Layers:
    """A stretch of one metric, for each parameter and module."""

    def __init__(self, columns: dict[str, int], points: Points) -> None:
        self._columns, self._points = columns, points

    def steps(self) -> list[int]:
        steps = self._points.steps.max(axis=1, initial=NO_STEP)
        return [step for step in np.unique(steps).tolist() if step != NO_STEP]

    def at(self, step: int) -> dict[str, float]:
        points = self._points
        points = points.take((points.first <= step) & (step <= points.last))
        here = points.steps == step
        held = here.any(axis=0).tolist()
        if not any(held):
            return {}
        values = points.values[here.argmax(axis=0), np.arange(len(held))].tolist()
        return {name: values[i] for name, i in self._columns.items() if held[i]}

    def of(self, name: str, first: int = 0, last: float = np.inf) -> NDArray[np.float64]:
        if name not in self._columns:
            return np.zeros(0)
        steps = self._points.steps[:, self._columns[name]]
        return self._points.values[(steps >= max(first, 0)) & (steps <= last), self._columns[name]]


class Reader:
    def __init__(self, data: RunData) -> None:
        self._data = data

    def model(self, metric: str, since: int = 0) -> Series:
        columns, points = self._read(metric, "model", since)
        steps, values = points.series(0) if columns else (np.zeros(0, np.int64), np.zeros(0))
        return steps[steps >= since], values[steps >= since]

    def value(self, metric: str, step: int) -> float | None:
        steps, values = self.model(metric, step)
        return float(values[0]) if len(steps) and steps[0] == step else None

    def layers(self, metric: str, since: int = 0) -> Layers:
        return Layers(*self._read(metric, "layers", since))

    def gradient_metric(self) -> str:
        """Clipping hides a spike, so what backward left is preferred."""
        with self._data.lock:
            unclipped = ("grad_norm_unclipped", "model") in self._data.history.tables
        return "grad_norm_unclipped" if unclipped else "grad_norm"

    def _read(self, metric: str, scope: Scope, since: int) -> tuple[dict[str, int], Points]:
        with self._data.lock:
            table = self._data.history.tables.get((metric, scope))
            return ({}, empty()) if table is None else (dict(table.columns), table.read(since))
