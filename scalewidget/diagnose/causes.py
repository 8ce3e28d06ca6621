"""Makes one finding of those that share a cause, and puts the worst first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..data.finding import Finding
from ..data.records import Incident, Placement
from . import bad_steps
from .non_finite import Fault

#: The most findings of one kind that are listed.
MAX_OF_A_KIND = 8

_SEVERITIES = ("error", "warning", "note")
#: Causes come before what they may cause. A finding is listed under one of these topics.
TOPICS = (
    *("non_finite", "large_update", "dead", "absent_gradient", "unheld", "exploding_gradient"),
    *("vanishing_gradient", "range_fwd", "range_bwd", "spike", "zero_gradient", "small_update"),
)
#: What each topic explains, from its own step on.
_EXPLAINS = {
    "non_finite": ("zero_gradient", "small_update"),
    "large_update": ("dead", "exploding_gradient", "vanishing_gradient", "spike", "range_fwd"),
    "dead": ("vanishing_gradient", "range_bwd", "zero_gradient", "small_update"),
    "exploding_gradient": ("range_bwd",),
    "vanishing_gradient": ("range_bwd", "zero_gradient", "small_update"),
    "range_bwd": ("zero_gradient", "small_update"),
}


def errors(
    faults: Mapping[int, Fault],
    incidents: Mapping[int, Incident],
    updates: Mapping[int, Finding | None],
) -> list[Finding]:
    """One for each op at fault, at its first step. Spoiled weights are no news after an error."""
    found: dict[object, Finding] = {}
    for step in sorted(faults.keys() | incidents.keys()):
        incident, before = incidents.get(step), incidents.get(step - 1)
        fault, following = faults.get(step), faults.get(step + 1)
        if incident is not None and incident.outcome == "update":
            finding = updates.get(step)
        elif fault is not None and (incident is None or incident.outcome != "not_reproduced"):
            finding = None if fault.inherited and found else fault.finding
            if before is not None and before.outcome == "not_replayed":
                finding = None if fault.inherited else bad_steps.seen_next(before, fault.finding)
        else:
            assert incident is not None
            shown_next = (
                incident.outcome == "not_replayed" and following and not following.inherited
            )
            spoiled = updates.get(step - 1) is not None
            finding = None if shown_next or spoiled else bad_steps.unexplained(incident)
        if finding is not None:
            key = finding.kind, finding.module, finding.op, finding.direction, finding.severity
            found.setdefault(key, finding)
    return list(found.values())[:MAX_OF_A_KIND]


def on_rank(found: list[Finding], placement: Placement) -> list[Finding]:
    """One rank's run sees only its own ops. A bad parameter may have come from any rank."""
    return [
        replace(f, rank=placement.rank)
        if placement.ranks > 1 and f.rank is None and f.op not in (None, "parameter")
        else f
        for f in found
    ]


def ranked(faults: Sequence[Finding], warnings: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """`warnings` are by topic."""
    broken = min((f.step or 0 for f in faults if f.kind == "optimizer"), default=None)
    overflowed = {(f.module, f.direction) for f in faults}
    kept: list[tuple[str, Finding]] = []
    for topic, finding in sorted(warnings, key=lambda w: (TOPICS.index(w[0]), w[1].step or 0)):
        step = finding.step or 0
        explained = (
            any(topic in _EXPLAINS.get(t, ()) and (f.step or 0) <= step for t, f in kept)
            or (broken is not None and step >= broken and finding.kind != "no_gradient")
            or (finding.kind == "range" and (finding.module, finding.direction) in overflowed)
        )
        # The trace of a step is taken before that step's update.
        if topic == "dead" and any(t == "large_update" and f.step == step for t, f in kept):
            explained = False
        if not explained and sum(t == topic for t, _ in kept) < MAX_OF_A_KIND:
            kept.append((topic, finding))
    found = [*faults, *(finding for _, finding in kept)]
    return sorted(found, key=lambda finding: _SEVERITIES.index(finding.severity))
