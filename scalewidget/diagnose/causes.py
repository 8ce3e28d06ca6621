"""Drops the findings that another one explains, and puts the worst first."""

from __future__ import annotations

from collections.abc import Mapping

from ..data.finding import Finding
from .registry import RULES
from .rule import EVERY_RULE, MAX_OF_A_RULE, Rule

_SEVERITIES = ("error", "warning", "note")


def ranked(found: Mapping[str, list[Finding]]) -> list[Finding]:
    """`found` has each rule's findings, by the rule's name."""
    kept: list[tuple[Rule, Finding]] = []
    for rule in RULES:
        causes = [(r, f) for r, f in kept if rule.name in r.hides or EVERY_RULE in r.hides]
        own = sorted(found.get(rule.name, ()), key=lambda finding: finding.step or 0)
        own = [finding for finding in own if not any(r.when(f, finding) for r, f in causes)]
        kept += [(rule, finding) for finding in own[:MAX_OF_A_RULE]]
    return sorted((f for _, f in kept), key=lambda finding: _SEVERITIES.index(finding.severity))
