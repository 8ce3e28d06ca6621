"""Where a step can stand, and the one table of the events that move it on."""

from __future__ import annotations

from typing import Literal, NamedTuple

#: At rest, the user's own code is running. "idle": the coming step has had no pass. "loss": a
#: forward pass awaits its backward. "gradients": a backward pass awaits the optimizer.
#: The other three last for one call into torch, and can lie inside one another.
Phase = Literal["idle", "loss", "gradients", "forward", "backward", "update"]
RESTING: frozenset[Phase] = frozenset({"idle", "loss", "gradients"})

Event = Literal[
    "call",
    "return",
    "evaluated",
    "backward",
    "output_gradient",
    "update_in_backward",
    "reached",
    "missed",
    "reduced",
    "update",
    "updated",
    "manual_step",
]


class Transition(NamedTuple):
    #: In any other phase the event is ignored.
    sources: frozenset[Phase]
    #: The phase that it opens, inside the present one.
    opens: Phase | None = None
    #: Whether it closes the present phase.
    closes: bool = False
    #: Where the step then rests. None: where it rested before.
    rests: Phase | None = None


# A model's `forward` may hold a whole training step.
_USERS_CODE: frozenset[Phase] = RESTING | {"forward"}
_FORWARD: frozenset[Phase] = frozenset({"forward"})
_BACKWARD: frozenset[Phase] = frozenset({"backward"})

TRANSITIONS: dict[Event, Transition] = {
    # So a model call is ignored in backward, where activation checkpointing runs forward again,
    # and in an update, where a line search does.
    "call": Transition(RESTING, opens="forward"),
    "return": Transition(_FORWARD, closes=True, rests="loss"),
    # The pass returned, and no backward pass of this step can follow it.
    "evaluated": Transition(_FORWARD, closes=True),
    "backward": Transition(_USERS_CODE, opens="backward"),
    "output_gradient": Transition(_BACKWARD),
    # An optimizer steps in a gradient hook. The step then ends when backward does.
    "update_in_backward": Transition(_BACKWARD),
    "reached": Transition(_BACKWARD, closes=True, rests="gradients"),
    # The backward pass was another model's.
    "missed": Transition(_BACKWARD, closes=True),
    # A library has given the gradients of the step's backward passes their final values.
    "reduced": Transition(_USERS_CODE),
    "update": Transition(_USERS_CODE, opens="update"),
    "updated": Transition(frozenset({"update"}), closes=True, rests="idle"),
    "manual_step": Transition(_USERS_CODE, rests="idle"),
}
