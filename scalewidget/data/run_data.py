"""All that a run holds in memory. Every picture, table and export reads this."""

from __future__ import annotations

import threading
from collections.abc import Callable
from itertools import pairwise

from .history import History
from .records import (
    Histogram,
    Incident,
    ModelInfo,
    Notice,
    OptimizerInfo,
    Placement,
    Scalar,
    Status,
    Vector,
)
from .trace import Trace

Record = (
    Scalar
    | Vector
    | Trace
    | Histogram
    | Notice
    | Incident
    | OptimizerInfo
    | ModelInfo
    | Status
    | Placement
)

MAX_TRACES = 64
MAX_TRACE_ROWS = 60_000
MAX_HISTOGRAMS = 32


class RunData:
    """Written through `add`, or in bulk by a stored run. Readers on other threads hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.info = ModelInfo()
        self.status = Status()
        #: Of the process that measured this. Data merged from several ranks has the default.
        self.placement = Placement()
        self.history = History()
        #: By step, in step order.
        self.traces: dict[int, Trace] = {}
        #: By name, then by step.
        self.histograms: dict[str, dict[int, Histogram]] = {}
        self.notices: dict[str, str] = {}
        self.incidents: dict[int, Incident] = {}
        self.optimizers: OptimizerInfo | None = None
        #: The range of steps that have any record; both None until there is one.
        self.first_step: int | None = None
        self.last_step: int | None = None
        #: Called with the records of each `add`, on the adding thread. They must be quick.
        self.listeners: list[Callable[[tuple[Record, ...]], None]] = []

    def add(self, *records: Record) -> None:
        with self.lock:
            for record in records:
                self._apply(record)
        for listener in self.listeners:
            listener(records)

    def _apply(self, record: Record) -> None:
        match record:
            case Scalar():
                self.history.add_scalar(record)
            case Vector():
                self.history.add_vector(record)
            case Trace():
                self._add_trace(record)
            case Histogram():
                held = self.histograms.setdefault(record.name, {})
                held[record.step] = record
                if len(held) > MAX_HISTOGRAMS:
                    del held[most_crowded(sorted(held))]
            case Incident():
                self.incidents[record.step] = record
            case OptimizerInfo():
                self.optimizers = record
            case Notice():
                self.notices[record.key] = record.text
                if not record.text:
                    del self.notices[record.key]
                return
            case ModelInfo():
                self.info = record
                return
            case Placement():
                self.placement = record
                return
            case Status():
                self.status = record
                return
        self.reach(record.step)

    def reach(self, step: int) -> None:
        """Widens the range of steps to include this one."""
        if self.first_step is None or step < self.first_step:
            self.first_step = step
        if self.last_step is None or step > self.last_step:
            self.last_step = step

    def _add_trace(self, trace: Trace) -> None:
        traces = dict(sorted({**self.traces, trace.step: trace}.items()))
        while len(traces) > MAX_TRACES or (
            sum(len(t.nodes) * (1 + len(t.by_rank) // 4) for t in traces.values()) > MAX_TRACE_ROWS
        ):
            spare = [step for step, t in traces.items() if step > 0 and not t.keep]
            if len(spare) <= 2:
                break
            del traces[most_crowded(spare)]
        self.traces = traces


def most_crowded(steps: list[int]) -> int:
    """Of three or more sorted steps, the inner one whose loss leaves the smallest gap."""
    gaps = [after - before for before, after in pairwise(steps)]
    return steps[1 + min(range(len(steps) - 2), key=lambda i: gaps[i] + gaps[i + 1])]
