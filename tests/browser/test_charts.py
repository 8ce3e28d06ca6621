"""The Training view's axes, values and marks are those of the run, and say which step they show."""

import random
import re
from itertools import pairwise

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from scalewidget import ScaleWidget, Tracker
from scalewidget.data.layout import Layout
from scalewidget.data.metrics import METRICS, Metric
from scalewidget.data.records import Restart, Scalar, Vector
from scalewidget.data.run_data import RunData

from .samples import stack_trace
from .stage import staged
from .test_training import chart, heatmap, point_at, value

#: The mean height of the coloured pixels in a column of a canvas, or null if it has none.
_LINE_AT = """(canvas, x) => {
    const {data} = canvas.getContext("2d").getImageData(x, 0, 1, canvas.height);
    const rows = [...Array(canvas.height).keys()].filter((y) => {
        const [r, g, b, a] = data.subarray(4 * y, 4 * y + 4);
        return a > 100 && Math.max(r, g, b) - Math.min(r, g, b) > 60;
    });
    return rows.length ? rows.reduce((a, b) => a + b) / rows.length + 0.5 : null;
}"""
_PIXEL = "(canvas, at) => [...canvas.getContext('2d').getImageData(...at, 1, 1).data]"


def on_canvas(part, across, down=0.5):
    x, y = point_at(part, across, down)
    canvas = part.locator("canvas").bounding_box()
    return round(x - canvas["x"] - 0.5), round(y - canvas["y"])


def line_at(part, across):
    return part.locator("canvas").evaluate(_LINE_AT, on_canvas(part, across)[0])


def read_off(stage, part, across):
    """The value that a reader gets from a line's height and the labels of the y axis."""
    ticks = [one for one in stage.texts(part) if one["align"] == "right"]
    labels = [float(one["text"].replace("−", "-")) for one in ticks]
    log = part.get_by_label("Log axis").get_attribute("aria-pressed") == "true"
    fit = np.polyfit([one["y"] for one in ticks], np.log(labels) if log else labels, 1)
    read = np.polyval(fit, line_at(part, across))
    return np.exp(read) if log else read


def test_the_y_axis_follows_the_selection_the_log_switch_and_new_data(lab):
    data, layout = RunData(), Layout(("head.weight", "body.weight"))

    def norms(step):
        return np.array([30.0, 0.002]) * 1.15**step

    data.add(*(Vector(step, "grad_norm", layout, norms(step)) for step in range(1, 31)))
    with staged(lab.browser, data) as stage:
        stage.set(view="training", selected="head")
        norm = chart(stage.widget, "grad_norm")
        assert read_off(stage, norm, 24.5 / 30) == pytest.approx(norms(25)[0], rel=0.1)
        stage.set(selected="body")
        assert read_off(stage, norm, 24.5 / 30) == pytest.approx(norms(25)[1], rel=0.1)
        norm.get_by_label("Log axis").click()
        assert read_off(stage, norm, 24.5 / 30) == pytest.approx(norms(25)[1], rel=0.1)
        data.add(*(Vector(step, "grad_norm", layout, norms(step)) for step in range(31, 61)))
        stage.update()
        assert read_off(stage, norm, 54.5 / 60) == pytest.approx(norms(55)[1], rel=0.1)


@pytest.fixture(scope="module")
def trained():
    """Twelve steps, of which only the first is captured, and a probe."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 6), nn.Tanh()), nn.Linear(6, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Tracker(model, inputs=torch.randn(4, 6), every=1000) as tracker:
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.randn(4, 6)).square().mean().backward()
            optimizer.step()
    return tracker.run


def test_the_charts_print_the_history_of_the_step_that_they_name(lab, trained):
    history = trained.history().set_index(["metric", "name", "step"])["value"]
    names, choose = sorted(history["grad_norm"].index.unique("name")), random.Random(0)
    with staged(lab.browser, trained._data) as stage:
        stage.set(view="training")
        widget = stage.widget
        for _ in range(8):
            name, step = choose.choice(names), choose.randint(2, 12)
            stage.set(selected=name or None)
            widget.get_by_label("Picked step").fill(str(step))
            expect(widget.locator(".sw-steps")).to_contain_text(f"those of step {step},")
            for metric in ("grad_norm", "weight_norm"):
                printed = float(value(widget, metric).inner_text())
                assert printed == pytest.approx(history[metric, name, step], rel=5e-3)
            printed, at = value(widget, "update_ratio").inner_text().split(" at ")
            assert at == "1"
            assert float(printed) == pytest.approx(history["update_ratio", name, 1], rel=5e-3)


def test_each_pane_says_which_step_it_shows(lab, trained):
    with staged(lab.browser, trained._data) as stage:
        widget, bar = stage.widget, stage.widget.locator(".sw-steps")
        inspector = widget.get_by_role("complementary")
        stage.set(selected="1")
        expect(widget.locator("header").first).to_contain_text("trained to step 12")
        for pane in (bar, inspector):
            expect(pane).to_contain_text("Step 12 was not captured: this shows step 1")
        # The inspector's charts are of another step than its statistics, and say so.
        expect(inspector.locator(".sw-chart-value").first).to_contain_text("at 12")
        widget.get_by_label("Earlier capture").click()
        expect(bar).to_contain_text("This shows the probe, one pass on an example batch")

        stage.set(view="training")
        stage.page.mouse.click(*point_at(chart(widget, "loss"), 7.5 / 13))
        stage.page.mouse.move(0, 0)
        expect(bar).to_contain_text("those of step 7, which you picked")
        expect(inspector).to_contain_text("Step 7 was not captured: this shows step 1")


def test_a_bare_tensors_graph_is_not_called_a_probe(lab):
    shown = ScaleWidget.from_tensor(torch.ones(2, requires_grad=True).exp().sum())
    with staged(lab.browser, shown.run._data) as stage:
        expect(stage.widget.locator(".sw-steps")).to_contain_text("what one tensor was computed")
        expect(stage.widget.locator("header")).not_to_contain_text("train")
    shown.close()


def test_the_header_does_not_pass_an_old_loss_off_as_the_latest(lab):
    data = RunData()
    data.add(Scalar(3, "loss", 0.5), Scalar(9, "lr", 0.1))
    with staged(lab.browser, data) as stage:
        expect(stage.widget.locator("header")).to_contain_text("step 9 loss 0.5 at step 3")


def test_a_metric_from_outside_the_core_is_drawn_with_its_sign(lab, monkeypatch):
    monkeypatch.setitem(METRICS, "skew", Metric("skew", "Skewness", "layers"))
    data, layout = RunData(), Layout(("a", "b"))
    data.add(*(Vector(s, "skew", layout, np.array([-1.0 * s, 0.9 * s])) for s in range(1, 31)))
    with staged(lab.browser, data) as stage:
        stage.set(view="training")
        widget, skew = stage.widget, chart(stage.widget, "skew")
        expect(skew.locator(".sw-chart-title")).to_have_text("Skewness")
        expect(skew.locator(".sw-chart-value")).to_have_text(["-30", "27"])
        expect(widget.locator(".sw-heatmap-ramp")).to_have_text("-3030")
        cells = heatmap(widget)
        stage.frames()
        for down, warm in ((0.25, False), (0.75, True)):
            red, _, blue, _ = cells.locator("canvas").evaluate(_PIXEL, on_canvas(cells, 0.99, down))
            assert (red - blue) * (1 if warm else -1) > 80
        stage.page.mouse.move(*point_at(cells, 0.5 / 30, 0.25))
        expect(widget.get_by_role("tooltip")).to_contain_text("step 1 · -1")
        stage.set(selected="a")
        assert read_off(stage, skew, 19.5 / 30) == pytest.approx(-20, abs=1)


def test_a_restart_is_marked_and_later_steps_give_way_to_it(lab):
    data = RunData()
    data.add(*(Scalar(s, name, 2 - s / 100) for s in range(1, 31) for name in ("loss", "lr")))
    data.add(Scalar(28, "only_late", 1.0), stack_trace(step=1), stack_trace(step=25))
    with staged(lab.browser, data) as stage:
        stage.set(view="training")
        widget, loss = stage.widget, chart(stage.widget, "loss")
        expect(chart(widget, "only_late")).to_be_visible()
        data.add(Restart(6), *(Scalar(s, "loss", 5 - s / 100) for s in range(7, 11)))
        stage.update()
        expect(widget.locator("header")).to_contain_text("step 10 loss 4.9")
        expect(chart(widget, "only_late")).to_have_count(0)
        expect(value(widget, "lr")).to_have_text("1.94 at 6")
        expect(loss.locator(".sw-overlay-restart")).to_have_attribute("data-step", "7")
        expect(loss.locator("[data-flag=restart]")).to_be_visible()
        stage.texts(loss)
        assert [line_at(loss, step / 10) is None for step in (5, 6, 7)] == [False, True, False]
        stage.set(view="scales")
        expect(widget.locator(".sw-steps")).to_contain_text("this shows step 1,")


@pytest.mark.parametrize("width", [600, 880, 1300])
def test_beside_the_inspector_the_heatmap_is_wide_and_names_every_row(lab, width):
    data = RunData()
    layout = Layout(tuple(f"model.layers.{i}.weight" for i in range(30)))
    data.add(*(Vector(step, "grad_norm", layout, np.arange(30.0) + step) for step in (1, 2, 3)))
    with staged(lab.browser, data, width=width) as stage:
        stage.page.evaluate("stage.store.expanded.value = new Set(['model', 'model.layers'])")
        stage.set(view="training", selected="model.layers.11")
        cells = heatmap(stage.widget)
        names = [one for one in stage.texts(cells) if re.search("layers.\\d", one["text"])]
        assert [one["text"] for one in names] == [f"layers.{i}" for i in range(30)]
        assert all(b["y"] - a["y"] >= 12 for a, b in pairwise(names))
        assert cells.locator(".sw-overlay").bounding_box()["width"] > 300


def test_each_view_has_its_page_of_help_and_every_menu_a_caption(lab, trained):
    with staged(lab.browser, trained._data) as stage:
        widget = stage.widget
        stage.set(selected="1")
        widget.get_by_role("button", name="How to read this").click()
        panel = widget.get_by_role("dialog")
        for view in ("Scales", "Graph", "Training"):
            widget.get_by_role("tab", name=view).click()
            for words in (f"the {view} view", "What healthy looks like", "What to try", "Replay"):
                expect(panel).to_contain_text(words)
            notes = panel.locator(".sw-guide-notes > li").count()
            assert notes > 0
            assert set(panel.locator(".sw-callout").all_inner_texts()) == set(
                map(str, range(1, notes + 1))
            )
            expect(
                widget.locator(":is(.sw-toolbar, .sw-heatmap) select:not(.sw-field > *)")
            ).to_have_count(0)
        stage.page.keyboard.press("Escape")
        expect(panel).to_have_count(0)
        expect(widget.get_by_role("complementary")).to_be_visible()
