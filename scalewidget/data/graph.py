"""The autograd graph as plain data: no tensor or `grad_fn` is kept alive by it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Saved(NamedTuple):
    """One thing that a function saved for backward."""

    name: str
    #: A tensor's shape and dtype, any other value's repr, or why it is unknown.
    text: str
    #: Memory that backward keeps alive: 0 for a parameter, or for storage already counted.
    bytes: int = 0


@dataclass(frozen=True, slots=True)
class GraphNode:
    #: The `grad_fn`'s class name, a leaf's name (or ""), or "output".
    label: str
    #: "function" is a `grad_fn`, "leaf" an `AccumulateGrad`, "output" a tensor backward starts at.
    kind: Literal["function", "leaf", "output"]
    #: The index in `Trace.nodes` of the tensor whose op made this node, or None.
    row: int | None = None
    saved: tuple[Saved, ...] = ()


class Edge(NamedTuple):
    """Data flows from `source` to `target`, both indices into `Graph.nodes`."""

    source: int
    target: int
    shape: tuple[int, ...] | None


@dataclass(frozen=True, slots=True)
class Graph:
    """Nodes are in execution order: an edge's source comes before its target."""

    nodes: tuple[GraphNode, ...] = ()
    edges: tuple[Edge, ...] = ()
