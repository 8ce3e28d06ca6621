"""A sink for Weights & Biases."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from .keyed import KeyedSink


class Wandb(KeyedSink):
    """Takes a wandb run, or the module `wandb` for its active run. wandb counts the steps."""

    def __init__(self, run: Any) -> None:
        self._run = run

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({key: _converted(value) for key, value in values.items()})


def _converted(value: Any) -> Any:
    if not hasattr(value, "edges"):
        return value
    return sys.modules["wandb"].Histogram(np_histogram=(value.counts, value.edges))
