"""A run's findings, kept up to date at a cost that depends only on what is new."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from ..data.finding import Finding
from ..data.records import Incident, OptimizerInfo
from ..data.run_data import RunData
from ..data.trace import Trace
from . import bad_steps, causes, optimizer
from .flow import Flow
from .reviews import Reviews
from .series import Reader
from .trends import Trends
from .untrained import Untrained


class Diagnosis:
    """Any thread may ask, as long as it does not hold the run's lock."""

    def __init__(self, data: RunData) -> None:
        self._data = data
        self._lock = threading.RLock()
        self._history = Reader(data)
        self._reviews = Reviews()
        self._trends = Trends(self._history)
        self._updates: dict[int, Finding | None] = {}
        self._settled: set[int] = set()
        self._skips: Finding | None = None
        self._untrained = Untrained(self._history)
        self._seen: object = None
        self._findings: list[Finding] = []

    def findings(self) -> list[Finding]:
        data = self._data
        with self._lock:
            with data.lock:
                versions = {key: table.version for key, table in data.history.tables.items()}
                traces, incidents = dict(data.traces), dict(data.incidents)
                optimizers, last_step = data.optimizers, data.last_step or 0
            state = versions, traces, incidents, optimizers
            if state != self._seen:
                scaled = ("loss_scale", "model") in versions
                self._reviews.update(traces, scaled)
                self._trends.look_for_spikes(self._history.gradient_metric())
                self._trends.look_at_updates(traces, self._reviews.from_zero)
                if scaled:
                    self._trends.look_for_skips()
                errors = self._errors(traces, incidents, optimizers, last_step)
                if not errors and not scaled and self._trends.bad_loss:
                    errors = [self._trends.bad_loss]
                warnings = [
                    *self._reviews.warnings(),
                    *self._trends.warnings(),
                    *self._untrained.warnings(traces, optimizers, last_step),
                    *(("non_finite", finding) for finding in self._skipping()),
                ]
                self._findings, self._seen = causes.ranked(errors, warnings), state
            return self._findings

    def _errors(
        self,
        traces: Mapping[int, Trace],
        incidents: Mapping[int, Incident],
        optimizers: OptimizerInfo | None,
        last_step: int,
    ) -> list[Finding]:
        for step, incident in incidents.items():
            if incident.outcome == "update" and step not in self._settled:
                earlier = [trace for at, trace in traces.items() if at <= step]
                flow = Flow(earlier[-1]) if earlier else None
                self._updates[step] = optimizer.finding(step, self._history, optimizers, flow)
                if last_step > step:  # until then, the optimizer may still be being described
                    self._settled.add(step)
        errors = causes.errors(self._reviews.faults(), incidents, self._updates)
        return causes.on_rank(errors, self._data.placement)

    def _skipping(self) -> list[Finding]:
        since = self._trends.skipping_since
        if since is not None and (self._skips is None or self._skips.id is None):
            self._skips = bad_steps.skipping(since, self._reviews.skipped_fault(since))
        return [self._skips] if self._skips else []
