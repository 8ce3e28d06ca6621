"""The dashboard in a real marimo editor: in a shadow root, live, and after a reload."""

import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.browser.lab import ROOT, TIMEOUT, row, start_chromium

CELLS = {
    "setup": """
        import pathlib, time
        import marimo as mo, torch
        from torch import nn
        from scalewidget import ScaleWidget

        torch.manual_seed(0)
        x = torch.randn(16, 8)

        def build():
            blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)]
            return nn.Sequential(*blocks, nn.Linear(8, 2))
    """,
    "first": """
        scratch = build()
        scratch_widget = ScaleWidget(scratch)
        scratch_widget
    """,
    "second": """
        model = build()
        w = ScaleWidget(model, every=10)
        w
    """,
    "train": """
        assert w
        optimizer, steps = torch.optim.SGD(model.parameters(), lr=1e-4), 0
        with open("runs", "a") as _file:
            _file.write("x")
        while not pathlib.Path("stop").exists():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            steps += 1
            time.sleep(0.05)
        mo.md(f"step {steps:,} loss {loss.item():.4g}")
    """,
    "forward": """
        assert scratch_widget
        _ = scratch(x * (torch.nan if pathlib.Path("overflow").exists() else 1))
    """,
    "traits": """
        mo.md(f"Python has {w.view} and {w.selected} after {steps}.")
    """,
}


@contextmanager
def start_marimo(folder):
    cells = "".join(
        f"@app.cell\ndef {name}_cell():{textwrap.indent(textwrap.dedent(code), '    ')}    return\n"
        for name, code in CELLS.items()
    )
    (folder / "notebook.py").write_text(f"import marimo\napp = marimo.App(width='full')\n{cells}")
    (folder / ".marimo.toml").write_text(
        "[runtime]\nauto_instantiate = true\n[display]\ntheme = 'system'\n"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    private = {f"XDG_{kind}_HOME": str(folder / kind) for kind in ("CONFIG", "STATE", "CACHE")}
    token = os.urandom(16).hex()
    command = [
        *(sys.executable, "-m", "marimo", "edit", "notebook.py", "--headless", "--no-sandbox"),
        *("--skip-update-check", "--host=127.0.0.1", f"--port={port}", f"--token-password={token}"),
    ]
    environment = {**os.environ, **private, "PYTHONPATH": str(ROOT)}
    with (log := folder / "server.log").open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + TIMEOUT
        while True:
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", token
    finally:
        (folder / "stop").touch()
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            server.kill()


@pytest.fixture
def page(tmp_path):
    with start_marimo(tmp_path) as (url, token), start_chromium() as browser:
        page, errors = browser.new_page(viewport={"width": 1400, "height": 1000}), []
        page.set_default_timeout(TIMEOUT * 1000)
        page.context.route(lambda to: not to.startswith(f"{url}/"), lambda route: route.abort())
        page.on("pageerror", lambda error: errors.append(f"{error.message}\n{error.stack}"))
        page.goto(f"{url}/?access_token={token}")
        yield page
        assert [error for error in errors if "blob:" in error] == []


def cell(page, name):
    return page.locator(f"[data-cell-name={name}_cell]")


def rerun(page, name):
    cell(page, name).scroll_into_view_if_needed()  # marimo makes an editor once it is in sight
    cell(page, name).locator(".cm-content").click()
    page.keyboard.press("Control+Enter")


def test_marimo(page, tmp_path):
    scratch, widget = (cell(page, name).locator(".scalewidget") for name in ("first", "second"))
    header = widget.locator("header")

    # It is styled, and live while the cell trains, before and after a reload.
    widget.wait_for()
    expect(widget).to_have_css("border-radius", "8px")
    expect(header).to_contain_text(re.compile(r"step \d\d"), timeout=TIMEOUT * 1000)
    page.reload()
    widget.wait_for()
    expect(header).to_contain_text("step")
    step = re.search(r"step [\d,]+ ", header.text_content())[0]
    expect(header).not_to_contain_text(step)
    (tmp_path / "stop").touch()
    last = cell(page, "train").locator(".markdown").inner_text()
    expect(header).to_contain_text(last)

    # A forward pass alone is shown once the cells that were queued with it have run.
    expect(row(scratch, "3")).to_be_attached()

    # Clicks and keys reach the dashboard and Python, and run no cell again.
    row(widget, "3").click()
    widget.get_by_role("tab", name="Graph").click()
    expect(widget.locator(".sw-graph-item").first).to_be_visible()
    widget.get_by_placeholder("Search").press_sequentially("tanh")
    expect(widget.get_by_placeholder("Search")).to_have_value("tanh")
    output = cell(page, "second").locator(".output-area")
    assert output.evaluate("(area) => area.scrollHeight <= area.clientHeight")
    rerun(page, "traits")
    expect(cell(page, "traits")).to_contain_text("Python has graph and 3 after")
    assert (tmp_path / "runs").read_text() == "x"

    # marimo closes the widgets of a cell that runs again. The other dashboard needs none of them.
    before = scratch.element_handle()
    rerun(page, "first")
    before.wait_for_element_state("hidden")
    expect(row(scratch, "3")).to_be_attached()
    page.reload()
    widget.wait_for()
    expect(header).to_contain_text(last)
    expect(widget.get_by_role("tab", name="Graph")).to_have_attribute("aria-selected", "true")

    # A later cell's pass is shown when that cell ends.
    (tmp_path / "overflow").touch()
    expect(scratch).not_to_contain_text("NaN")
    rerun(page, "forward")
    expect(scratch).to_contain_text("NaN")

    expect(widget).to_have_attribute("data-theme", "light")
    page.emulate_media(color_scheme="dark")
    expect(widget).to_have_attribute("data-theme", "dark")
