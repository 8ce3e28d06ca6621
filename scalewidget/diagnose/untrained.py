"""Runs the `no_gradient` rule. Its findings are withdrawn once the parameters do train."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ..data.finding import Finding
from ..data.records import OptimizerInfo
from ..data.trace import Trace
from . import no_gradient
from .flow import Flow
from .no_gradient import RECENT_STEPS
from .series import Reader


class Untrained:
    def __init__(self, history: Reader) -> None:
        self._history = history
        self._seen: object = None
        self._found: dict[str, Finding] = {}

    def warnings(
        self, traces: Mapping[int, Trace], optimizers: OptimizerInfo | None, last_step: int
    ) -> Iterable[tuple[str, Finding]]:
        trace = next((t for t in reversed(list(traces.values())) if any(t.bwd)), None)
        # Past the first window of steps, the history is read again only once in each.
        state = trace, optimizers, min(last_step, RECENT_STEPS), last_step // RECENT_STEPS
        if state != self._seen:
            found = self._look(trace, optimizers, last_step - RECENT_STEPS)
            self._found = {t: self._dated(t, f, traces) for t, f in found.items() if f}
            self._seen = state
        return self._found.items()

    def _look(
        self, trace: Trace | None, optimizers: OptimizerInfo | None, since: int
    ) -> dict[str, Finding | None]:
        found: dict[str, Finding | None] = {}
        if trace is not None and (names := no_gradient.suspects(flow := Flow(trace))):
            recent = self._history.layers(self._history.gradient_metric(), since)
            absent, zero = no_gradient.missing(flow, names, recent)
            found |= {"absent_gradient": absent, "zero_gradient": zero}
        if optimizers is not None and optimizers.unheld:
            recent = self._history.layers("weight_norm", since)
            found["unheld"] = no_gradient.unheld(optimizers, recent)
        return found

    def _dated(self, topic: str, finding: Finding, traces: Mapping[int, Trace]) -> Finding:
        """A finding has the first step that showed it."""
        known = self._found.get(topic)
        if known is not None and (known.id, known.module) == (finding.id, finding.module):
            return replace(finding, step=known.step)
        if topic == "unheld":
            return finding
        latest, *earlier = reversed([t for t in traces.values() if any(t.bwd)])
        suspects = set(no_gradient.suspects(Flow(latest)))
        for trace in earlier:
            if not suspects.issubset(no_gradient.suspects(Flow(trace))):
                break
            finding = replace(finding, step=trace.step)
        return finding
