"""Live training in real JupyterLab, and the Training view's controls."""

import re

import pytest
from playwright.sync_api import expect

SETUP = """
import pathlib, time
import torch, torch.nn.functional as F
from torch import nn
from scalewidget import ScaleWidget

torch.set_num_threads(1)

def fresh():
    global model, optimizer, x, y, losses
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    x, y, losses = torch.randn(16, 8), torch.randint(2, (16,)), []
    return model

def train(steps, factor=1.0):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y) * factor
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
"""

#: For each tenth of a canvas's width, how many pixels are strongly blue and how many red.
_INK = """(canvas) => {
    const {width, height} = canvas;
    const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
    const ink = {blue: Array(10).fill(0), red: Array(10).fill(0)};
    for (let i = 0; i < data.length; i += 4) {
        const [r, g, b, a] = data.subarray(i, i + 4);
        const tenth = Math.floor(((i / 4) % width) / width * 10);
        if (a > 128 && b > r + 100) ink.blue[tenth]++;
        if (a > 128 && r > g + 130) ink.red[tenth]++;
    }
    return ink;
}"""


@pytest.fixture(scope="module")
def kernel(lab):
    with lab.notebook(height=1200) as notebook:
        notebook.run(SETUP)
        yield notebook


@pytest.fixture
def nb(kernel):
    """One kernel for the module, since importing torch takes most of a test's time."""
    kernel.command("notebook:clear-all-cell-outputs")
    yield kernel
    kernel.check()


def chart(widget, metric):
    return widget.locator(f".sw-training [data-metric='{metric}']")


def value(widget, metric):
    return chart(widget, metric).locator(".sw-chart-value").first


def heatmap(widget):
    return widget.get_by_role("application", name="Heatmap")


def ink(part):
    part.scroll_into_view_if_needed()
    part.locator("canvas").wait_for()
    part.evaluate("async () => { for (const _ of 'abc') await new Promise(requestAnimationFrame) }")
    return part.locator("canvas").evaluate(_INK)


def point_at(part, across, down=0.5):
    """A point in the plotting area of a chart or of the heatmap."""
    part.scroll_into_view_if_needed()
    box = part.locator(".sw-overlay").bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def advances(part):
    step = part.get_attribute("data-step")
    expect(part).not_to_have_attribute("data-step", step)
    assert int(part.get_attribute("data-step")) > int(step)


def shows_whole_run(nb, widget, steps):
    expect(widget.locator("header").first).to_contain_text(re.compile(rf"step {steps}\b"))
    expect(heatmap(widget)).to_have_attribute("data-step", str(steps))
    assert all(ink(chart(widget, "loss"))["blue"][3:9])
    nb.page.mouse.move(*point_at(chart(widget, "loss"), 0.001))
    step = int(value(widget, "loss").get_attribute("data-step"))
    assert step <= 1 + steps / 100
    assert float(value(widget, "loss").inner_text().split()[0]) == pytest.approx(
        nb.value(f"losses[{step - 1}]"), rel=5e-3
    )
    nb.page.mouse.move(0, 0)


def test_everything_moves_and_responds_while_the_cell_that_made_it_runs(nb, tmp_path):
    stop = tmp_path / "stop"
    nb.run(
        f"""
w = ScaleWidget(fresh(), expanded=("0",))
display(w.norm_chart("grad_norm"), w)
while not pathlib.Path({str(stop)!r}).exists():
    train(1)
    time.sleep(0.02)
""",
        wait=False,
    )
    try:
        widget = nb.widget()
        widget.get_by_role("tab", name="Training").click()
        advances(value(widget, "loss"))
        advances(heatmap(widget))
        counter = widget.locator(".sw-progress b").first
        expect(counter).not_to_have_text(counter.inner_text())
        line = nb.page.locator(".bqplot .curve path.line").first
        expect(line).to_have_attribute("d", re.compile("L"))
        expect(line).not_to_have_attribute("d", line.get_attribute("d"))

        expect(heatmap(widget)).to_have_attribute("data-rows", "5")
        _, y = point_at(heatmap(widget), 0, 0.9)
        nb.page.mouse.click(heatmap(widget).bounding_box()["x"] + 20, y)
        expect(heatmap(widget)).to_have_attribute("data-rows", "7")
        expect(chart(widget, "grad_norm").locator(".sw-chart-note").first).to_have_text("3")
        widget.get_by_placeholder("Search").fill("bias")
        expect(heatmap(widget)).to_have_attribute("data-rows", "4")
        widget.get_by_placeholder("Search").fill("")
        widget.get_by_role("tab", name="Scales").click()
        expect(widget.get_by_role("row").first).to_be_visible()
        widget.get_by_role("tab", name="Training").click()
        advances(value(widget, "grad_norm"))
    finally:
        stop.touch()
    nb.finish()

    steps = nb.value("len(losses)")
    shows_whole_run(nb, widget, steps)
    nb.wait_for("w.selected", "3")
    expect(nb.page.locator(".bqplot .legendtext").first).to_have_text("3")
    nb.run("w")
    expect(nb.page.locator(".scalewidget")).to_have_count(2)
    shows_whole_run(nb, nb.widget(), steps)
    nb.reload()
    shows_whole_run(nb, nb.widget(), steps)


def test_five_thousand_tiny_steps_all_arrive_and_a_spike_survives(nb):
    outputs = nb.run(
        "w = ScaleWidget(fresh(), view='training'); display(w)\n"
        "train(999); optimizer.param_groups[0]['lr'] = 0; train(1, 1e6); train(4000)"
    )
    # The widget and its static picture, and no warning about the rate of messages.
    assert [output["output_type"] for output in outputs] == ["display_data"] * 2
    widget = nb.widget()
    shows_whole_run(nb, widget, 5000)
    blue = ink(chart(widget, "loss"))["blue"]
    assert blue[3] > 2 * max(blue[4:])  # the spike's upright stroke
    expect(widget.locator(".sw-heatmap-ramp")).to_contain_text("≥")
    expect(chart(widget, "loss").get_by_label("Log axis")).to_have_attribute("aria-pressed", "true")


def test_a_spike_of_one_step_in_a_hundred_thousand_is_in_the_snapshot(nb):
    nb.run("""
from scalewidget.data.records import Scalar
from tests.browser.samples import Sample
steps = range(1, 100_001)
Sample(*(Scalar(s, "loss", 9.0 if s == 20_001 else 1.0) for s in steps), view="training")
""")
    loss = chart(nb.widget(), "loss")
    blue = ink(loss)["blue"]
    assert max(blue) > 1.5 * blue[7] > 0
    expect(value(nb.widget(), "loss")).to_have_attribute("data-step", "100000")


def test_a_nan_at_step_fifty_is_marked_and_leaves_the_rest_readable(nb):
    nb.run("w = ScaleWidget(fresh(), view='training'); w")
    nb.run("train(49); train(21, float('nan'))")
    widget = nb.widget()
    expect(value(widget, "loss")).to_have_text("NaN")
    for metric in ("loss", "grad_norm", "weight_norm"):
        expect(chart(widget, metric).locator("[data-flag=nan]")).to_be_visible()
    line, cells = ink(chart(widget, "loss")), ink(heatmap(widget))
    assert all(line["blue"][2:7])
    assert not any(line["blue"][8:] + line["red"][:6] + cells["red"][:6])
    assert line["red"][8]
    assert cells["red"][8]
    nb.page.mouse.move(*point_at(chart(widget, "loss"), 48.5 / 70))
    expect(value(widget, "loss")).to_have_text(f"{nb.value('losses[48]'):.3g}")


def test_a_short_run_is_on_screen_and_an_interrupt_loses_nothing(nb):
    nb.run("w = ScaleWidget(fresh(), view='training'); w")
    widget = nb.widget()
    expect(widget).to_contain_text("No training steps yet")
    nb.run("train(1)")
    expect(value(widget, "loss")).to_have_attribute("data-step", "1")
    assert any(ink(chart(widget, "loss"))["blue"])
    nb.run("train(4)\ntime.sleep(100)", wait=False)
    expect(value(widget, "loss")).to_have_attribute("data-step", "5")
    nb.command("notebook:interrupt-kernel")
    with pytest.raises(AssertionError, match="KeyboardInterrupt"):
        nb.finish()
    shows_whole_run(nb, nb.widget(), 5)
    expect(widget.get_by_role("figure", name="gradients")).to_be_visible()
    nb.run("train(5)")
    shows_whole_run(nb, nb.widget(), 10)


def test_cursor_zoom_and_picked_step_are_shared(nb):
    nb.run("w = ScaleWidget(fresh(), view='training', every=10); train(100); w")
    widget, mouse = nb.widget(), nb.page.mouse
    mouse.move(*point_at(chart(widget, "loss"), 0.205))
    expect(value(widget, "weight_norm")).to_have_attribute("data-step", "21")
    mouse.down()
    mouse.move(*point_at(chart(widget, "loss"), 0.405))
    mouse.up()
    mouse.move(*point_at(heatmap(widget), 0.5, 0.01))
    expect(widget.get_by_role("tooltip")).to_contain_text("step 31")
    mouse.click(*point_at(chart(widget, "weight_norm"), 0.5))
    mouse.move(0, 0)
    expect(value(widget, "loss")).to_have_attribute("data-step", "31")
    widget.get_by_role("button", name="Reset").click()
    expect(value(widget, "loss")).to_have_attribute("data-step", "100")
    mouse.move(*point_at(chart(widget, "loss"), 0.5))
    nb.page.keyboard.down("Control")
    mouse.wheel(0, -200)
    nb.page.keyboard.up("Control")
    widget.get_by_role("button", name="Reset").click()  # it is enabled only when zoomed

    raw = ink(chart(widget, "loss"))
    widget.get_by_label("Smoothing").fill("1")
    assert ink(chart(widget, "loss")) != raw

    heatmap(widget).focus()
    for key in ("ArrowDown", "ArrowRight", "ArrowDown"):
        nb.page.keyboard.press(key)
    nb.wait_for("w.selected and w.selected.startswith('0')", True)


def test_logged_scalars_and_histograms_need_no_trace_and_stay_text(nb):
    nb.run("""
import numpy as np
from scalewidget.data.records import Histogram, Scalar
from tests.browser.samples import Sample
names = [f"observer/norm/h.{i}.weight" for i in range(300)] + [f"eval/{i}" for i in range(40)]
records = [Scalar(s, name, s) for s in (1, 2, 3) for name in [*names, "<img src=x>"]]
records += [Histogram(s, "logits", np.arange(4.0), np.ones(3)) for s in (1, 2)]
Sample(*records, view="training")
""")
    widget = nb.widget()
    expect(heatmap(widget)).to_have_attribute("data-rows", "301")
    expect(widget.locator(".sw-chart")).to_have_count(2)
    expect(widget.get_by_role("figure", name="<img src=x>")).to_contain_text("<img src=x>")
    expect(widget.locator("[data-slices]")).to_have_attribute("data-slices", "2")
    widget.get_by_role("button", name="eval").click()
    expect(widget.locator(".sw-chart")).to_have_count(14)
    widget.get_by_placeholder("Search").fill("h.299")
    expect(widget.locator(".sw-chart-key")).to_have_text([re.compile(r"h\.299\.weight")])
