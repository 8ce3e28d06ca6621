"""Acts on a step whose loss or gradients are not finite, so that its cause can be named."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from ..data.records import Incident
from ..data.run_data import RunData
from ..data.trace import Trace
from ..measure.torch_private import in_process_group
from .replay import HeldPass, replay
from .steps import Step, all_finite, trace_records
from .tree import ModelTree

#: Each incident keeps a trace for good. Later ones are only marked in the history.
MAX_INCIDENTS = 8


class Incidents:
    def __init__(self, tree: ModelTree, data: RunData) -> None:
        self._tree, self._data = tree, data
        self._last_bad: int | None = None
        #: A step could not be replayed, so the one after it must be captured.
        self.capture_next = False

    def check_captured(self, step: Step, trace: Trace) -> None:
        """Adds a captured step's trace to the run, for good if it shows a fault."""
        incident = [self._ranked(step, "captured")] if self._is_new(step) else []
        keep, self.capture_next = self.capture_next or bool(incident), False
        self._data.add(*trace_records(replace(trace, keep=keep)), *incident)

    def check(self, step: Step, passes: list[HeldPass], obstacle: str) -> None:
        if not self._is_new(step):
            return
        trace = self.replayed(step, passes, obstacle)
        if isinstance(trace, str):
            self.capture_next = True
            self._data.add(self._ranked(step, "not_replayed", trace))
        else:
            recurred = _recurred(trace, step, passes)
            self._data.add(
                trace, Incident(step.number, "replayed" if recurred else "not_reproduced")
            )

    def replayed(self, step: Step, passes: list[HeldPass], obstacle: str) -> Trace | str:
        """The step's trace, or why there can be none."""
        if obstacle := obstacle or self._obstacle(passes):
            return obstacle
        try:
            return replay(self._tree, passes, step.number, step.scale.value if step.scale else 1)
        except Exception as error:  # the user's model, in a call that the user did not make
            return f"the replay raised {type(error).__name__}"

    def _ranked(
        self, step: Step, outcome: Literal["captured", "not_replayed"], reason: str = ""
    ) -> Incident:
        """The gradients have been reduced over the ranks by now, but the loss is this rank's."""
        rank, ranks, _ = self._data.placement
        own = ranks > 1 and not step.finite_loss
        return Incident(step.number, outcome, reason, (rank,) if own else ())

    def _is_new(self, step: Step) -> bool:
        """Only the first of a run of bad steps counts, and none that a scaler skips."""
        if step.finite or step.skipped:
            return False
        last_bad, self._last_bad = self._last_bad, step.number
        known = last_bad is not None and step.number - last_bad <= 1
        return not known and len(self._data.incidents) < MAX_INCIDENTS

    def _obstacle(self, passes: list[HeldPass]) -> str:
        if in_process_group():
            return "training is distributed"
        if self._tree.compiled_in_place:
            return "the model is compiled"
        if not passes:
            return "its forward pass could not be followed"
        if any(g is None for held in passes for g in held.gradients.values()):
            return "backward built a graph of its own"
        return ""


def _recurred(trace: Trace, step: Step, passes: list[HeldPass]) -> bool:
    """Whether the replay went wrong wherever the step did, as far as the model is concerned.

    The gradients held from the step are fed in again, so they alone prove nothing about what
    the model returned.
    """
    bad_loss = not all(math.isfinite(loss.value) for loss in step.returned_losses)
    if bad_loss or any(held.bad_outputs() for held in passes):
        results = [trace.fwd[root] for root in trace.roots]
    elif step.unclipped is not None and not all_finite(step.unclipped.measured.value):
        results = [s for n, s in zip(trace.nodes, trace.bwd, strict=True) if n.kind == "parameter"]
    else:
        return True  # only a loss outside the model is bad, and the replay shows what fed it
    return any(stats is not None and stats.finite < stats.numel for stats in results)
