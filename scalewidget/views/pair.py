"""Two runs in one dashboard. They travel side by side, and `js/compare/` does the comparing."""

from __future__ import annotations

from ..data.run_data import RunData
from .fallback import fallback_html, summary_line


def pair_summary(a: RunData, b: RunData) -> dict[str, str]:
    """What a notebook shows where the widget cannot run, by MIME type."""
    runs = {"A": a, "B": b}
    return {
        "text/plain": "\n".join(f"{name}: {summary_line(data)}" for name, data in runs.items()),
        "text/html": "".join(f"<h4>Run {n}</h4>{fallback_html(data)}" for n, data in runs.items()),
    }
