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
