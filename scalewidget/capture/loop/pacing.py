"""Tells the budget what each step cost, and the run how tracking stands."""

from __future__ import annotations

import time

from .instrument import Context, Instrument
from .step import Step

_STATUS_SECONDS = 0.2


class Pacing(Instrument):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._ended_at = time.perf_counter()
        self._status_due = 0.0

    def step_ended(self, step: Step) -> None:
        started, self._ended_at = step.started or self._ended_at, time.perf_counter()
        budget, asynchronous = self.context.budget, not self.meter.marker().ready
        elapsed = self._ended_at - started
        step.seconds = budget.end_step(step.number, elapsed, step.recorded, asynchronous)
        if step.captured:
            budget.note_skipped(step.skipped)
        if step.captured or self._ended_at > self._status_due:
            self.report()

    def renumbering(self) -> None:
        self.context.budget.start_again()

    def report(self) -> None:
        self._status_due = self._ended_at + _STATUS_SECONDS
        data, budget = self.context.data, self.context.budget
        status = data.status.but(overhead=budget.overhead, interval=budget.interval)
        if status != data.status:
            data.add(status)
