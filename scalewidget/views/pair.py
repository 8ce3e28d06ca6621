"""Two runs in one dashboard. They travel side by side, and `js/compare/` does the comparing."""

from __future__ import annotations

from ..data.run_data import RunData
from .fallback import fallback_html, summary_line
from .feed import Feed
from .protocol import of_other_run


class PairFeed(Feed):
    """Run A's frames, then run B's. Findings are left to each run's own dashboard."""

    def __init__(self, data: RunData, other: RunData) -> None:
        self._other = Feed(other)
        super().__init__(data)

    def _forget(self) -> None:
        super()._forget()
        self._other._forget()

    def increment(self) -> list[bytes]:
        return [*super().increment(), *map(of_other_run, self._other.increment())]


def pair_summary(a: RunData, b: RunData) -> dict[str, str]:
    """What a notebook shows where the widget cannot run, by MIME type."""
    runs = {"A": a, "B": b}
    return {
        "text/plain": "\n".join(f"{name}: {summary_line(data)}" for name, data in runs.items()),
        "text/html": "".join(f"<h4>Run {n}</h4>{fallback_html(data)}" for n, data in runs.items()),
    }
