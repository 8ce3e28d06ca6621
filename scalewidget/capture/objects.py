"""Looks inside the user's Python objects without running any of their code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_cached: Callable[[Callable], Callable[[Any], Any]] = functools.lru_cache(maxsize=1024)


@_cached
def native_base(kind: Any) -> Any:
    """The nearest class that is not written in Python: `object`, `dict`, a generator's, …

    All the rest of an instance's state is in its attributes.
    """
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        if base.__module__ != "typing"  # `Generic` is native from Python 3.12, and holds nothing
    )


@_cached
def _slots(kind: Any) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in kind.__mro__
        for name, member in (vars(base).items() if "__slots__" in vars(base) else ())
        if isinstance(member, MemberDescriptorType)
    }


def own_dict(value: object) -> dict[str, Any]:
    """Its `__dict__` itself, or an empty one."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def slot_values(value: object) -> dict[str, Any]:
    found = {}
    for name, slot in _slots(type(value)).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def set_slots(value: object, wanted: dict[str, Any]) -> None:
    """Those that `wanted` lacks are emptied."""
    held = slot_values(value)
    for name, slot in _slots(type(value)).items():
        if name in wanted:
            slot.__set__(value, wanted[name])
        elif name in held:
            slot.__delete__(value)
