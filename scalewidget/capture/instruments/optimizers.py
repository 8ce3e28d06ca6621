"""`lr`, `loss_scale` and `skipped`, and which optimizers there are."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import numpy as np
from torch.optim import Optimizer

from ...data.records import Mark, OptimizerInfo, Scalar, Vector
from ...data.run_data import Record
from ...measure import Pending
from ...measure.adapters.libraries import learning_rate
from ..loop.instrument import Context, Instrument
from ..loop.step import Step, Update


class Optimizers(Instrument):
    """A step's result is, for each parameter group, the indices of its parameters and its rate."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._known: dict[int, weakref.ref[Optimizer]] = {}
        self._names: dict[str, None] = {}
        self._eps: float | None = None
        self._held: set[str] = set()

    def gradients_received(self, step: Step, update: Update) -> None:
        rates = step.results.setdefault(self, [])
        for indices, group in update.groups:
            if (rate := learning_rate(group)) is not None:
                rates.append((indices, self.meter.scalar(rate)))
        if update.optimizer is None:
            return
        # A scaler leaves the skipping to a fused optimizer, and tells it whether to.
        if (found_inf := vars(update.optimizer).get("found_inf")) is not None:
            step.skips.append(self.meter.scalar(found_inf))
        elif step.scale is not None and not update.in_backward:
            step.skips.append(Pending(float(update.skipped)))

    def after_update(self, step: Step, update: Update) -> None:
        if (optimizer := update.optimizer) is None:
            return
        known = self._known.get(id(optimizer))
        if step.captured or known is None or known() is not optimizer:
            self._describe(step, update)
            self._known[id(optimizer)] = weakref.ref(optimizer)

    def reset(self, step: Step) -> None:
        step.results.pop(self, None)
        step.skips = []

    def records(self, step: Step) -> Iterator[Record]:
        if step.scale is not None:
            yield Scalar(step.number, "loss_scale", step.scale.value)
        if step.skips:
            yield Scalar(step.number, "skipped", float(step.skipped))
        if rates := step.results[self]:
            yield Scalar(step.number, "lr", rates[0][1].value)
        if len(rates) > 1:
            values = np.zeros(len(step.layout.names))
            marks = np.full(len(values), Mark.ABSENT, np.uint8)
            for indices, rate in rates:
                values[indices], marks[indices] = rate.value, Mark.HELD
            yield Vector(step.number, "lr", step.layout, values, marks=marks)

    def _describe(self, step: Step, update: Update) -> None:
        self._names[type(update.optimizer).__name__] = None
        for indices, group in update.groups:
            self._held.update(update.layout.names[i] for i in indices)
            if isinstance(eps := group.get("eps"), float):
                self._eps = eps if self._eps is None else min(self._eps, eps)
        named = zip(update.layout.names, update.parameters, strict=True)
        unheld = tuple(name for name, p in named if p.requires_grad and name not in self._held)
        self.context.add(OptimizerInfo(step.number, tuple(self._names), self._eps, unheld))
