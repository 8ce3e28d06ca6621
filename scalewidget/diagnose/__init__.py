"""Records to findings. Private."""

from __future__ import annotations

from ..data.finding import Finding
from ..data.run_data import RunData


class Diagnosis:
    def __init__(self, data: RunData) -> None:
        self._data = data

    def findings(self) -> list[Finding]:
        return []
