"""A module's own tables. The public iterators name everything, which is too slow for each step."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from torch import Tensor, nn

from .distributed import shards_behind


def members(module: nn.Module) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    """A module's own parameters and its children, with those it holds twice listed twice."""
    parameters = [(name, p) for name, p in module._parameters.items() if p is not None]
    return parameters, [(name, m) for name, m in module._modules.items() if m is not None]


def scan_modules(root: nn.Module) -> tuple[list[Any], list[object], bool]:
    """Every parameter slot, a value that changes whenever a name or a tie does, and whether
    `compile()` was called on any module."""
    modules: list[Any] = [root]
    slots: list[Any] = []
    shape: list[object] = []
    seen, compiled = {id(root), id(None)}, False
    for module in modules:
        compiled = compiled or module._compiled_call_impl is not None
        if parameters := module._parameters:
            shape += parameters.keys()
            slots += parameters.values()
        if children := module._modules:
            for name, child in children.items():
                shape += (name, key := id(child))
                if key not in seen:
                    seen.add(key)
                    modules.append(child)
    if shards := shards_behind(modules):
        slots = [shards.get(id(slot), slot) for slot in slots]
    shape += map(id, slots)
    return slots, shape, compiled


def own_buffers(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """Assigning through the module would run the user's registration hooks."""
    return module._buffers
