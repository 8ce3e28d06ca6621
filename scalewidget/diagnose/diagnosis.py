"""A run's findings, kept up to date at a cost that depends only on what is new."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..data.finding import Finding
from ..data.records import Incident, OptimizerInfo
from ..data.run_data import RunData
from ..data.trace import Trace
from .causes import ranked
from .flow import Flow
from .registry import RULES
from .reviews import Reviews
from .rule import Evidence, RunRule
from .series import Reader


class Diagnosis:
    """Any thread may ask, as long as it does not hold the run's lock."""

    def __init__(self, data: RunData) -> None:
        self._data = data
        self._lock = threading.RLock()
        self._forget()

    def _forget(self) -> None:
        """Steps that give way to a restart take their findings with them."""
        data = self._data
        self._history = Reader(data)
        self._reviews = Reviews()
        #: By rule, since each has its own place in the history.
        self._readers: dict[str, Reader] = defaultdict(lambda: Reader(data))
        self._memories: dict[type, Any] = {}
        self._flows: dict[int, Flow] = {}
        self._found: dict[str, list[Finding]] = {}
        self._seen: object = None
        self._findings: list[Finding] = []
        self._cuts = data.cuts

    def findings(self) -> list[Finding]:
        data = self._data
        with self._lock:
            with data.lock:
                if data.cuts != self._cuts:
                    self._forget()
                versions = {key: table.version for key, table in data.history.tables.items()}
                traces, incidents = dict(data.traces), dict(data.incidents)
                optimizers, last_step = data.optimizers, data.last_step or 0
            state = versions, traces, incidents, optimizers
            if state != self._seen:
                self._findings = ranked(self._run_rules(traces, incidents, optimizers, last_step))
                self._seen = state
            return self._findings

    def _run_rules(
        self,
        traces: Mapping[int, Trace],
        incidents: Mapping[int, Incident],
        optimizers: OptimizerInfo | None,
        last_step: int,
    ) -> dict[str, list[Finding]]:
        self._reviews.update(traces, self._history.has("loss_scale"))
        flows = {step: self._reviews.current[step].flow for step in traces}
        new = [flow for step, flow in flows.items() if flow is not self._flows.get(step)]
        shared = flows, new, incidents, optimizers, self._data.placement, last_step, self._reviews
        for rule in RULES:
            if isinstance(rule, RunRule):
                history = self._readers[rule.name]
                found = rule.find(Evidence(history, *shared, self._memories))
                self._found[rule.name] = rule.kept(self._found.get(rule.name, []), found)
                history.mark_read()
        self._flows = flows
        return self._found | self._reviews.found()
