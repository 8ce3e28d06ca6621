"""`ScaleWidget.compare`, in real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from .lab import row

SETUP = """
import torch
from torch import nn
from scalewidget import ScaleWidget, Tracker

X = torch.randn(32, 64, generator=torch.Generator().manual_seed(9))

def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4)])

class Rounded(nn.Tanh):
    def forward(self, x):
        return x.half().tanh().float()

def rounded():
    model = net()
    model[1][1] = Rounded()
    return model

def loss_of(output):
    return output.float().square().mean()

def probed(model, **options):
    return Tracker(model, inputs=X.to(model[0][0].weight.dtype), loss_fn=loss_of, **options)

def train(model, steps, lr=0.1):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(steps):
        loss = loss_of(model(X))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()
"""


@pytest.fixture(scope="module")
def notebook(lab):
    with lab.notebook() as notebook:
        notebook.run(SETUP)
        yield notebook


@pytest.fixture
def compare(notebook):
    def compare(a, b, before=""):
        notebook.run(f"{before}\na, b = {a}, {b}\nw = ScaleWidget.compare(a, b); w")
        widget = notebook.widget()
        return widget, widget.locator(".sw-verdict")

    yield compare
    notebook.run("w.close()")
    expect(notebook.page.locator(".scalewidget")).to_have_count(0)


def differences(widget, name):
    return row(widget, name).locator(".sw-difference")


def test_a_change_in_one_layer_is_named_and_one_click_away(compare, notebook):
    change = "m = net(); m[2][0].weight.data *= 4"
    widget, verdict = compare("probed(net())", "probed(m)", change)
    expect(verdict).to_contain_text("part at 2.0.weight in the probe: the weight differs by ×4.")
    widget.get_by_role("tab", name="Training").click()
    verdict.get_by_role("button").click()
    notebook.wait_for("w.selected", "2.0.weight")
    expect(row(widget, "2.0.weight")).to_be_in_viewport()
    expect(differences(widget, "2.0.weight").first).to_have_text("×4")

    expected = notebook.value("[n[2][0].weight.double().abs().mean().item() for n in (net(), m)]")
    cells = widget.locator("[data-direction=fwd] [data-field=mean_abs] td")
    shown = [float(cells.nth(i).get_attribute("title")) for i in range(2)]
    assert shown == pytest.approx(expected, rel=1e-6)

    widget.get_by_label("Search").fill("weight")
    first = widget.locator("[role=row]").first
    expect(first).to_have_attribute("data-name", "0.0.weight")
    widget.get_by_label("Sort").select_option(label="Most different forward")
    expect(first).to_have_attribute("data-name", "2.0.weight")
    widget.get_by_label("Search").fill("1.1:tanh")
    expect(differences(widget, "1.1:tanh#0").first).to_have_text("=")


def test_rows_that_only_one_run_has(compare, notebook):
    change = "m = net(); m[1][1] = nn.ReLU()"
    widget, verdict = compare("probed(net())", "probed(m)", change)
    expect(verdict).to_contain_text("part at 1.1:tanh#0 in the probe: only A has it")
    verdict.get_by_role("button").click()
    expect(row(widget, "1.1:tanh#0")).to_contain_text("only A")
    expect(row(widget, "1.1:relu#0")).to_contain_text("only B")
    row(widget, "1.1:relu#0").click()
    expect(widget.get_by_label("Inspector", exact=True)).to_contain_text("A not in this run")
    # Closed, the module compares its two outputs, whichever ops made them.
    row(widget, "1.1").click()
    expect(differences(widget, "1.1").first).to_have_text(re.compile(r"\d"))


@pytest.mark.parametrize(
    ("b", "says"),
    [
        ("probed(net())", "The runs don't differ."),
        ("probed(net(1))", "The runs part at 0.0.weight"),
        ("probed(net().bfloat16())", "stay within the 3.1% allowed for bfloat16"),
        ("probed(rounded())", "1.1:tanh#0"),
        ("Tracker(nn.Bilinear(64, 64, 2), inputs=(X, X))", "unrelated models"),
        ("Tracker(net())", "Run B has no captured step"),
    ],
)
def test_the_verdict(compare, b, says):
    _, verdict = compare("probed(net())", b)
    expect(verdict).to_contain_text(says)


def test_a_stored_run_against_a_live_one(compare, notebook):
    stored = "m = net(); t = probed(m, every=4); last = train(m, 8); t.run.save('a'); m = net()"
    widget, verdict = compare("'a'", "probed(m, every=7)", stored)
    expect(verdict).to_contain_text("don't differ")
    notebook.run("live = train(m, 8, lr=0.5)")
    notebook.widget()
    expect(verdict).to_contain_text("part at")
    steps = notebook.value("(t.run.captured_steps[-1], b.run.captured_steps[-1])")
    expect(verdict).to_contain_text("A's step {} and B's nearest, step {}".format(*steps))
    widget.get_by_role("tab", name="Training").click()
    keys = widget.locator("[data-metric=loss] .sw-chart-key")
    expect(keys.locator(".sw-chart-note")).to_have_text(["A", "B"])
    shown = [float(text) for text in keys.locator(".sw-chart-value").all_text_contents()]
    assert shown == pytest.approx(notebook.value("[last, live]"), rel=5e-3)
