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
#: With several optimizers, Lightning counts each one's update.
_MOST_AT_ONCE = 8


class Resuming(Instrument):
    """It looks for a trainer among the calls that led to a pass, if one has been imported."""

    #: The id of the trainer that was seen last, and its count then.
    _seen = (0, 0)

    def pass_began(self, step: Step, pass_: Pass, call: Call) -> None:
        if pass_.training and not step.micro_batches:
            self._look(step)

    def backward_began(self, step: Step, backward: Backward) -> None:
        if not step.started:  # the forward pass was compiled, and so unseen
            self._look(step)

    def _look(self, step: Step) -> None:
        if sys.modules.keys().isdisjoint(_TRAINERS) or (found := _trainer_and_count()) is None:
            return
        (trainer, done), (earlier, before), self._seen = found, self._seen, found
        going_on = trainer == earlier and 0 <= done - before <= _MOST_AT_ONCE
        overruled, self.context.numbered = self.context.numbered, False
        if done and done != step.number - 1 and not going_on and not overruled:
            for instrument in self.context.instruments:
                instrument.renumbering()
            self.context.add(Restart(done))
            step.number = done + 1


def _trainer_and_count() -> tuple[int, int] | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if path := _TRAINERS.get(frame.f_globals.get("__name__", "")):
            found = trainer = frame.f_locals.get("self")
            for name in path.split("."):
                found = getattr(found, name, None)
            if isinstance(found, int):
                return id(trainer), found
        frame = frame.f_back
    return None
