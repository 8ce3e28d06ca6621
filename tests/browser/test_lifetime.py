"""What a notebook shows when its kernel is busy, has gone, or was never there."""

import base64
import os
import re
import signal
from contextlib import contextmanager

import nbconvert
import nbformat
import pytest
from playwright.sync_api import expect

from .lab import row
from .test_training import SETUP

VIEW = "application/vnd.jupyter.widget-view+json"


def picture(page):
    return page.locator(".scalewidget-summary")


def state(nb):
    return nb.widget().locator(".sw-state")


@pytest.fixture(scope="module")
def saved(lab):
    """A notebook that was saved after it had trained in later cells. Then its kernel died."""
    with lab.notebook() as nb:
        nb.run(SETUP + "w = ScaleWidget(fresh(), inputs=x, every=10); w")
        nb.run("train(19)")
        nb.run("train(1, float('nan'))")
        expect(nb.widget().locator("header")).to_contain_text("step 20")
        expect(picture(nb.page)).to_be_hidden()
        expect(state(nb)).to_have_attribute("data-tone", "live")
        losses, message = nb.value("(losses[:19], w.run.findings()[0].message)")
        nb.save()
        os.kill(nb.value("__import__('os').getpid()"), signal.SIGKILL)
        expect(state(nb)).to_have_text("kernel gone")
        expect(state(nb)).to_have_attribute("data-tone", "warning")
    return nb.path, losses, message


def shows_the_last_state(page, losses, message):
    shown = picture(page)
    expect(shown).to_be_visible()
    expect(shown).to_contain_text("step 20 · loss nan")
    expect(shown).to_contain_text(message)
    expect(shown.get_by_text("output in step 20")).to_be_visible()
    assert shown.locator("td div").first.bounding_box()["width"] > 20  # a bar
    chart = shown.locator("img").first
    assert chart.evaluate("async (image) => (await image.decode(), image.naturalWidth)") > 100
    svg = base64.b64decode(chart.get_attribute("src").split(",")[1]).decode()
    assert {f"{min(losses):.4g}", "step 20"} <= set(re.findall(r">([^<]+)</text>", svg))
    assert "model not found" not in page.locator("body").inner_text()


@pytest.mark.parametrize("trusted", [True, False])
def test_a_saved_notebook_opened_without_its_kernel_shows_the_last_state(lab, saved, trusted):
    path, *last = saved
    if not trusted:  # any change voids the signature
        notebook = nbformat.read(path, 4)
        notebook.cells[0].source += " "
        nbformat.write(notebook, path := path.with_name("untrusted.ipynb"))
    with lab.notebook(path) as nb:
        if trusted:
            expect(nb.page.get_by_text("model not found")).to_be_attached()
        shows_the_last_state(nb.page, *last)


@pytest.mark.parametrize("widget_state", [False, True])
def test_an_nbconvert_export_shows_the_last_state_offline(lab, saved, widget_state, tmp_path):
    path, *last = saved
    notebook = nbformat.read(path, 4)
    if widget_state:  # as after --execute. The page then waits for scripts from the network
        model = notebook.cells[0].outputs[0].data[VIEW]["model_id"]
        notebook.metadata.widgets = {VIEW.replace("view", "state"): {"state": {model: {}}}}
    page_path = tmp_path / "export.html"
    page_path.write_text(nbconvert.HTMLExporter().from_notebook_node(notebook)[0])
    with lab.browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto(page_path.as_uri())
        shows_the_last_state(page, *last)


@contextmanager
def busy(nb, stop):
    """A cell trains for as long as the block lasts."""
    loop = f"while not pathlib.Path({str(stop)!r}).exists():\n    train(1); time.sleep(0.05)"
    nb.run(loop, wait=False)
    try:
        yield
    finally:
        stop.touch()


def test_what_must_wait_for_a_busy_cell_says_so(nb, tmp_path):
    nb.run(SETUP + "closed = ScaleWidget(fresh()); display(closed); closed.close()")
    expect(picture(nb.page)).to_have_count(0)
    nb.run("w = ScaleWidget(fresh()); train(2); display(w, w.norm_chart('grad_norm'))")
    legend, note = nb.page.locator(".bqplot .legendtext").first, nb.page.locator(".sw-waiting")
    with busy(nb, tmp_path / "first"):
        row(nb.widget(), "3").click()
        expect(note).to_contain_text("follow this selection when the cell ends")
        expect(legend).to_have_text("whole model")
    expect(legend).to_have_text("3")
    expect(note).to_have_count(0)
    plot, key = nb.page.locator(".bqplot .plotarea_events").bounding_box(), legend.bounding_box()
    figure = nb.page.locator(".bqplot.figure").bounding_box()
    assert plot["y"] + plot["height"] < key["y"] < figure["y"] + figure["height"] - key["height"]

    with busy(nb, tmp_path / "second"):
        nb.reload()
        expect(picture(nb.page)).to_be_visible()
        expect(picture(nb.page)).to_contain_text("the view returns when the cell ends")
    expect(nb.widget().locator("header")).to_contain_text(f"step {nb.value('len(losses)')} ")
    expect(picture(nb.page)).to_be_hidden()

    nb.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(state(nb)).to_have_text("kernel gone")
