"""What the rules found in each trace. A trace is judged once, and what it showed outlives it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..data.finding import Finding
from ..data.trace import Trace
from . import dead, depth, non_finite, update_ratio, value_range
from .flow import Flow
from .non_finite import Fault

#: The faults of this many thinned traces are remembered: the first ones.
MAX_OLD_FAULTS = 64


class Review(NamedTuple):
    trace: Trace
    fault: Fault | None
    #: Its step was skipped by a loss scaler, or is about to be.
    skipped: bool
    #: By topic and place.
    warnings: dict[tuple[str, str | None], Finding]


def review(trace: Trace, scaled: bool) -> Review:
    flow = Flow(trace)
    faults = [
        Fault(fault.cause, replace(fault.finding, rank=rank))
        for rank, own in sorted(trace.by_rank.items())
        if (fault := non_finite.fault(Flow(own)))
    ]
    fault = min(faults, key=lambda f: f.cause) if faults else non_finite.fault(flow)
    warnings: dict[tuple[str, str | None], Finding] = {}
    if fault is None:  # the rest of a trace with a fault means little
        warnings.update({(f.kind, f.module): f for f in dead.findings(flow)})
        warnings.update({(f.kind, None): f for f in depth.findings(flow)})
        warnings.update({(f"range_{f.direction}", None): f for f in value_range.findings(flow)})
    # Capture keeps the trace of each bad step that a scaler lets through.
    skipped = trace.origin == "step" and not trace.keep and (scaled or trace.loss_scale != 1)
    return Review(trace, fault, skipped, warnings)


class Reviews:
    def __init__(self) -> None:
        self._current: dict[int, Review] = {}
        self._old_faults: dict[int, Fault] = {}
        self._old_warnings: dict[tuple[str, str | None], Finding] = {}
        #: The parameters that were all but zero in the first trace that had them.
        self.from_zero: set[str] = set()
        self._parameters: set[str] = set()

    def update(self, traces: Mapping[int, Trace], scaled: bool) -> None:
        for step in sorted(self._current.keys() - traces.keys()):
            self._retire(step, self._current.pop(step))
        for step, trace in traces.items():
            known = self._current.get(step)
            if known is None or known.trace is not trace:
                self._current[step] = review(trace, scaled)
                flow = Flow(trace)
                if new := flow.parameters.keys() - self._parameters:
                    self.from_zero |= update_ratio.started_at_zero(flow) & new
                    self._parameters |= new

    def _retire(self, step: int, old: Review) -> None:
        if old.fault and not old.skipped and len(self._old_faults) < MAX_OLD_FAULTS:
            self._old_faults[step] = old.fault
        _keep_earliest(self._old_warnings, old.warnings)

    def faults(self) -> dict[int, Fault]:
        current = {s: r.fault for s, r in self._current.items() if r.fault and not r.skipped}
        return self._old_faults | current

    def skipped_fault(self, since: int) -> Finding | None:
        """What the latest skipped step shows: by then the scale is too low to be the cause."""
        steps = [s for s, r in self._current.items() if s >= since and r.fault and r.skipped]
        fault = self._current[max(steps)].fault if steps else None
        return fault.finding if fault else None

    def warnings(self) -> Iterator[tuple[str, Finding]]:
        found = dict(self._old_warnings)
        for current in self._current.values():
            _keep_earliest(found, current.warnings)
        return ((topic, finding) for (topic, _), finding in found.items())


def _keep_earliest(known: dict, new: Mapping[tuple[str, str | None], Finding]) -> None:
    for key, finding in new.items():
        if key not in known or finding.step < known[key].step:
            known[key] = finding
