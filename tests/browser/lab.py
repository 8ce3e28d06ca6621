"""Drives a real JupyterLab in Chromium, for tests, benchmarks and screenshots.

    with start_lab(folder) as lab, lab.notebook() as nb:
        nb.run("w = ScaleWidget(model, tokenizer); w")
        nb.widget().get_by_role("tab", name="Graph").click()
        nb.wait_for("w.view", "graph")

The server listens on 127.0.0.1 alone and has private settings. Requests to anywhere else are
blocked. Leaving a notebook fails if there was such a request, or an error from the widget's code.
"""

from __future__ import annotations

import ast
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
TIMEOUT = 120

_CHROMIUM_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}
_PANEL = "window.jupyterapp.shell.currentWidget"

_RUN = f"""async ([code, wait]) => {{
    const notebook = {_PANEL}.content;
    const cells = notebook.model.sharedModel;
    if (cells.cells.at(-1).getSource()) cells.addCell({{cell_type: "code"}});
    notebook.activeCellIndex = cells.cells.length - 1;
    notebook.deselectAll();
    const cell = notebook.activeCell.model;
    cell.sharedModel.setSource(code);
    window.lastRun = window.jupyterapp.commands.execute("notebook:run-cell")
        .then(() => cell.outputs.toJSON());
    return wait ? window.lastRun : [];
}}"""

_EVALUATE = f"""async (expression) => {{
    const request = {{code: "", silent: true, user_expressions: {{value: expression}}}};
    const reply = await {_PANEL}.sessionContext.session.kernel.requestExecute(request).done;
    return reply.content.user_expressions.value;
}}"""


def find_chromium():
    names = (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    for name in filter(None, names):
        if path := shutil.which(name):
            return path
    raise RuntimeError("Browser tests need Chromium: put `chromium` on PATH, or set CHROMIUM.")


@contextmanager
def start_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_CHROMIUM_FLAGS)
        expect.set_options(timeout=30_000)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def start_lab(folder, *, jupyter=None, settings=None, env=None):
    """A server whose files are all under `folder`, and a browser for it.

    `jupyter` is another environment's executable; its kernel then cannot import this checkout.
    `settings` are user settings by plugin, such as `{"@jupyterlab/x-extension/plugin": {...}}`.
    """
    folder = Path(folder)
    (folder / "notebooks").mkdir(parents=True, exist_ok=True)
    for plugin, values in {**_SETTINGS, **(settings or {})}.items():
        path = folder / "settings" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    command = [
        *([str(jupyter), "lab"] if jupyter else [sys.executable, "-m", "jupyterlab"]),
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"),
        "--ServerApp.port_retries=0",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = {**_environment(folder, jupyter), "JUPYTER_TOKEN": token, **(env or {})}
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder / "notebooks", env=environment, stdout=output, stderr=output
        )
    try:
        with start_chromium() as browser:
            lab = Lab(browser, f"http://127.0.0.1:{port}", token, folder / "notebooks")
            lab.wait_until_up(server, log)
            yield lab
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            server.kill()


def _environment(folder, jupyter):
    private = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    environment = {**os.environ, **{name: str(folder / sub) for name, sub in private.items()}}
    environment["PYTHONPATH"] = "" if jupyter else str(ROOT)
    programs = Path(jupyter or sys.executable).parent
    environment["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    return environment


class Lab:
    def __init__(self, browser, url, token, folder):
        self.browser, self.url, self.token, self.folder = browser, url, token, folder
        self._numbers = count(1)

    def request(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(self.url + path, headers=headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=TIMEOUT) as response:
            return json.loads(response.read() or "null")

    def wait_until_up(self, server, log):
        deadline = time.monotonic() + TIMEOUT
        while server.poll() is None and time.monotonic() < deadline:
            try:
                return self.request("/api/status")
            except OSError:
                time.sleep(0.2)
        raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")

    @contextmanager
    def notebook(self, source=None, *, width=1400, height=1000, scale=1, notebook7=False):
        """A new notebook, or a copy of the file `source`, with its own page and kernel."""
        path = self.folder / f"notebook-{next(self._numbers)}.ipynb"
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        empty = {"cells": [], "metadata": {"kernelspec": kernel}, "nbformat": 4}
        path.write_text(
            Path(source).read_text() if source else json.dumps({**empty, "nbformat_minor": 5})
        )
        context = self.browser.new_context(
            viewport={"width": width, "height": height}, device_scale_factor=scale
        )
        context.set_default_timeout(TIMEOUT * 1000)
        try:
            notebook = Notebook(self, context.new_page(), path, notebook7)
            yield notebook
            notebook.check()
        finally:
            context.close()
            for session in self.request("/api/sessions"):
                if session["path"] == path.name:
                    self.request(f"/api/sessions/{session['id']}", "DELETE")


class Notebook:
    def __init__(self, lab, page, path, notebook7=False):
        self.page, self.path = page, path
        #: URLs that the page tried to reach outside the server.
        self.outside = []
        #: Console errors and uncaught exceptions from the widget's code.
        self.errors = []
        page.context.route(lambda url: not url.startswith(f"{lab.url}/"), self._block)
        page.on("console", self._on_console)
        page.on("pageerror", lambda error: self._note(f"{error.message}\n{error.stack}"))
        app = "notebooks" if notebook7 else f"lab/workspaces/{path.stem}/tree"
        self._url = f"{lab.url}/{app}/{path.name}?token={lab.token}"
        self._open()
        self.set_theme("light")

    def _open(self):
        self.page.goto(self._url)
        self.page.wait_for_function(
            f"""() => window.jupyterapp && {_PANEL}?.context?.isReady
                && {_PANEL}.sessionContext?.session?.kernel?.connectionStatus === "connected" """
        )
        self.page.evaluate(
            """async () => {
                await window.jupyterapp.restored;
                window.jupyterapp.shell.collapseLeft();
            }"""
        )
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def _block(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def _on_console(self, message):
        if message.type == "error":
            self._note(f"{message.text} ({message.location['url']})")

    def _note(self, text):
        # The widget's code is loaded from blob: URLs.
        if any(sign in text for sign in ("blob:", "scalewidget", "[anywidget]")):
            self.errors.append(text)

    def check(self):
        assert not self.outside, f"requests left the page: {self.outside}"
        assert not self.errors, "errors in the browser:\n" + "\n".join(self.errors)

    def command(self, name, **arguments):
        """Runs a JupyterLab command, such as `notebook:run-all-cells`, to its end."""
        self.page.evaluate(
            "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args); }",
            [name, arguments],
        )

    def run(self, code, *, wait=True):
        """Runs `code` in a new last cell and gives its outputs. Without `wait`, see `finish`."""
        return _without_errors(self.page.evaluate(_RUN, [code, wait]))

    def finish(self):
        """Waits for the last cell that was run, and gives its outputs."""
        return _without_errors(self.page.evaluate("window.lastRun"))

    def value(self, expression):
        """The value of a Python expression whose repr is a literal. Waits for a running cell."""
        result = self.page.evaluate(_EVALUATE, f"repr(({expression}))")
        assert result["status"] == "ok", f"{expression}: {result['ename']}: {result['evalue']}"
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def wait_for(self, expression, expected, timeout=30):
        deadline = time.monotonic() + timeout
        while (value := self.value(expression)) != expected:
            assert time.monotonic() < deadline, f"{expression} is {value!r}, not {expected!r}"
            self.page.wait_for_timeout(100)

    def widget(self, index=-1):
        """A dashboard's root element, scrolled into view."""
        widget = self.page.locator(".scalewidget").nth(index)
        widget.scroll_into_view_if_needed()
        return widget

    def set_theme(self, theme):
        """`theme` is "light" or "dark"."""
        name = f"JupyterLab {theme.title()}"
        if self.page.evaluate("document.body.dataset.jpThemeName") != name:
            self.command("apputils:change-theme", theme=name)
            self.page.locator(f"body[data-jp-theme-name='{name}']").wait_for(state="attached")
            self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def save(self):
        """Saves the notebook, and gives the file's contents."""
        self.page.evaluate(f"{_PANEL}.context.save()")
        return json.loads(self.path.read_text())

    def reload(self):
        """Saves, then loads the page again. The kernel lives on."""
        self.save()
        self._open()


def _without_errors(outputs):
    for output in outputs:
        assert output["output_type"] != "error", "\n".join(output["traceback"])
    return outputs


def row(widget, name):
    """The Scales view's row for a tensor's id or a module's path."""
    return widget.locator(f"[role=row][data-name={json.dumps(name)}]")
