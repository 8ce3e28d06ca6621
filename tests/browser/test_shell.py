"""What surrounds the views, in Notebook 7."""

import pytest
from playwright.sync_api import expect

from .lab import row


@pytest.fixture(scope="module")
def nb(lab):
    with lab.notebook(notebook7=True) as notebook:
        notebook.run("from tests.browser.samples import *")
        yield notebook


@pytest.fixture
def widget(nb):
    nb.run("w = Sample(stack_trace(), Scalar(1, 'update_ratio', 0.5), expanded=['blocks']); w")
    yield nb.widget()
    nb.run("w.close()")
    expect(nb.page.locator(".scalewidget")).to_have_count(0)


def test_all_views_work_in_notebook_7_by_keyboard(nb, widget):
    assert nb.page.evaluate("window.jupyterapp.name") == "Jupyter Notebook"
    expect(row(widget, "blocks.1")).to_be_visible()
    widget.get_by_role("tab", name="Scales").press("ArrowRight")
    expect(widget.locator(".sw-graph-item").first).to_be_visible()
    nb.page.keyboard.press("ArrowRight")
    nb.wait_for("w.view", "training")
    nb.run("w.advance(4)")
    expect(widget.locator("[data-metric=loss] .sw-chart-value")).to_have_text("0.25")
    nb.set_theme("dark")
    expect(widget).to_have_attribute("data-theme", "dark")


def test_pickers_show_only_where_they_act(nb, widget):
    for view, metrics, formats in (("Scales", 1, 1), ("Graph", 1, 0), ("Training", 0, 0)):
        widget.get_by_role("tab", name=view).click()
        expect(widget.get_by_label("Metric", exact=True)).to_have_count(metrics)
        expect(widget.get_by_label("Number format", exact=True)).to_have_count(formats)
    nb.run("w.selected = 'blocks.1'")
    expect(widget.get_by_label("Number format", exact=True)).to_be_visible()


def test_an_old_value_is_not_passed_off_as_the_latest(nb, widget):
    nb.run("w.advance(50); w.view = 'training'")
    expect(widget.locator("[data-metric=update_ratio] .sw-chart-value")).to_have_text("0.5 at 1")
    expect(widget.locator("[data-metric=loss] .sw-chart-value")).to_have_text("0.02")


def test_closing_the_inspector_hands_the_keyboard_back(nb, widget):
    grid, inspector = widget.get_by_role("treegrid"), widget.get_by_role("complementary")
    for key in ("Enter", "Escape"):
        grid.press("ArrowDown")
        inspector.get_by_label("Close the inspector").press(key)
        expect(inspector).to_have_count(0)
        expect(grid).to_be_focused()


def test_the_help_is_mentioned_only_on_first_use(nb):
    nb.page.evaluate("localStorage.clear()")
    for mentions in (1, 0):
        nb.run("w = Sample(stack_trace()); w")
        expect(nb.widget().get_by_role("button", name="How to read this")).to_be_visible()
        expect(nb.widget().get_by_text("New here?")).to_have_count(mentions)
        nb.run("w.close()")
        expect(nb.page.locator(".scalewidget")).to_have_count(0)
