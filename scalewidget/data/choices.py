"""Checking an argument that has a few valid values, or must be a whole number."""

from __future__ import annotations

import numbers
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


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)
