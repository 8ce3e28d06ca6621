"""The Graph view, in real JupyterLab."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from .lab import row

SETUP = """
import os, time, torch, transformers
from torch import nn
from scalewidget import ScaleWidget

def pretrained(kind, name, **inputs):
    model = getattr(transformers, kind).from_pretrained(name)
    return ScaleWidget(model, inputs=inputs, view="graph")

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
    def forward(self, x):
        return x + self.fc(x).tanh()

class Net(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in modules.items():
            self.add_module(name, module)
    def forward(self, x):
        return self.run(self, x)

def net(forward, **modules):
    torch.manual_seed(0)
    return ScaleWidget(Net(forward, **modules), inputs=torch.randn(4, 8), view="graph")

def blocks():
    return net(lambda m, x: m.h(x).square().mean(), h=nn.Sequential(*(Block() for _ in range(12))))

ids = torch.arange(100, 116).view(2, 8)
"""


@pytest.fixture(scope="module")
def nb(lab):
    with lab.notebook(width=1080) as notebook:  # a dashboard of 900 px
        notebook.run(SETUP)
        yield notebook


@pytest.fixture
def show(nb):
    def show(expression):
        nb.run(f"w = {expression}; w")
        widget = nb.widget()
        widget.locator(".sw-graph-item").first.wait_for()
        return widget

    yield show
    nb.run("w.close()")
    expect(nb.page.locator(".scalewidget")).to_have_count(0)


def item(widget, name):
    return widget.locator(".sw-graph-pane").get_by_role("button", name=name, exact=True)


def click(widget, name, **options):
    """Near its corner, which is on a card's face and on an open box's header."""
    item(widget, name).first.click(position={"x": 16, "y": 14}, **options)


def assert_on_one_screen(widget):
    pane = widget.locator(".sw-graph-pane").bounding_box()
    drawing = widget.locator(".sw-graph-drawing").bounding_box()
    for start, size in (("x", "width"), ("y", "height")):
        assert pane[start] <= drawing[start]
        assert drawing[start] + drawing[size] <= pane[start] + pane[size]
    labels = widget.locator(".sw-graph-item .sw-graph-title").evaluate_all(
        """labels => labels.map(label => [
            parseFloat(getComputedStyle(label).fontSize) * label.getScreenCTM().a,
            label.parentNode.querySelector(".sw-graph-face").getBoundingClientRect().right
                - label.getBoundingClientRect().right,
        ])"""
    )
    assert min(pixels for pixels, _ in labels) >= 10
    assert min(spare for _, spare in labels) > 0


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (
            '"AutoModelForCausalLM", "distilbert/distilgpt2", input_ids=ids, labels=ids',
            ["transformer.wte", "GPT2Block × 6", "lm_head"],
        ),
        (
            '"AutoModelForSeq2SeqLM", "google-t5/t5-small", input_ids=ids, labels=ids',
            ["encoder.block.0", "decoder.block.0", "lm_head"],
        ),
        (
            '"AutoModelForImageClassification", "microsoft/resnet-50", '
            "pixel_values=torch.randn(2, 3, 32, 32), labels=torch.tensor([1, 2])",
            ["resnet.encoder.stages.3", "classifier"],
        ),
    ],
    ids=["distilgpt2", "t5-small", "resnet-50"],
)
def test_real_models_open_on_one_screen(show, arguments, names):
    widget = show(f"pretrained({arguments})")
    for name in names:
        expect(item(widget, name)).to_be_visible()
    assert_on_one_screen(widget)


@pytest.mark.usefixtures("show")
def test_selection_is_shared_and_colours_follow_while_a_cell_trains(nb):
    nb.run("""
model = Net(lambda m, x: m.h(x).square().mean(), h=nn.Sequential(*(Block() for _ in range(12))))
w = ScaleWidget(model, view="graph", expanded=["h"], every=1)
w""")
    widget = nb.widget()
    expect(widget).to_contain_text("No graph yet")
    nb.run(
        """
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
deadline = time.monotonic() + 120
while not os.path.exists("stop-graph") and time.monotonic() < deadline:
    optimizer.zero_grad()
    (model(torch.randn(4, 8)) * 10 ** -(3 * torch.rand(()))).backward()
    optimizer.step()
    time.sleep(0.1)""",
        wait=False,
    )
    try:
        click(widget, "Block × 12")
        click(widget, "h.3")
        click(widget, "h.3:tanh#0")
        face = item(widget, "h.3:tanh#0").locator(".sw-graph-face")
        face.evaluate("face => face.dataset.seen = ''")
        expect(face).not_to_have_css("fill", face.evaluate("face => getComputedStyle(face).fill"))
        expect(face).to_have_attribute("data-seen", "")
        expect(item(widget, "h.2")).to_have_attribute("data-relation", "before")
        expect(item(widget, "h.4")).to_have_attribute("data-relation", "after")
        widget.get_by_role("tab", name="Scales").click()
        expect(row(widget, "h.3:tanh#0")).to_have_attribute("aria-selected", "true")
        expect(nb.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(1)
    finally:
        (nb.path.parent / "stop-graph").touch()
        nb.finish()
    nb.wait_for("w.selected, 'h.3' in w.expanded", ("h.3:tanh#0", True))


def test_python_search_and_keyboard_reach_inside_folds(nb, show):
    widget = show("blocks()")
    nb.run("w.expanded = ('h', 'h.7', 'h.7.fc'); w.selected = 'h.7.fc.weight'")
    expect(item(nb.widget(), "h.7.fc.weight")).to_have_attribute("aria-current", "true")
    expect(item(widget, "h.7.fc.weight")).to_be_in_viewport()

    widget.get_by_role("searchbox").fill("h.11 tanh")
    expect(widget.locator(".sw-graph-item[data-match]")).to_have_attribute("aria-label", "h.11")
    widget.get_by_role("button", name="1 found").click()
    expect(item(widget, "h.11:tanh#0")).to_have_attribute("aria-current", "true")

    widget.get_by_role("application").press("ArrowRight")
    nb.page.keyboard.press("Enter")
    nb.wait_for("w.selected", "h.11:add#0")

    widget.get_by_role("navigation").get_by_role("button", name="11").click()
    expect(widget.locator(".sw-graph-item[data-kind=outside]")).to_have_count(2)
    expect(item(widget, "h.7")).to_have_count(0)


def test_an_opened_box_stays_in_place_and_the_pane_moves(nb, show):
    widget = show("net(lambda m, x: m.b(m.a(x)).sum(), a=Block(), b=Block()); w.expanded = ['a']")
    expect(item(widget, "a")).to_have_attribute("aria-expanded", "true")

    def corner():
        return item(widget, "a.fc").evaluate("g => [g.getScreenCTM().e, g.getScreenCTM().f]")

    before = corner()
    # Read as soon as it opens: the picture may then glide to show what the box pushed out.
    opened = item(widget, "a.fc").evaluate(
        """card => new Promise(resolve => {
            const pane = card.closest(".sw-graph-pane");
            new MutationObserver(() => requestAnimationFrame(() => {
                const box = pane.querySelector("[aria-label='a.fc'][aria-expanded=true]");
                if (box) resolve([box.getScreenCTM().e, box.getScreenCTM().f]);
            })).observe(pane, {subtree: true, childList: true});
            card.dispatchEvent(new MouseEvent("click", {bubbles: true}));
        })"""
    )
    assert opened == pytest.approx(before, abs=1)

    nb.page.wait_for_timeout(600)
    x, y = corner()
    nb.page.mouse.move(x + 30, y + 10)
    nb.page.mouse.down()
    nb.page.mouse.move(x + 80, y + 40, steps=3)
    nb.page.mouse.up()
    assert corner() == pytest.approx([x + 50, y + 30], abs=1)
    expect(item(widget, "a.fc")).to_have_attribute("aria-expanded", "true")

    for view in ("Scales", "Graph"):
        widget.get_by_role("tab", name=view).click()
    item(widget, "a.fc").wait_for()
    nb.page.wait_for_timeout(600)
    assert corner() == pytest.approx([x + 50, y + 30], abs=1)


def test_long_graphs_open_folded(nb, show):
    nb.run("""
def unroll(m, x):
    state = None
    for _ in range(1000):
        state = m.cell(x, state).tanh()
    return state.sum()

def chain(ops):
    x = torch.ones(2, requires_grad=True)
    for op in ops:
        x = op(x)
    return ScaleWidget.from_tensor(x.sum())""")
    widget = show("net(unroll, cell=nn.RNNCell(8, 8))")
    assert_on_one_screen(widget)
    for name in ("cell, tanh × 1000", "#901 – #1000 × 100", "#991 – #1000 × 10"):
        click(widget, name)
    expect(item(widget, ":tanh#999")).to_be_visible()
    nb.run("w.close()")

    widget = show("chain([torch.sin] * 5000)")
    expect(item(widget, "sin × 5000")).to_be_visible()
    nb.run("w.close(); import random; random.seed(0)")

    widget = show("chain(random.choices([torch.sin, torch.cos, torch.tanh, torch.neg], k=5000))")
    assert_on_one_screen(widget)


def test_stops_saved_tensors_and_hostile_names_in_the_download(nb, show):
    name = '<img src=x onerror=alert(1)>"];'
    widget = show(f"""net(
    lambda m, x: (m.live(m.cold(x)).exp() + m.get_submodule({name!r})(x).detach()).sum(),
    cold=nn.Linear(8, 8).requires_grad_(False), live=nn.Linear(8, 8),
    **{{{name!r}: nn.Linear(8, 8)}},
); w.expanded = ["cold"]""")
    expect(item(widget, "cold.weight")).to_contain_text("frozen")
    expect(item(widget, ":detach#0")).to_contain_text("detached")
    expect(item(widget, name)).to_contain_text("no grad")
    expect(widget.locator("[data-blocked=true]")).to_have_count(1)
    widget.get_by_role("button", name="Saved").click()
    expect(item(widget, ":exp#0")).to_contain_text("result 128 B")
    expect(item(widget, "live")).to_contain_text("saves 128 B")
    widget.get_by_role("button", name="All nodes").click()
    expect(item(widget, ":exp#0")).to_contain_text("ExpBackward0")

    with nb.page.expect_download() as download:
        widget.get_by_title("Download as SVG").click()
    file = ElementTree.fromstring(Path(download.value.path()).read_text())
    texts = [element.text for element in file.iterfind(".//{*}text")]
    assert {"ExpBackward0", name[:14]} <= {t[:14] for t in texts}
    assert file.find(".//{*}img") is None
    faces = [path for path in file.iterfind(".//{*}path") if path.get("class") == "sw-graph-face"]
    assert len({face.get("fill") for face in faces}) > 2
    expect(widget.locator("img")).to_have_count(0)


def test_a_step_with_no_backward_says_so(show):
    widget = show('ScaleWidget(Block(), inputs=torch.randn(4, 8), backward=False, view="graph")')
    expect(widget.locator(".sw-graph-notice")).to_contain_text("built no autograd graph")
    expect(item(widget, ":tanh#0").locator(".sw-graph-card")).to_have_attribute(
        "data-status", "value"
    )


def test_a_huge_graph_draws_what_is_near_and_says_what_stays_folded(nb, show):
    widget = show("""net(
    lambda m, x: m.h(x).sum(), h=nn.Sequential(*(Block() for _ in range(300)))
); w.expanded = ["h", *(f"h.{i}{part}" for i in range(300) for part in ("", ".fc"))]""")
    expect(widget.locator(".sw-graph-notice")).to_contain_text("too much to lay out")
    assert widget.locator(".sw-graph-item").count() < 200
    expect(item(widget, "h.100:tanh#0")).to_have_count(0)
    nb.run("w.selected = 'h.100:add#0'")
    expect(item(nb.widget(), "h.100:tanh#0")).to_be_in_viewport()

    with nb.page.expect_download() as download:
        widget.get_by_title("Download as SVG").click()
    file = Path(download.value.path()).read_text()
    assert all(f'"h.{i}:tanh#0"' in file for i in range(300))


def test_the_breadcrumb_the_legend_and_the_download_deep_in_t5(nb, show):
    path = "decoder.block.0.layer.1.EncDecAttention.q"
    widget = show(
        'pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small", input_ids=ids, labels=ids); '
        f"w.selected = {path!r}"
    )
    crumbs = widget.get_by_role("navigation").get_by_role("button")
    names = ["T5ForConditionalGeneration", "decoder", "block.0", "layer.1", "EncDecAttention", "q"]
    expect(crumbs).to_have_text(names)
    whole = """all => all.every(crumb => crumb.scrollWidth <= crumb.clientWidth
        && crumb.getBoundingClientRect().right <= crumb.parentNode.getBoundingClientRect().right)"""
    assert crumbs.evaluate_all(whole)
    crumbs.nth(3).click()
    expect(item(widget, "decoder.block.0.layer.2")).to_have_attribute("data-kind", "outside")

    def stroke(part, relation):
        wire = part.locator(f"[data-relation={relation}] .sw-graph-wire").first
        return wire.evaluate("wire => getComputedStyle(wire).stroke")

    legend, pane = widget.get_by_role("img", name="Legend"), widget.locator(".sw-graph-pane")
    colours = {relation: stroke(pane, relation) for relation in ("before", "after")}
    assert colours == {relation: stroke(legend, relation) for relation in colours}

    with nb.page.expect_download() as download:
        widget.get_by_title("Download as SVG").click()
    page = nb.page.context.new_page()
    page.set_content(Path(download.value.path()).read_text())
    texts = set(page.locator("text").all_text_contents())
    assert {"decoder.block.0.layer.1, in the probe", f"Selected: {path}", "q"} <= texts
    assert {"feeds the selection", "fed by it", "NaN or inf"} <= texts
    assert stroke(page, "before") == colours["before"]
    assert page.locator(".sw-graph-halo").count() == 1
    assert page.locator("body > svg").evaluate("""file => {
        const paper = file.getBoundingClientRect();
        return [...file.querySelectorAll("text, path")].every(part => {
            const {left, right, top, bottom} = part.getBoundingClientRect();
            return left >= paper.left && right <= paper.right
                && top >= paper.top && bottom <= paper.bottom;
        });
    }""")
    page.close()
