"""A run's findings, kept up to date at a cost that depends only on what is new."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..data.finding import Finding
from ..data.records import Incident, OptimizerInfo
from ..data.run_data import RunData
from ..data.trace import Trace
from . import bad_steps, causes, no_gradient, optimizer
from .flow import Flow
from .reviews import Reviews
from .series import Reader
from .trends import Trends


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
        #: Findings that hold only while they are true, by topic, as they were first seen.
        self._standing: dict[str, Finding] = {}
        self._missing: tuple[object, tuple[Finding | None, ...]] = None, (None, None)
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
                    *self._standing_warnings(traces, optimizers, last_step),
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
        return causes.errors(self._reviews.faults(), incidents, self._updates)

    def _standing_warnings(
        self, traces: Mapping[int, Trace], optimizers: OptimizerInfo | None, last_step: int
    ) -> Iterator[tuple[str, Finding]]:
        if (since := self._trends.skipping_since) is not None:
            known = self._standing.get("non_finite")
            if known is None or known.id is None:
                fault = self._reviews.skipped_fault(since)
                self._standing["non_finite"] = bad_steps.skipping(since, fault)
        absent, zero = self._missing_gradients(traces, last_step)
        unheld = optimizers and no_gradient.unheld(optimizers, last_step)
        for topic, now in (
            ("absent_gradient", absent),
            ("zero_gradient", zero),
            ("unheld", unheld),
        ):
            known = self._standing.pop(topic, None)
            if now:
                same = known is not None and (known.id, known.module) == (now.id, now.module)
                self._standing[topic] = replace(now, step=known.step) if known and same else now
        yield from self._standing.items()

    def _missing_gradients(
        self, traces: Mapping[int, Trace], last_step: int
    ) -> tuple[Finding | None, ...]:
        trace = next((t for t in reversed(list(traces.values())) if t.roots), None)
        # As the run grows, the history is read again only once in a window of steps.
        key = (
            trace,
            last_step
            if last_step < no_gradient.RECENT_STEPS
            else -(last_step // no_gradient.RECENT_STEPS),
        )
        if trace is not None and key != self._missing[0]:
            flow, found = Flow(trace), (None, None)
            if names := no_gradient.suspects(flow):
                since = last_step - no_gradient.RECENT_STEPS
                recent = self._history.layers(self._history.gradient_metric(), since)
                found = no_gradient.missing(flow, names, recent)
            self._missing = key, found
        return self._missing[1]
