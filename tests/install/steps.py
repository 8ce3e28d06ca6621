"""What a user does to install scalewidget, on a machine that has no Node."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.lab import start_lab

ROOT = Path(__file__).parents[2]

EXAMPLE = """
import shutil, scalewidget, transformers
config = transformers.LlamaConfig(vocab_size=384, hidden_size=64, num_hidden_layers=1)
model = transformers.LlamaForCausalLM(config)
w = scalewidget.ScaleWidget(model, transformers.ByT5Tokenizer())
w
"""


def run(*command, cwd, path=None):
    """The command's output. `path` replaces PATH."""
    env = {**os.environ, "PATH": path or os.environ["PATH"], "PYTHONPATH": "", "NO_COLOR": "1"}
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    return result.stdout


def path_without_node(folder):
    """A PATH that holds git and nothing else."""
    folder.mkdir()
    (folder / "git").symlink_to(shutil.which("git"))
    return str(folder)


def check_dashboard(folder, *, installed_in, env, jupyter=None):
    """Each part that needs files from the wheel, or a JupyterLab extension, draws."""
    with start_lab(folder, jupyter=jupyter, env=env) as lab, lab.notebook() as nb:
        nb.run(EXAMPLE)
        assert Path(nb.value("scalewidget.__file__")).is_relative_to(installed_in)
        assert nb.value("shutil.which('node')") is None
        widget = nb.widget()
        expect(widget.get_by_role("row").filter(has_text="lm_head").first).to_be_visible()
        widget.get_by_role("tab", name="Graph").click()
        expect(widget.locator("svg text", has_text="lm_head").first).to_be_visible()
        nb.wait_for("w.view", "graph")
        nb.run("w.norm_chart('weight_norm')")
        expect(nb.page.locator(".bqplot.figure")).to_be_visible()


def check_extensions(jupyter, *, cwd, path):
    listing = re.sub(r"\x1b\[\d+m", "", run(jupyter, "labextension", "list", cwd=cwd, path=path))
    for name in ("anywidget", "bqplot", "@jupyter-widgets/jupyterlab-manager"):
        assert re.search(rf"{name} v\S+ enabled\s+OK", listing), listing
