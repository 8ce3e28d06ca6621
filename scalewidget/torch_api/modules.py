"""A module's own tables. The public iterators name everything, which is too slow for each step."""

from __future__ import annotations

from collections.abc import MutableMapping
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .distributed import shards_behind
from .dynamo import COMPILED_CALL
from .features import Loss, lose

_SAMPLE = nn.Module()
if not hasattr(_SAMPLE, "_buffers"):
    lose(Loss.OWN_PASSES, "torch.nn.Module._buffers")


def _named_parameters(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _named_children(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_children())


_parameters = attrgetter("_parameters") if hasattr(_SAMPLE, "_parameters") else _named_parameters
_children = attrgetter("_modules") if hasattr(_SAMPLE, "_modules") else _named_children


def members(module: nn.Module) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    """A module's own parameters and its children, with those it holds twice listed twice."""
    parameters = [(name, p) for name, p in _parameters(module).items() if p is not None]
    return parameters, [(name, m) for name, m in _children(module).items() if m is not None]


def scan_modules(root: nn.Module) -> tuple[list[Any], list[object], bool]:
    """Every parameter slot, a value that changes whenever a name or a tie does, and whether
    `compile()` was called on any module."""
    modules: list[Any] = [root]
    slots: list[Any] = []
    shape: list[object] = []
    seen, compiled = {id(root), id(None)}, False
    for module in modules:
        compiled = compiled or getattr(module, COMPILED_CALL, None) is not None
        if parameters := _parameters(module):
            shape += parameters.keys()
            slots += parameters.values()
        if children := _children(module):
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
