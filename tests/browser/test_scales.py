"""The Scales view and the inspector, in real JupyterLab."""

import math
import re

import pytest
from playwright.sync_api import expect

from .lab import row


@pytest.fixture(scope="module")
def samples(lab):
    with lab.notebook() as notebook:
        notebook.run("from tests.browser.samples import *")
        yield notebook


@pytest.fixture
def show(samples):
    def show(arguments):
        samples.run(f"w = Sample({arguments}); w")
        return samples.widget()

    yield show
    samples.run("w.close()")
    samples.page.evaluate("sessionStorage.clear()")  # which remembers the number format
    expect(samples.page.locator(".scalewidget")).to_have_count(0)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


def test_drilling_into_distilgpt2(nb):
    nb.run("""
from transformers import AutoModelForCausalLM, AutoTokenizer
from scalewidget import ScaleWidget
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
batch = tokenizer("Small numbers vanish and large ones overflow.", return_tensors="pt")
batch["labels"] = batch["input_ids"]
w = ScaleWidget(model, inputs=batch)
w""")
    widget = nb.widget()
    expect(widget.locator("header")).to_contain_text("81.9M params")
    for block in range(6):
        expect(row(widget, f"transformer.h.{block}")).to_have_attribute("aria-expanded", "false")
    for path in ("transformer.h.3", "transformer.h.3.mlp", "transformer.h.3.mlp.c_fc"):
        row(widget, path).click()
        expect(row(widget, path)).to_have_attribute("aria-expanded", "true")
    op = "transformer.h.3.mlp.c_fc:addmm#0"
    row(widget, op).click()
    nb.wait_for("w.selected", op)
    assert "transformer.h.3.mlp" in nb.value("w.expanded")

    nb.run("""
w.detach()
seen = []
model.transformer.h[3].mlp.c_fc.register_forward_hook(lambda m, x, y: seen.append(y.double()))
model(**batch);""")
    inspector = widget.get_by_label("Inspector", exact=True)
    expect(inspector).to_contain_text(f"addmm · [{nb.value('seen[0].shape[1]')}, 3072] · float32")
    expect(inspector).to_contain_text("torch.addmm(")
    expect(inspector.get_by_role("img", name="Histogram")).to_be_visible()
    shown = float(inspector.locator("[data-field=mean_abs] td").first.inner_text())
    assert shown == pytest.approx(nb.value("seen[0].abs().mean().item()"), rel=1e-3)
    inspector.get_by_role("button", name="transformer.h.3.mlp.c_fc.weight").click()
    nb.wait_for("w.selected", "transformer.h.3.mlp.c_fc.weight")

    widget.get_by_role("tab", name="Scales").click()
    widget.get_by_label("Search").fill("lm_head")
    expect(row(widget, "lm_head:linear#0")).to_be_visible()


def test_markers_and_limits_lie_where_the_axis_says(samples, show):
    widget = show("stack_trace(), metric='rms'")
    widget.get_by_label("Number format").select_option("float16")

    def check():
        ticks = widget.locator(".sw-axis > text")
        zero, eight = (centre(ticks.filter(has_text=re.compile(f"{t}$"))) for t in ("2⁰", "2⁻⁸"))
        for direction in ("fwd", "bwd"):
            marker = row(widget, "blocks.0:add#0").locator(f".sw-{direction} .sw-bar-marker")
            value = samples.value(f"w.data.traces[0].{direction}[4].rms")
            place = zero + math.log2(value) * (zero - eight) / 8
            assert centre(marker) == pytest.approx(place, abs=1)
        return zero, (zero - eight) / 8

    zero, octave = check()
    limits = sorted((centre(line) - zero) / octave for line in widget.locator(".sw-limit").all())
    assert limits == pytest.approx([-24, -14, 16], abs=0.2)
    widget.get_by_label("Zoom in").click()
    expect(widget.get_by_label("Fit the axis")).to_be_enabled()
    assert check()[1] == pytest.approx(1.5 * octave, rel=0.02)


def test_filters_and_python_traits(samples, show):
    widget = show("stack_trace(blocks=200)")
    samples.run("w.selected = 'blocks.150.linear.weight'; w.metric = 'std'")
    weight = row(samples.widget(), "blocks.150.linear.weight")
    expect(weight).to_have_attribute("aria-selected", "true")
    expect(weight).to_be_in_viewport()
    expect(widget.get_by_label("Metric")).to_have_value("std")
    samples.wait_for("'blocks.150.linear' in w.expanded", True)
    assert widget.locator(".sw-row").count() < 40

    widget.get_by_role("button", name="Backward").click()
    expect(weight.locator(".sw-bar")).to_have_count(1)
    widget.get_by_role("button", name="Activations").click()
    expect(row(widget, "blocks.150:relu#0")).to_have_count(0)
    widget.get_by_label("Search").fill("no such thing")
    expect(widget).to_contain_text("No tensor matches")


def test_keys_move_through_rows_and_never_reach_the_notebook(samples, show):
    widget = show("stack_trace()")
    cells = "window.jupyterapp.shell.currentWidget.content.widgets.length"
    before = samples.page.evaluate(cells)
    row(widget, ":input#0").click()
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", *"abbxm"):
        samples.page.keyboard.press(key)
    samples.wait_for("w.selected", "blocks.0.linear.weight")
    widget.get_by_role("tab", name="Scales").press("ArrowLeft")
    samples.wait_for("w.view", "training")
    assert samples.page.evaluate(cells) == before


def test_the_slider_the_ghost_and_lines_over_all_steps(samples, show):
    widget = show("stack_trace(step=1), stack_trace(step=9, scale=256)")
    bar = row(widget, "blocks.0:add#0").locator(".sw-bar.sw-fwd")
    marker, line = bar.locator(".sw-bar-marker"), bar.locator(".sw-bar-span")
    late, late_line = centre(marker), line.bounding_box()
    widget.get_by_label("Captured step").fill("0")
    expect(widget.locator(".sw-steps output")).to_have_text("1")
    early, early_line = centre(marker), line.bounding_box()
    assert early < late - 50

    widget.get_by_label("Pin").click()
    widget.get_by_label("Later capture").click()
    widget.get_by_label("Min/max lines").select_option("all")
    expect(widget).to_contain_text("pinned step 1")
    assert centre(bar.locator(".sw-bar-ghost")) == pytest.approx(early, abs=1)
    both = line.bounding_box()
    assert both["x"] == pytest.approx(early_line["x"], abs=1)
    assert both["x"] + both["width"] == pytest.approx(late_line["x"] + late_line["width"], abs=1)

    samples.run("w.advance(12, stack_trace(step=12))")
    expect(widget.locator(".sw-steps output")).to_have_text("12")


def test_faults_show_through_closed_rows_and_names_stay_text(samples, show):
    name = "<img src=x onerror=alert(1)>"
    samples.run(f"""
from dataclasses import replace
t = stack_trace(blocks=1)
nodes = [replace(n, module={name!r}) if n.module else n for n in t.nodes]
fwd = (stats_of([0, 0]), t.fwd[1], stats_of([np.inf, 1]), stats_of([np.nan]), t.fwd[4])
t = replace(t, nodes=tuple(nodes), fwd=fwd, bwd=(t.bwd[0], None, *t.bwd[2:]), notices=({name!r},))
""")
    widget = show("t, expanded=['other']")
    module = row(widget, name)
    expect(module.locator(".sw-chip")).to_have_text(["NaN", "inf", "no grad"])
    expect(row(widget, ":input#0").locator(".sw-bar-zero")).to_be_visible()
    module.click()
    expect(widget.locator(".sw-bar-fault")).to_have_text(["inf", "NaN"])
    expect(row(widget, "blocks.0.linear.weight")).to_contain_text("no gradient")
    expect(widget.get_by_text(name)).to_have_count(3)  # the notice, the row and the inspector
    expect(widget.locator("img")).to_have_count(0)


def test_themes_and_a_narrow_page(samples, show):
    widget = show("stack_trace(), selected='blocks.0:add#0'")
    samples.set_theme("dark")
    expect(widget).to_have_attribute("data-theme", "dark")
    samples.set_theme("light")
    expect(widget).to_have_attribute("data-theme", "light")
    widget.evaluate("root => root.style.width = '600px'")
    all_inside = """root => [...root.querySelectorAll("button, select, input, .sw-row-plot")]
        .every(part => part.getBoundingClientRect().right <= root.getBoundingClientRect().right)"""
    samples.page.wait_for_function(all_inside, arg=widget.element_handle(), timeout=10_000)
    assert widget.locator(".sw-axis").bounding_box()["width"] > 300


#: In block `i`, the product overflows FP8, and so does a view of it. Gradients of 1e-4 underflow.
FLAGGED = """
from dataclasses import replace
t = stack_trace(blocks=40)
t = replace(
    t,
    nodes=tuple(
        replace(n, view=True, producers=n.producers[:1]) if n.op == "relu" else n for n in t.nodes
    ),
    fwd=tuple(stats_of([1000, 1] if n.op in ("linear", "relu") else [1]) for n in t.nodes),
    bwd=tuple(stats_of([1e-4] if n.kind == "activation" else [1]) for n in t.nodes),
)"""


@pytest.fixture
def flagged(samples, show):
    samples.run(FLAGGED)
    widget = show("t, expanded=['blocks']")
    widget.get_by_label("Number format").select_option("float8_e4m3fn")
    return widget


def chips(part):
    return part.locator(".sw-chip")


def switch(widget, name):
    widget.locator(".sw-scales-toolbar").get_by_role("button", name=name).click()


def test_a_closed_row_and_its_inspector_count_the_same_flags(samples, flagged):
    samples.run("w.selected = 'blocks.1'")
    block = row(samples.widget(), "blocks.1")
    inspector = flagged.get_by_label("Inspector", exact=True)

    def both_say(*texts):
        expect(chips(block)).to_have_text(list(texts))
        in_full = [text.replace("fwd", "forward").replace("bwd", "backward") for text in texts]
        expect(chips(inspector)).to_have_text(in_full)

    both_say("fwd overflow", "bwd underflow ×2")
    switch(flagged, "Views")
    both_say("fwd overflow ×2", "bwd underflow ×3")
    switch(flagged, "Forward")
    both_say("bwd underflow ×3")
    switch(flagged, "Activations")
    both_say()
    expect(inspector).to_contain_text("1 tensor shown inside")


def test_only_the_flagged_rows_are_listed(flagged):
    switch(flagged, "Flagged only")
    expect(flagged.get_by_role("treegrid")).to_have_attribute("aria-rowcount", "80")
    switch(flagged, "Backward")
    expect(flagged.get_by_role("treegrid")).to_have_attribute("aria-rowcount", "40")
    expect(flagged.get_by_role("button", name="Flagged only")).to_contain_text("40")
    for i, listed in enumerate(flagged.locator(".sw-row").all()[:3]):
        expect(listed).to_have_attribute("data-name", f"blocks.{i}.linear:linear#0")
    flagged.get_by_label("Number format").select_option("float32")
    expect(flagged).to_contain_text("No tensor is flagged")


def test_a_closed_row_shows_one_tensor_and_says_which(flagged):
    block = row(flagged, "blocks.0")
    for choice, words, values in [
        ("output", "output of Block", ["1", "1e-4"]),
        ("largest", "largest in Block", ["501", "1"]),
        ("smallest", "smallest in Block", ["1", "1e-4"]),
    ]:
        flagged.get_by_label("Closed rows show").select_option(choice)
        expect(block).to_contain_text(words)
        expect(block.locator(".sw-row-value")).to_have_text(values)
    block.locator(".sw-row-plot").hover()
    expect(flagged.locator(".sw-row-tip")).to_contain_text("largest inside501linear:linear#0")
    expect(flagged.locator(".sw-grid-numbers")).to_have_text("mean |x|forwardbackward")


#: What is cut short, hidden, or over its neighbour, among the rows' names, chips and numbers.
_SQUEEZED = """root => [...root.querySelectorAll(".sw-row")].flatMap(row => {
    const parts = [...row.querySelectorAll(".sw-row-label, .sw-chip, .sw-row-value")];
    const cells = [...row.children].map(cell => cell.getBoundingClientRect());
    const overlap = cells.some((cell, i) => i && cell.left < cells[i - 1].right - 0.5);
    const lost = parts.filter(part => {
        const [box, cell] = [part, part.closest(".sw-row > *")].map(e => e.getBoundingClientRect());
        const edge = Math.min(cell.right, row.getBoundingClientRect().right);
        return part.scrollWidth > part.clientWidth || box.right > edge + 0.5 || box.width < 5;
    });
    return overlap || lost.length ? [row.dataset.name] : [];
})"""


@pytest.mark.parametrize("sort", ["execution", "fwd largest"])
def test_names_and_numbers_keep_their_room(samples, show, sort):
    samples.run(f"""{FLAGGED}
def name(text):
    return text.replace(".linear", ".post_attention_layernorm").replace("blocks", "m.layers")
t = replace(t, nodes=tuple(replace(n, id=name(n.id), module=name(n.module)) for n in t.nodes))""")
    widget = show("t, selected='m.layers.1.post_attention_layernorm.weight'")
    widget.get_by_label("Number format", exact=True).select_option("float8_e4m3fn")
    widget.get_by_label("Sort").select_option(sort)
    for width in (1220, 830, 540):
        widget.evaluate(f"root => root.style.width = '{width}px'")
        samples.page.wait_for_timeout(300)
        assert widget.evaluate(_SQUEEZED) == []
        expect(chips(widget.locator(".sw-row")).first).to_be_visible()
        assert widget.locator(".sw-axis").bounding_box()["width"] >= 110


@pytest.mark.parametrize("way", ["search", "sort"])
def test_a_row_picked_from_a_list_is_revealed_and_escape_keeps_the_place(samples, flagged, way):
    picked, keyboard = "blocks.31.linear:linear#0", samples.page.keyboard
    grid = flagged.get_by_role("treegrid")
    if way == "search":
        flagged.get_by_label("Search").fill("31 linear")
        row(flagged, picked).click()
        keyboard.press("Escape")  # closes the inspector
        keyboard.press("Escape")  # leaves the search
    else:
        flagged.get_by_label("Sort").select_option("fwd largest")
        row(flagged, "blocks.0.linear:linear#0").click()
        for _ in range(31):
            keyboard.press("ArrowDown")
        flagged.get_by_label("Sort").select_option("execution")
        expect(row(flagged, picked)).to_have_attribute("aria-selected", "true")
        grid.press("Escape")
    expect(row(flagged, "blocks.31.linear")).to_have_attribute("aria-expanded", "true")
    expect(row(flagged, picked)).to_be_in_viewport()
    expect(row(flagged, "blocks.30")).to_have_attribute("aria-expanded", "false")
    samples.wait_for("w.selected", None)
    top = grid.evaluate("grid => grid.scrollTop")
    keyboard.press("ArrowDown")
    samples.wait_for("w.selected", "blocks.31:add#0")
    assert grid.evaluate("grid => grid.scrollTop") == top > 0

    # A search from which nothing is picked gives the tree back where it was.
    grid.evaluate("grid => { grid.scrollTop = 100; }")
    expect(row(flagged, "blocks.3")).to_be_in_viewport()
    flagged.get_by_label("Search").fill("weight")
    expect(row(flagged, "blocks.0.linear.weight")).to_be_in_viewport()
    flagged.get_by_label("Search").press("Escape")
    expect(row(flagged, "blocks.3")).to_be_in_viewport()
    assert grid.evaluate("grid => grid.scrollTop") == 100


def test_the_number_format_outlives_a_reload_and_a_new_widget(nb):
    nb.run("from tests.browser.samples import *; w = Sample(stack_trace()); w")
    nb.widget().get_by_label("Number format").select_option("float8_e4m3fn")
    nb.reload()
    expect(nb.widget().get_by_label("Number format")).to_have_value("float8_e4m3fn")
    nb.run("Sample(stack_trace())")
    expect(nb.widget(1).get_by_label("Number format")).to_have_value("float8_e4m3fn")


def test_each_call_of_a_module_has_its_own_output(samples, show):
    samples.run("""
names = ["a.act", "", "a.act"]
nodes = [Node(f"{m}:f#{i}", m, "f", "activation", (1,), "float32") for i, m in enumerate(names)]
fwd = tuple(stats_of([size]) for size in (3, 4, 5))
t = Trace(0, tuple(nodes), fwd, (None,) * 3, {"a.act": "Act"}, {"a": 2, "a.act": 2})""")
    widget = show("t, expanded=['a']")
    calls, inspector = row(widget, "a.act"), widget.get_by_label("Inspector", exact=True)
    expect(calls.locator("[data-direction=fwd].sw-row-value")).to_have_text(["3", "5"])
    calls.first.click()
    expect(inspector.locator("[data-field=mean_abs] td").first).to_have_text("3")
    expect(inspector).to_contain_text("the call of the selected row")
    widget.get_by_role("tab", name="Graph").click()
    expect(inspector.locator("[data-field=mean_abs] td").first).to_have_text("5")
    expect(inspector).to_contain_text("The output is the last call's")


@pytest.mark.parametrize("view", ["scales", "graph"])
def test_how_to_read_this_has_a_note_for_each_mark_in_its_example(show, view):
    widget = show(f"stack_trace(), view={view!r}")
    widget.get_by_role("button", name="How to read this").click()
    page = widget.get_by_role("dialog")
    expect(page).to_contain_text(f"How to read the {view.title()} view")
    expect(
        page.locator(".sw-guide-figure").locator(".sw-bar, .sw-graph-card").first
    ).to_be_visible()
    notes = page.locator(".sw-guide-notes > li").count()
    expect(page.locator(".sw-callout")).to_have_text([str(n + 1) for n in range(notes)])
    for heading in ("What healthy looks like", "What to try first"):
        expect(page.get_by_role("heading", name=heading)).to_be_attached()
