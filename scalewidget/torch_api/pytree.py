"""torch's walker of nested containers. It has no public name, but libraries register with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .features import Loss, find, need


def _flatten_with_path(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list, None]:
    """Stands in for torch's, but knows only sequences and mappings."""
    if is_leaf(tree) or not isinstance(tree, (tuple, list, Mapping)):
        return [((), tree)], None
    found = []
    for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        found += [((key, *path), leaf) for path, leaf in _flatten_with_path(item, is_leaf)[0]]
    return found, None


def _leaves(tree: Any, is_leaf: Callable[[Any], bool]) -> list:
    return [leaf for _, leaf in _flatten_with_path(tree, is_leaf)[0]]


tree_flatten_with_path = find("utils._pytree.tree_flatten_with_path") or _flatten_with_path
tree_leaves = find("utils._pytree.tree_leaves") or _leaves
tree_map = need("utils._pytree.tree_map", Loss.OWN_PASSES)


def key_text(key: Any) -> str:
    """One step of a path, as a bare index, key or attribute name."""
    return str(next((getattr(key, f) for f in ("idx", "key", "name") if hasattr(key, f)), key))
