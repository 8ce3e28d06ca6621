"""Colab's releases of the widget libraries, in both the kernel and the page, in real JupyterLab."""

import os
import re

from playwright.sync_api import expect

from tests.browser.lab import ROOT, row, start_lab
from tests.browser.test_lifetime import busy
from tests.browser.test_training import SETUP

#: Made by the Makefile.
OLD = ROOT / ".venv" / "ipywidgets-7.7.1"


def test_ipywidgets_7(tmp_path):
    assert OLD.is_dir(), f"Run `make {OLD.relative_to(ROOT)}` first."
    env = {"PYTHONPATH": f"{OLD}{os.pathsep}{ROOT}", "JUPYTER_PATH": str(OLD / "share/jupyter")}
    with start_lab(tmp_path, env=env) as lab, lab.notebook() as nb:
        extensions = nb.page.evaluate(
            "JSON.parse(document.getElementById('jupyter-config-data').text).federated_extensions"
        )
        (manager,) = (each for each in extensions if each["name"].endswith("jupyterlab-manager"))
        assert (OLD / "share/jupyter/labextensions" / manager["name"] / manager["load"]).exists()

        nb.run(SETUP + "import ipywidgets; w = ScaleWidget(fresh(), inputs=x, every=10); w")
        assert nb.value("ipywidgets.__version__") == "7.7.1"
        widget = nb.widget()
        header = widget.locator("header")
        with busy(nb, tmp_path / "stop"):
            expect(header).to_contain_text(re.compile(r"step \d\d"))
            row(widget, "3").click()
            widget.get_by_role("tab", name="Graph").click()
            expect(widget.locator(".sw-graph-item").first).to_be_visible()
        nb.wait_for("w.selected, w.view", ("3", "graph"))
        last = nb.value("f'step {len(losses)} loss {losses[-1]:.4g}'")
        expect(header).to_contain_text(last)
        expect(widget.locator(".sw-state")).to_have_attribute("data-tone", "live")

        nb.run("w.view = 'training'; w.norm_chart('grad_norm')")
        expect(widget.get_by_role("tab", name="Training")).to_have_attribute(
            "aria-selected", "true"
        )
        expect(nb.page.locator(".bqplot .legendtext").first).to_have_text("3")

        nb.reload()
        expect(nb.widget().locator("header")).to_contain_text(last)
        expect(nb.page.locator(".scalewidget-summary")).to_be_hidden()
