"""Says so when backward passes go by and no step is seen, and what to call."""

from __future__ import annotations

from ...data.records import Notice
from .instrument import Context, Instrument
from .step import Backward, Step

KEY = "no_step"
#: Backward passes before the first step, past which a notice is due. Accumulating that many is
#: no fault, so the step withdraws it.
PATIENCE = 8
#: After a step, the next may take this many times the passes of the longest one so far.
_SLACK = 8
#: A script shows no notices. So with no step after this many passes, or when it reads the run
#: or detaches, it is warned.
_WARNING_AFTER = 1024

NO_STEP = (
    "Backward passes go by, and no optimizer step on this model has been seen{since}. Unless "
    "gradients are still being accumulated, the weights are updated in a way that can't be "
    "followed: call .step() on the tracker or widget after each update."
)
NOT_REACHED = (
    "Backward passes go by, and none has reached this model. If a copy of it is being trained, "
    "call Tracker or ScaleWidget on that copy. If it is frozen, `with .capture():` shows its ops."
)


class Stalls(Instrument):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._reached = self._missed = self._longest = 0
        self._last_step: int | None = None
        self._said, self._warned = "", False

    def backward_ended(self, step: Step, backward: Backward) -> None:
        self._reached += 1
        if self._reached >= PATIENCE + _SLACK * self._longest:
            self._say(warn=self._reached == _WARNING_AFTER)

    def backward_missed(self, step: Step, backward: Backward) -> None:
        self._missed += 1
        if self._missed >= PATIENCE and self._last_step is None and not self._reached:
            self._say(warn=self._missed == _WARNING_AFTER)

    def step_ended(self, step: Step) -> None:
        self._last_step, self._longest = step.number, max(self._longest, step.micro_batches)
        self._reached = 0
        if self._said:
            self._said = ""
            self.context.data.add(Notice(KEY, ""))

    def settle(self) -> None:
        """The user is looking. One backward pass alone is a way to get a picture, and no loop."""
        if self._last_step is None and (passes := self._reached or self._missed) > 1:
            self._say(warn=passes >= PATIENCE)

    def _say(self, warn: bool) -> None:
        since = "" if self._last_step is None else f" since step {self._last_step:,}"
        text = NO_STEP.format(since=since) if self._reached else NOT_REACHED
        if warn and not self._warned and self._last_step is None:
            self._warned = True
            self.context.data.warn(KEY, text)
        elif text != self._said:
            self.context.data.add(Notice(KEY, text))
        self._said = text
