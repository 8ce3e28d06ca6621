"""`weight_norm`: the weights after the update."""

from __future__ import annotations

from collections.abc import Iterator

from ...data.run_data import Record
from ..loop.instrument import Instrument
from ..loop.step import Step, Update, norm_records


class WeightNorms(Instrument):
    def after_update(self, step: Step, update: Update) -> None:
        step.results[self] = step.weights = self.meter.norms(update.parameters)

    def records(self, step: Step) -> Iterator[Record]:
        return norm_records(step.number, "weight_norm", step.layout, step.results[self].value)
