"""Passes the instruments' results on to the run as they become ready. It subscribes last."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from ...data.records import Scalar
from ...measure import Pending
from .instrument import Context, Instrument
from .step import Backward, Step, Update
from .user_scalars import UserScalars

#: Quick steps are reported this many seconds' worth at a time: the code is then hot in the cache.
_BATCH_SECONDS = 0.05


class Reporter(Instrument):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._scalars = UserScalars(context)
        #: Each step, with what is ready once its results are.
        self._waiting: deque[tuple[Step, Pending[bool]]] = deque()
        #: A step whose update has begun and not ended. If its optimizer raised, it never will.
        self._unfinished: Step | None = None
        self.lock = threading.RLock()
        self._batch_ends = 0.0
        self._timer_due = 0.0

    def backward_ended(self, step: Step, backward: Backward) -> None:
        self._add_trace(step)

    def passes_closing(self, step: Step) -> None:
        self._queue_unfinished()
        budget = self.context.budget
        budget.stop()  # this is mostly a wait for the user's own kernels
        self.meter.resolve()
        budget.start()
        self._unfinished = step

    def passes_closed(self, step: Step, update: Update) -> None:
        self._add_trace(step)

    def step_changed(self, step: Step) -> None:
        """A step is reported again when another optimizer has added to it."""
        self._waiting.append((step, ready := self.meter.marker()))
        self._unfinished = None
        if not ready.ready or step.captured or (now := time.monotonic()) > self._batch_ends:
            self._flush()
        elif now > self._timer_due:  # for a loop's last steps, which no later one will flush
            timer = threading.Timer(4 * _BATCH_SECONDS, self._flush_steps)
            timer.daemon = True
            timer.start()
            self._timer_due = now + 3 * _BATCH_SECONDS

    def record(self, values: Mapping[str, Any], step: int) -> None:
        with self.lock:
            self._scalars.add(values, step)
            self._flush_scalars()

    def settle(self) -> None:
        """Waits for the device, and reports all that has been measured."""
        self._queue_unfinished()
        self.meter.resolve()
        self._flush()

    def _queue_unfinished(self) -> None:
        if self._unfinished is not None:
            self._waiting.append((self._unfinished, self.meter.marker()))
            self._unfinished = None

    def _add_trace(self, step: Step) -> None:
        trace, incident = step.trace, step.incident
        if trace is not None or incident is not None:
            self._flush()
            derived = self.context.derived_from(trace) if trace and step.captured else []
            self.context.add(*derived, *(r for r in (trace, incident) if r is not None))
            step.trace = step.incident = None

    def _flush(self) -> None:
        with self.lock:
            self._flush_scalars()
        self._flush_steps()
        self._batch_ends = time.monotonic() + _BATCH_SECONDS

    def _flush_scalars(self) -> None:
        if scalars := self._scalars.take_ready():
            self.context.add(*scalars)

    def _flush_steps(self) -> None:
        waiting = self._waiting
        with self.lock:
            while waiting and waiting[0][1].ready:
                step = waiting[0][0]
                if len(waiting) == 1 or waiting[1][0] is not step:
                    found = [r for each in list(step.results) for r in each.records(step)]
                    self.context.add(*(r for r in found if not self._users_own(r)))
                waiting.popleft()  # only now, so that an interrupt loses nothing

    def _users_own(self, record: object) -> bool:
        """What the user recorded for a step wins over what we measured."""
        return isinstance(record, Scalar) and self._scalars.has(record.step, record.metric)
