"""A new rule is one function and one line in the registry."""

import pytest
import torch

from scalewidget import Finding, Tracker
from scalewidget.diagnose.registry import RULES
from scalewidget.diagnose.rule import EVERY_RULE, RunRule, TraceRule
from scalewidget.diagnose.wording import at_node

from .models import around, mean_square, probed


@pytest.fixture
def rules():
    before = list(RULES)
    yield RULES
    RULES[:] = before


def raw_pixels(flow):
    for i, node in enumerate(flow.nodes):
        if node.kind == "input" and flow.fwd[i].abs_max > 100:
            yield at_node("input", "warning", flow.trace, i, "fwd", "Scale the input.")


def no_rate(run):
    steps, rates = run.history.unread("lr")
    for step in steps[rates == 0][:1].tolist():
        yield Finding(kind="learning_rate", severity="warning", message="It is 0.", step=step)


def test_a_rule_that_reads_a_trace_hides_its_symptoms(rules):
    model, pixels = around(torch.tanh), torch.randn(8, 16) * 1e5
    assert [finding.kind for finding in probed(model, pixels)] == ["dead"]
    rules.insert(0, TraceRule("pixels", raw_pixels, hides=("dead",)))
    assert [(f.kind, f.step) for f in probed(model, pixels)] == [("input", 0)]
    assert probed(model) == []


@pytest.mark.parametrize(
    ("keep", "expected"), [("module", [[], [2], [2], [2]]), ("latest", [[], [2], [2], []])]
)
def test_a_rule_that_reads_the_history(rules, keep, expected):
    rules.append(RunRule("no_rate", no_rate, keep=keep))
    model, seen = around(torch.tanh), []
    optimizer = torch.optim.SGD(model.parameters())
    with Tracker(model) as tracker:
        for rate in (0.01, 0, 0.01, 0.01):
            optimizer.param_groups[0]["lr"] = rate
            mean_square(model(torch.randn(8, 16))).backward()
            optimizer.step()
            seen.append([finding.step for finding in tracker.run.findings()])
    assert seen == expected


def test_an_interrupted_rule_is_given_its_steps_again(rules):
    interrupts = [KeyboardInterrupt]

    def interrupted(run):
        found = list(no_rate(run))
        if found and interrupts:
            raise interrupts.pop()
        return found

    rules.append(RunRule("no_rate", interrupted))
    model = around(torch.tanh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Tracker(model) as tracker:
        for _ in range(3):
            mean_square(model(torch.randn(8, 16))).backward()
            optimizer.step()
    with pytest.raises(KeyboardInterrupt):
        tracker.run.findings()
    assert [finding.step for finding in tracker.run.findings()] == [1]


def test_names_are_unique_and_a_rule_hides_only_later_rules():
    names = [rule.name for rule in RULES]
    assert len(set(names)) == len(names)
    for i, rule in enumerate(RULES):
        assert set(rule.hides) <= {EVERY_RULE, *names[i + 1 :]}, rule.name
