"""Which notebook program this process runs under, and how to hear from it that a cell has ended.

Nothing here imports a host: one that is running has imported itself.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def ipython_shell() -> Any:
    """IPython's shell, which Jupyter, VS Code and Colab all use. Elsewhere, None."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def in_colab() -> bool:
    return "google.colab.output" in sys.modules


def in_marimo() -> bool:
    return getattr(sys.modules.get("marimo"), "running_in_notebook", lambda: False)()


def in_vs_code() -> bool:
    """Its Jupyter extension sets this variable in every kernel, local or remote."""
    return "__vsc_ipynb_file__" in getattr(ipython_shell(), "user_ns", ())


def after_each_cell(callback: Callable[..., None]) -> Callable[[], None]:
    """Calls `callback` whenever a cell ends, if there are cells. The result stops that."""
    if in_marimo():
        return _after_each_marimo_cell(callback)
    if (shell := ipython_shell()) is None:
        return lambda: None
    shell.events.register("post_run_cell", callback)
    return lambda: shell.events.unregister("post_run_cell", callback)


def _after_each_marimo_cell(callback: Callable[..., None]) -> Callable[[], None]:
    import asyncio

    wanted = [callback]  # marimo can't remove a hook

    def hook(*_details: object) -> None:
        if wanted:
            wanted[0]()

    # The hooks are private. Without them, a pass that ends no step shows when `run` is next read.
    with suppress(AttributeError, KeyError):
        context = sys.modules["marimo._runtime.context"].get_context()
        context._kernel._hooks.add_post_execution(hook)
    # Cells that are already queued use a copy of the hooks. The event loop resumes after them.
    with suppress(RuntimeError):  # a thread of the user's has no loop
        asyncio.get_running_loop().call_soon(hook)
    return wanted.clear
