"""`non_finite` where no trace names an op, and a loss scaler that skips on and on."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..data.finding import Finding
from ..data.records import Incident
from ..data.trace import LOSS_MODULE
from .non_finite import KIND, OUTSIDE_ADVICE
from .series import Series

#: A scaler halves its scale at each skip, so this many in a row take 65,536 to below 1/8.
SKIPS_IN_A_ROW = 20


def unexplained(incident: Incident) -> Finding:
    """For an incident whose own trace shows no fault."""
    said, module = "The loss or the gradients were not finite", None
    if incident.ranks:
        ranks = ", ".join(map(str, incident.ranks[:8]))
        said = f"The loss was not finite on rank{'s' * (len(incident.ranks) > 1)} {ranks}"
    if incident.outcome == "not_reproduced":
        message = (
            f"{said}, but that did not recur when the batch was replayed, so no op is named. "
            "Suspect state that changes between calls, a nondeterministic kernel or the hardware; "
            "every=1 captures the step itself."
        )
    elif incident.outcome == "not_replayed":
        message = (
            f"{said}. {_not_replayed(incident)}, so no op is named. Run that step again with "
            "every=1, or in `with tracker.capture():`."
        )
    elif incident.outcome == "replayed":
        module = LOSS_MODULE
        message = (
            "The loss was not finite, though the model's output and gradients were, so a loss "
            f"computed outside the model made it. {OUTSIDE_ADVICE}"
        )
    else:
        message = (
            f"{said}, but no op that could be seen made them so. Track the model uncompiled and "
            "without include= or exclude= to see them all."
        )
    rank = next(iter(incident.ranks), None)
    return Finding(
        kind=KIND, severity="error", message=message, step=incident.step, module=module, rank=rank
    )


def _not_replayed(incident: Incident) -> str:
    return (
        f"Step {incident.step} could not be replayed ({incident.reason}), and the next step was "
        "captured instead"
    )


def seen_next(incident: Incident, finding: Finding) -> Finding:
    """The fault of the step that was captured in place of a replay."""
    rank = next(iter(incident.ranks), finding.rank)
    return replace(finding, message=f"{finding.message} {_not_replayed(incident)}.", rank=rank)


def first_bad_loss(losses: Series) -> Finding | None:
    """For a loss that no incident covers, such as one that was only recorded."""
    steps = losses[0][~np.isfinite(losses[1])]
    if not len(steps):
        return None
    message = (
        "The loss was not finite, and no captured op shows why. Run that batch in "
        "`with tracker.capture():`."
    )
    return Finding(kind=KIND, severity="error", message=message, step=int(steps[0]))


def endless_skips(skipped: Series) -> int | None:
    """The first step of the first long run of skipped steps."""
    steps, values = skipped
    edges = np.flatnonzero(np.diff(values > 0, prepend=False, append=False))
    firsts, lasts = steps[edges[::2]], steps[edges[1::2] - 1]
    long = firsts[lasts - firsts + 1 >= SKIPS_IN_A_ROW]
    return int(long[0]) if len(long) else None


def skipping(step: int, fault: Finding | None) -> Finding:
    """`fault` is what a trace of one of the skipped steps shows."""
    said = (
        f"The loss scaler skipped {SKIPS_IN_A_ROW} or more steps in a row from step {step}, so "
        "nothing is learnt, and the scale is not the cause."
    )
    if fault is not None:
        return replace(fault, severity="warning", message=f"{said} {fault.message}")
    message = f"{said} Run a batch in `with tracker.capture():` to see the op."
    return Finding(kind=KIND, severity="warning", message=message, step=step)
