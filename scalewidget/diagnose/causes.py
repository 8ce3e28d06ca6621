"""Drops the findings that another one explains, and puts the worst first."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..data.finding import Finding
from .guard import Guard
from .registry import RULES
from .rule import EVERY_RULE, MAX_OF_A_RULE, Rule

_SEVERITIES = ("error", "warning", "note")


def ranked(jobs: Sequence[Mapping[str, list[Finding]]], guard: Guard) -> list[Finding]:
    """`jobs` has, for each job of the run in order, its findings by the rule's name."""
    kept: list[Finding] = []
    listed: Counter[str] = Counter()
    for found in reversed(jobs):  # the latest job's findings matter most
        for rule, finding in _unexplained(found, guard):
            listed[rule.name] += 1
            if listed[rule.name] <= MAX_OF_A_RULE:
                kept.append(finding)
    return sorted(kept, key=lambda finding: _SEVERITIES.index(finding.severity))


def _unexplained(found: Mapping[str, list[Finding]], guard: Guard) -> list[tuple[Rule, Finding]]:
    kept: list[tuple[Rule, Finding]] = []
    for rule in RULES:
        own = sorted(found.get(rule.name, ()), key=lambda finding: finding.step or 0)
        for earlier, cause in kept:
            if own and (rule.name in earlier.hides or EVERY_RULE in earlier.hides):
                with guard.running(earlier.name):
                    own = [finding for finding in own if not earlier.when(cause, finding)]
        kept += [(rule, finding) for finding in own[:MAX_OF_A_RULE]]
    return kept
