"""Takes the step's number from a trainer that has resumed from a checkpoint."""

from __future__ import annotations

import sys
from types import FrameType

from ...data.records import Restart
from ...torch_api.intercept import Call
from ..loop.instrument import Instrument
from ..loop.step import Backward, Pass, Step

#: By the module that holds a trainer's loop: where its `self` keeps the number of updates made.
_TRAINERS = {
    "transformers.trainer": "state.global_step",
    "deepspeed.runtime.engine": "global_steps",
    "lightning.pytorch.trainer.trainer": "global_step",
    "pytorch_lightning.trainer.trainer": "global_step",
}


class Resuming(Instrument):
    """It looks once, as training begins, at the calls that led there."""

    def pass_began(self, step: Step, pass_: Pass, call: Call) -> None:
        if pass_.training:
            self._look(step)

    def backward_began(self, step: Step, backward: Backward) -> None:
        self._look(step)  # the forward pass may be compiled, and so unseen

    def _look(self, step: Step) -> None:
        if self.context.numbered:
            return
        self.context.numbered = True
        if (done := _updates_made()) and done != step.number - 1:
            self.context.add(Restart(done))
            step.number = done + 1


def _updates_made() -> int:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if path := _TRAINERS.get(frame.f_globals.get("__name__", "")):
            found = frame.f_locals.get("self")
            for name in path.split("."):
                found = getattr(found, name, None)
            if isinstance(found, int):
                return found
        frame = frame.f_back
    return 0
