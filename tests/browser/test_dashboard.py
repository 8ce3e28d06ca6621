"""How the dashboard gets its code and its data: late views, reloads, gaps and saved state."""

import json

from playwright.sync_api import expect

from .lab import row

SETUP = "from tests.browser.samples import *\n"


def test_updates_gaps_second_views_and_reloads(nb):
    nb.run(SETUP + "w = Sample(); w")
    expect(nb.widget()).to_contain_text("Waiting for the first forward pass")
    nb.run("w.advance(1, stack_trace(step=1)); w")
    widgets = nb.page.locator(".scalewidget")
    expect(widgets).to_have_count(2)
    row(nb.widget(), "blocks.1.linear").click()
    expect(row(nb.widget(0), "blocks.1.linear.weight")).to_be_visible()

    nb.run("w.advance(2, lost=True); w.advance(3); w.advance(4, lost=True); w.advance(5)")
    expect(nb.widget().locator("header")).to_contain_text("step 5 loss 0.2")
    nb.wait_for("[m for m in w.messages if m['type'] == 'resync']", [{"type": "resync"}])

    # After this reload, the page has only a snapshot, one increment, and no asset widget.
    nb.run("w.send_snapshot(); w.advance(8); w._assets.close()")
    nb.reload()
    expect(nb.widget().locator("header")).to_contain_text("step 8 loss 0.125")
    expect(row(nb.widget(), "blocks.1.linear")).to_have_attribute("aria-expanded", "true")


def test_a_hidden_tab_queues_one_redraw(nb):
    nb.run(SETUP + "w = Sample(stack_trace()); w")
    header = nb.widget().locator("header")
    expect(header).to_contain_text("step 0")
    # A hidden tab runs no animation frames. Only those that the widget asks for are held here.
    nb.page.evaluate("""() => {
        const request = window.requestAnimationFrame;
        window.held = [];
        window.requestAnimationFrame = (callback) =>
            new Error().stack.includes("blob:") ? window.held.push(callback) : request(callback);
    }""")
    nb.run("for step in range(1, 41): w.advance(step)\nw.metric = 'rms'")
    expect(nb.widget().get_by_label("Metric")).to_have_value("rms")
    expect(header).to_contain_text("step 0")
    assert nb.page.evaluate("window.held.length") < 5
    nb.page.evaluate("window.held.forEach((callback) => callback())")
    expect(header).to_contain_text("step 40")


def test_saved_state_holds_the_assets_once_and_draws_with_a_new_kernel(lab):
    with lab.notebook() as nb:
        nb.run(SETUP + "w = Sample(stack_trace(step=4)); w")
        for _ in range(9):
            nb.command("notebook:run-cell")
        expect(nb.widget()).to_contain_text("step 4")
        toggle = "@jupyter-widgets/jupyterlab-manager:saveWidgetState"
        nb.command(toggle)
        try:
            nb.page.wait_for_function(f"window.jupyterapp.commands.isToggled({toggle!r})")
            saved = nb.save()
        finally:
            nb.command(toggle)
        packed = nb.value("sum(map(len, w._assets.files.values()))")
    (state,) = saved["metadata"]["widgets"].values()
    assert sum("_snapshot" in model["state"] for model in state["state"].values()) == 10
    assert packed * 4 / 3 < len(json.dumps(saved)) < packed * 4 / 3 + 200_000

    with lab.notebook(nb.path) as reopened:
        row(reopened.widget(), "blocks.1.linear").click()
        expect(row(reopened.widget(), "blocks.1.linear.weight")).to_be_visible()
        expect(reopened.widget().locator(".sw-state")).to_have_text("kernel gone")
