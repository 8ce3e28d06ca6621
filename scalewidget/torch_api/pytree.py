"""torch's walker of nested containers. It has no public name, but libraries register with it."""

from __future__ import annotations

from typing import Any

from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map

__all__ = ["key_text", "tree_flatten_with_path", "tree_leaves", "tree_map"]


def key_text(key: Any) -> str:
    """One step of a path, as a bare index, key or attribute name."""
    return str(next((getattr(key, f) for f in ("idx", "key", "name") if hasattr(key, f)), key))
