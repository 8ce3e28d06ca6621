"""A sink for any object that has `log(dict)`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .keyed import KeyedSink


class Logger(KeyedSink):
    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._logger.log(dict(values))
