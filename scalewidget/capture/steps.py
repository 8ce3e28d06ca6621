"""What is measured of one step, and the records that it makes once the numbers are in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.layout import Layout
from ..data.records import Mark, Scalar, Vector
from ..data.run_data import Record
from ..data.trace import Trace
from ..measure import Pending
from ..measure.norms import ABSENT

Norms = NDArray[np.float64]


class Scaled(NamedTuple):
    """A measurement that must be divided by a loss scale, if there is one."""

    measured: Pending
    scale: Pending[float] | None

    @property
    def ready(self) -> bool:
        return self.measured.ready and (self.scale is None or self.scale.ready)

    @property
    def number(self) -> float:
        value = self.measured.value
        return value if self.scale is None else value / (self.scale.value or math.nan)

    @property
    def norms(self) -> Norms:
        value = self.measured.value
        if self.scale is None:
            return value
        return np.where(value == ABSENT, ABSENT, value / (self.scale.value or math.nan))


class Step:
    """Each optimizer that shares the step adds to its lists."""

    def __init__(self, number: int, layout: Layout) -> None:
        self.number = number
        self.layout = layout
        #: The scalars that backward started from, and the losses that the model returned.
        self.backward_losses: list[Scaled] = []
        self.returned_losses: list[Pending[float]] = []
        self.sum_returned = False
        self.scale: Pending[float] | None = None
        self.unclipped: Scaled | None = None
        self.gradients: list[Scaled] = []
        self.weights: Pending[Norms] | None = None
        #: For each optimizer, the indices of its parameters and how far each moved.
        self.distances: list[tuple[list[int], Pending[Norms]]] = []
        #: For each parameter group, the indices of its parameters and its learning rate.
        self.rates: list[tuple[list[int], Pending[float]]] = []
        #: For each optimizer that a scaler steps, non-zero if the update was skipped.
        self.skips: list[Pending[float]] = []
        #: The ids of the optimizers that have finished.
        self.optimizers: set[int] = set()
        #: Whether it has a trace, and whether it bore the cost of one, kept or not.
        self.captured = self.recorded = False
        #: The clock at its first training pass.
        self.started = 0.0
        self.batch_size = 0

    @property
    def ready(self) -> bool:
        """Results become ready in the order asked for, and weights are measured last."""
        return (
            (self.weights is None or self.weights.ready)
            and all(g.ready for g in self.gradients)
            and all(loss.ready for loss in self.backward_losses)
        )

    @property
    def skipped(self) -> bool:
        return any(skip.value for skip in self.skips)

    @property
    def loss(self) -> float | None:
        if self.returned_losses:
            total = sum(loss.value for loss in self.returned_losses)
            return total if self.sum_returned else total / len(self.returned_losses)
        return self.backward_loss

    @property
    def backward_loss(self) -> float | None:
        return sum(loss.number for loss in self.backward_losses) if self.backward_losses else None

    @property
    def finite_loss(self) -> bool:
        return math.isfinite((self.loss or 0) + (self.backward_loss or 0))

    @property
    def finite(self) -> bool:
        """Whether the losses and the gradients that backward left are."""
        if not self.finite_loss:
            return False
        return self.unclipped is None or all_finite(self.unclipped.measured.value)

    def records(self, with_loss: bool) -> Iterator[Record]:
        n, layout = self.number, self.layout
        if with_loss and (loss := self.loss) is not None:
            yield Scalar(n, "loss", loss)
        if self.scale is not None:
            yield Scalar(n, "loss_scale", self.scale.value)
        if self.skips:
            yield Scalar(n, "skipped", float(self.skipped))
        if self.unclipped is not None:
            yield norms_record(n, "grad_norm_unclipped", layout, self.unclipped.norms)
        if self.gradients:
            yield norms_record(n, "grad_norm", layout, self._received())
        if self.weights is not None:
            yield norms_record(n, "weight_norm", layout, self.weights.value)
            if self.distances and not self.skipped:
                yield norms_record(n, "update_ratio", layout, self._moved(), self.weights.value)
        if self.rates:
            yield Scalar(n, "lr", self.rates[0][1].value)
        if len(self.rates) > 1:
            rates = np.zeros(len(layout.names))
            marks = np.full(len(layout.names), Mark.ABSENT, np.uint8)
            for indices, rate in self.rates:
                rates[indices], marks[indices] = rate.value, Mark.HELD
            yield Vector(n, "lr", layout, rates, marks=marks)

    def _received(self) -> Norms:
        norms = self.gradients[0].norms
        for other in self.gradients[1:]:
            norms = np.where(norms == ABSENT, other.norms, norms)
        return norms

    def _moved(self) -> Norms:
        assert self.weights is not None
        moved = np.where(self.weights.value == ABSENT, ABSENT, 0.0)
        for indices, distances in self.distances:
            moved[indices] = distances.value[indices]
        return moved


def norms_record(
    step: int, metric: str, layout: Layout, norms: Norms, over: Norms | None = None
) -> Vector:
    return Vector(step, metric, layout, norms, over, (norms == ABSENT).view(np.uint8))


def all_finite(norms: Norms) -> bool:
    # On every step, numpy's reductions cost more to start than this does to run.
    return math.isfinite(sum(norms.tolist())) or bool(np.isfinite(norms).all())


def trace_records(trace: Trace) -> list[Record]:
    """The trace, and for the history the root mean square of what each module returned."""
    scales = {
        path: math.nan if stats.nans else stats.rms if stats.finite else math.inf
        for path, index in trace.outputs.items()
        if (stats := trace.fwd[index]) is not None and stats.numel
    }
    layout, values = Layout(tuple(scales)), np.array(list(scales.values()))
    counts = np.array([s.finite for p in scales if (s := trace.fwd[trace.outputs[p]])], float)
    return [trace, Vector(trace.step, "activation_rms", layout, values, counts=counts)]
