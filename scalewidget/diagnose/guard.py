"""Keeps a rule that raises from taking the other rules' findings with it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..data.records import LOCAL
from ..data.run_data import RunData
from .registry import RULES
from .rule import Rule

_logger = logging.getLogger("scalewidget")


class Guard:
    def __init__(self, data: RunData) -> None:
        self._data = data
        self._dropped: set[str] = set()

    def rules(self, kind: type[Rule]) -> list[Rule]:
        """The rules of this sort that have not failed."""
        return [rule for rule in RULES if isinstance(rule, kind) and rule.name not in self._dropped]

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """An error in the block ends the block, and drops the rule of this name."""
        try:
            yield
        except Exception as error:
            self._drop(name, error)

    def _drop(self, name: str, error: Exception) -> None:
        if name not in self._dropped:
            self._dropped.add(name)
            _logger.debug("The error of a rule", exc_info=error)
            self._data.warn(
                f"{LOCAL}rule/{name}",
                f"The diagnosis rule {name!r} failed ({type(error).__name__}: {error}), so its "
                "findings may be missing or out of date. The other rules go on.",
            )
