"""Passes a session's measurements on to the run as they become ready, with what they imply."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from ..data.records import Incident, Notice, Scalar
from ..data.run_data import RunData
from ..data.trace import LOSS_MODULE, Trace
from ..measure import Meter
from .steps import Step, all_finite
from .user_scalars import UserScalars

#: Quick steps are reported this many seconds' worth at a time: the code is then hot in the cache.
_BATCH_SECONDS = 0.05
#: The loss that backward starts from is taken as scaled when it is this much larger than the
#: loss it was made from.
_SCALED_RATIO = 64
SCALED = (
    "Gradients are scaled: backward starts from a multiple of the loss, and no GradScaler was "
    "found. Pass scaler= (anything with get_scale()) to see them unscaled."
)


class Reporter:
    def __init__(self, data: RunData, meter: Meter) -> None:
        self._data, self._meter = data, meter
        self._scalars = UserScalars(meter)
        self._waiting: deque[Step] = deque()
        self._flushing = threading.RLock()
        self._batch_ends = 0.0
        self._timer: threading.Timer | None = None
        self._weights_finite = True
        #: Whether results lag behind their step, as they do on an accelerator.
        self.asynchronous = False

    def notice(self, key: str, text: str) -> None:
        if key not in self._data.notices:
            self._data.add(Notice(key, text))

    def step(self, step: Step) -> None:
        """A step may be reported again, once another optimizer has added to it."""
        self.asynchronous = not step.ready
        self._waiting.append(step)
        if self.asynchronous or step.captured or time.monotonic() > self._batch_ends:
            self.flush()
        elif self._timer is None:
            self._timer = threading.Timer(4 * _BATCH_SECONDS, self._flush_late)
            self._timer.daemon = True
            self._timer.start()

    def record(self, values: Mapping[str, Any], step: int) -> None:
        with self._flushing:
            self._scalars.add(values, step)
            self._flush_scalars()

    def system(self, step: Step, seconds: float, devices: set[torch.device]) -> None:
        facts = {"batch_size": step.batch_size, "step_time": seconds, "memory": _memory(devices)}
        self._data.add(*(Scalar(step.number, f"system/{k}", v) for k, v in facts.items() if v))

    def check_scaling(self, trace: Trace) -> None:
        """Looks for a loss that was multiplied by a large constant just before backward."""
        for root in trace.roots if trace.loss_scale == 1 else ():
            node, scaled = trace.nodes[root], trace.fwd[root]
            losses = [i for i in node.producers if trace.nodes[i].requires_grad]
            if node.module == LOSS_MODULE and node.op in ("mul", "mul_") and len(losses) == 1:
                loss = trace.fwd[losses[0]]
                if scaled and loss and scaled.abs_max >= _SCALED_RATIO * loss.abs_max > 0:
                    self.notice("scaled", SCALED)

    def resolve(self) -> None:
        """The one wait for the device in a step."""
        self._meter.resolve()
        self.flush()

    def flush(self) -> None:
        with self._flushing:
            self._flush_scalars()
            self._flush_steps()
        self._batch_ends = time.monotonic() + _BATCH_SECONDS

    def _flush_late(self) -> None:
        """For the last steps of a loop, which no later step will flush."""
        self._timer = None
        if not self.asynchronous:
            with self._flushing:
                self._flush_steps()

    def _flush_scalars(self) -> None:
        if scalars := self._scalars.take_ready():
            self._data.add(*scalars)

    def _flush_steps(self) -> None:
        while self._waiting and self._waiting[0].ready:
            step = self._waiting.popleft()
            if self._waiting and self._waiting[0] is step:
                continue
            self._data.add(*step.records(with_loss=not self._scalars.has(step.number, "loss")))
            self._check_weights(step)
            if step.returned_losses and step.scale is None:
                loss, started = abs(step.loss or 0), abs(step.backward_loss or 0)
                if started >= _SCALED_RATIO * loss * len(step.backward_losses) > 0:
                    self.notice("scaled", SCALED)

    def _check_weights(self, step: Step) -> None:
        if step.weights is None:
            return
        was_finite, self._weights_finite = self._weights_finite, all_finite(step.weights.value)
        if was_finite and not self._weights_finite and step.finite:
            self._data.add(Incident(step.number, "update"))


def _memory(devices: set[torch.device]) -> int:
    """Bytes that torch has reserved on the model's accelerators, else the process's own."""
    if not devices:
        return psutil.Process(os.getpid()).memory_info().rss
    readers = ((getattr(torch.get_device_module(d), "memory_reserved", None), d) for d in devices)
    return sum(read(device) for read, device in readers if read)
