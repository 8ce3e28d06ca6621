"""The numbers on screen are those of `scales()` and `history()`, at the step that they name."""

import random
import re

import pytest
from playwright.sync_api import expect

from .lab import row

SETUP = """
import torch, torch.nn.functional as F
from torch import nn
from scalewidget import ScaleWidget

class Mixer(nn.Linear):
    def forward(self, x):  # The gradient of what it returns is not that of its last real op.
        return super().forward(x.mean(1, keepdim=True)).expand_as(x)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mixer, self.fc = nn.LayerNorm(8), Mixer(8, 8), nn.Linear(8, 8)
    def forward(self, x):
        x = x + self.mixer(self.norm(x))
        return x * 0.1 + self.fc(x.flatten(0, 1)).view_as(x).tanh()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
        self.h = nn.ModuleList(Block() for _ in range(4))
        self.head.weight = self.embed.weight
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.h:
            x = block(x)
        return self.head(x)

torch.manual_seed(0)
model, ids = Net(), torch.randint(20, (4, 6))
for parameter in model.parameters():
    parameter.data += torch.randn_like(parameter) / 10
w = ScaleWidget(model, every=1000)
optimizer = torch.optim.SGD(model.parameters(), lr=0.002)

def train(steps, factor=1):
    for _ in range(steps):
        (F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()) * factor).backward()
        optimizer.step()
        optimizer.zero_grad()

def measured(id_, metric, step=1):
    table = w.run.scales(step)
    return table[table.id == id_][metric].tolist()

def recorded(name, metric, step):
    return w.run.history(names=name, metrics=metric, steps=step).value.item()

train(12)
w"""
METRICS = ["mean_abs", "rms", "std", "abs_mean", "abs_max", "abs_min", "numel"]
FIELDS = [*METRICS, "mean", "min", "max", "abs_min_nonzero", "zeros", "nans", "infs"]
#: What each kind of module returns.
OUTPUTS = {"": ":add#1", ".norm": ":layer_norm#0", ".mixer": ":expand_as#0", ".fc": ":linear#0"}


@pytest.fixture(scope="module")
def trained(lab):
    with lab.notebook(height=1300) as notebook:
        notebook.run(SETUP)
        assert notebook.value("w.run.captured_steps") == [1]
        yield notebook


def show(nb, **traits):
    changes = [("selected", None), ("expanded", ("h",)), ("metric", "mean_abs"), *traits.items()]
    nb.value(f"[setattr(w, *change) for change in {changes!r}]")
    nb.page.mouse.move(0, 0)
    return nb.widget(0)


def reads(part, expected, digits):
    """Waits until the cells show these values, rounded to their significant digits."""
    wanted = pytest.approx(expected, rel=0.501 * 10 ** (1 - digits), abs=0)
    for _ in range(200):
        texts = [text.split()[0].replace(",", "") for text in part.all_text_contents()]
        shown = [float(text) for text in texts if re.fullmatch(r"[-.\de]+", text)]
        if shown == wanted:
            return
        part.page.wait_for_timeout(50)
    assert shown == wanted


def card(widget, name):
    box = widget.locator(".sw-graph-pane").get_by_role("button", name=name, exact=True)
    return box.locator(".sw-graph-value")


def inspector(widget):
    return widget.get_by_label("Inspector", exact=True)


def chart(pane, metric):
    return pane.locator(f"[data-metric={metric}] .sw-chart-value").first


@pytest.mark.parametrize("seed", range(10))
def test_every_view_and_the_inspector_agree_with_the_tables(trained, seed):
    choose = random.Random(seed).choice
    block, part, metric = f"h.{choose(range(4))}", choose(list(OUTPUTS)), METRICS[seed % 7]
    weight = f"{block}{part or '.fc'}.{choose(['weight', 'bias'])}"
    op = choose([f"{block}:tanh#0", f"{block}:mul#0", f"{block}.mixer:linear#0"])
    # A name to select, the tensor whose numbers it shows, and the name of its norms.
    name, tensor, layer = [
        (block + part, block + part + OUTPUTS[part], block + part),
        (weight, weight, weight),
        (op, op, op.partition(":")[0]),
    ][seed % 3]
    fwd, bwd = trained.value(f"measured({tensor!r}, {metric!r})")

    widget = show(trained, view="scales", metric=metric, selected=name)
    reads(row(widget, name).locator(".sw-row-value"), [fwd, bwd], 3)
    for field in FIELDS:
        expected = trained.value(f"measured({tensor!r}, {field!r})")
        reads(inspector(widget).locator(f"[data-field={field}] td"), expected, 4)
    norms = {
        norm: trained.value(f"recorded({layer!r}, {norm!r}, 12)")
        for norm in ("grad_norm", "weight_norm")
    }
    if name == layer:
        for norm, expected in norms.items():
            reads(chart(inspector(widget), norm), [expected], 3)

    widget.get_by_role("tab", name="Graph").click()
    for direction, expected in (("fwd", fwd), ("bwd", bwd)):
        widget.get_by_label("Colour by").select_option(direction)
        reads(card(widget, name), [expected], 2)

    widget.get_by_role("tab", name="Training").click()
    for norm, expected in norms.items():
        reads(chart(widget.locator(".sw-training"), norm), [expected], 3)
    reads(
        chart(widget.locator(".sw-training"), "loss"),
        [trained.value("recorded('', 'loss', 12)")],
        3,
    )
    trained.wait_for("w.view", "training")


def test_neighbours_of_a_block_in_focus_show_what_they_returned(trained):
    widget = show(trained, view="graph", selected="h.1.fc")
    widget.get_by_label("Colour by").select_option("bwd")
    widget.get_by_role("navigation").get_by_role("button", name="h.1").click()
    expect(widget.locator(".sw-graph-item[data-kind=outside]")).to_have_count(2)
    for block in ("h.0", "h.2"):
        reads(card(widget, block), trained.value(f"measured('{block}:add#1', 'mean_abs')")[1:], 2)
    widget.get_by_role("navigation").get_by_role("button", name="Net").click()


def test_a_stack_says_which_block_it_shows_and_why(trained):
    widget = show(trained, view="graph")
    widget.get_by_label("Colour by").select_option("bwd")
    stack = widget.get_by_role("button", name="Block × 4")
    if stack.get_attribute("aria-expanded") == "true":
        stack.click(position={"x": 16, "y": 14})
    expect(card(widget, "Block × 4")).to_contain_text(" is ")
    block, _, word, value = card(widget, "Block × 4").text_content().split()
    sizes = {f"h.{i}": trained.value(f"measured('h.{i}:add#1', 'mean_abs')")[1] for i in range(4)}
    assert block == {"largest:": max, "smallest:": min}[word](sizes, key=sizes.get)
    assert float(value) == pytest.approx(sizes[block], rel=0.05)
    expect(card(widget, "backward starts")).to_have_text("1")


def test_the_second_name_of_a_tied_weight_selects_the_weight(trained):
    widget = show(trained, view="scales", selected="head.weight")
    expected = trained.value("measured('embed.weight', 'mean_abs')")
    expect(inspector(widget)).to_contain_text("Tied: the same weight as embed.weight")
    reads(inspector(widget).locator("[data-field=mean_abs] td"), expected, 4)
    norm = [trained.value("model.head.weight.double().norm().item()")]
    reads(chart(inspector(widget), "weight_norm"), norm, 3)
    expect(row(widget, "embed.weight")).to_have_attribute("aria-selected", "true")
    widget.get_by_label("Search").fill("head.weight")
    expect(widget.locator(".sw-row")).to_have_attribute("data-name", "embed.weight")
    widget.get_by_label("Search").fill("")
    widget.get_by_role("tab", name="Graph").click()
    expect(widget.locator(".sw-graph-item[aria-current=true]")).to_have_attribute(
        "aria-label", "embed.weight"
    )
    widget.get_by_role("tab", name="Training").click()
    reads(chart(widget.locator(".sw-training"), "weight_norm"), norm, 3)
    trained.wait_for("w.view", "training")

    trained.run("w.run.save('tied'); ScaleWidget.load('tied', selected='head')")
    expect(inspector(trained.widget(1))).to_contain_text("160 params")
    expect(inspector(trained.widget(1))).to_contain_text("Tied weightsembed.weight")


def test_the_inspector_names_the_step_of_its_numbers(trained):
    widget = show(trained, view="scales", selected="h.0.fc.weight")
    says = inspector(widget).locator(".sw-shown-step")
    expect(says).to_have_text("Step 12 was not captured: this shows step 1.")
    expect(chart(inspector(widget), "grad_norm")).to_contain_text(re.compile("at (step )?12"))

    trained.run("train(37); train(1, factor=300); train(10)")
    trained.widget(0).locator(".sw-finding", has_text="spike at step 50").click()
    trained.wait_for("w.view", "training")
    widget = show(trained, view="scales", selected="h.0.fc.weight")
    expect(says).to_have_text("Step 50 was not captured: this shows step 1.")
    expected = trained.value("measured('h.0.fc.weight', 'mean_abs', step=1)")
    reads(inspector(widget).locator("[data-field=mean_abs] td"), expected, 4)
    expect(chart(inspector(widget), "grad_norm")).to_contain_text(re.compile("at (step )?50"))
    norm = trained.value("recorded('h.0.fc.weight', 'grad_norm', 50)")
    reads(chart(inspector(widget), "grad_norm"), [norm], 3)
