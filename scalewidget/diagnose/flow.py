"""A trace read as a graph: what several rules need to know about it, worked out once."""

from __future__ import annotations

from functools import cached_property

from ..data.stats import Stats
from ..data.trace import Node, Trace

_CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16"})


def is_bad(stats: Stats | None) -> bool:
    return stats is not None and bool(stats.nans or stats.infs)


def is_zero(stats: Stats | None) -> bool:
    return stats is not None and 0 < stats.zeros == stats.numel


def op_name(node: Node) -> str:
    """An op and its in-place form are the same to the rules."""
    return node.op.rstrip("_")


class Flow:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.nodes, self.fwd, self.bwd = trace.nodes, trace.fwd, trace.bwd

    @cached_property
    def consumers(self) -> list[list[int]]:
        consumers: list[list[int]] = [[] for _ in self.nodes]
        for i, node in enumerate(self.nodes):
            for producer in node.producers:
                consumers[producer].append(i)
        return consumers

    @cached_property
    def parameters(self) -> dict[str, int]:
        return {node.id: i for i, node in enumerate(self.nodes) if node.kind == "parameter"}

    @cached_property
    def has_gradients(self) -> bool:
        return any(self.bwd)

    @cached_property
    def layers(self) -> dict[int, list[int]]:
        """For each weight matrix in order of use, the results of the ops that apply it."""
        weights: dict[int, int] = {}  # a weight, or a view or cast of it, to the weight
        layers: dict[int, list[int]] = {}
        for i, node in enumerate(self.nodes):
            if node.kind == "parameter":
                if len(node.shape) > 1:
                    weights[i] = i
            elif read := [weights[p] for p in node.producers if p in weights]:
                if not (node.view or node.op in _CASTS):
                    layers.setdefault(read[0], []).append(i)
                elif node.producers[0] in weights:
                    weights[i] = read[0]
        return layers

    @cached_property
    def seeded(self) -> bool:
        """Backward started from a made-up gradient, whose size means nothing."""
        trace = self.trace
        return trace.origin == "probe" and any(self.nodes[root].shape for root in trace.roots)

    def hides_after(self, index: int) -> bool:
        """Whether an op with no row (`include`, `exclude`) may read it."""
        if any(self.nodes[reader].indirect for reader in self.consumers[index]):
            return True
        nodes = self.trace.graph.nodes  # with the loss hidden too, only autograd shows it
        return any(
            nodes[source].row == index and nodes[to].row is None and nodes[to].kind == "function"
            for source, to, _ in self.trace.graph.edges
            if index in self.trace.roots and self.nodes[index].shape
        )

    def feeding_parameters(self, index: int) -> list[int]:
        """The parameters of the nearest op before this one that has any."""
        seen, frontier = {index}, [index]
        while frontier:
            frontier = [p for i in frontier for p in self.nodes[i].producers if p not in seen]
            frontier = list(dict.fromkeys(frontier))
            seen.update(frontier)
            if found := [i for i in frontier if self.nodes[i].kind == "parameter"]:
                return found
        return []
