"""Checking an argument that has a few valid values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from .words import suggestion

_T = TypeVar("_T")


def one_of(what: str, given: Any, valid: Iterable[_T]) -> _T:
    choices = list(valid)
    if given not in choices:
        hint = suggestion(str(given)[:100], [c for c in choices if isinstance(c, str)])
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"Unknown {what} {given!r:.60}. Use one of {listed}.{hint}")
    return choices[choices.index(given)]
