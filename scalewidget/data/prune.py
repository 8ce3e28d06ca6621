"""Traces with fewer tensors. What read a dropped tensor reads that tensor's producers instead."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from .graph import Graph
from .stats import Stats
from .trace import Node, Trace


def without(trace: Trace, unwanted: Callable[[Node], bool]) -> Trace:
    return _pruned(trace, lambda index, _: unwanted(trace.nodes[index]))


def without_same_scale(trace: Trace, rtol: float) -> Trace:
    """Drops each tensor with one producer, whose `mean_abs` it matches in both directions."""

    def same_scale(index: int, producers: tuple[int, ...]) -> bool:
        return len(producers) == 1 and (
            trace.fwd[index] is not None
            and _close(trace.fwd[index], trace.fwd[producers[0]], rtol)
            and _close(trace.bwd[index], trace.bwd[producers[0]], rtol)
        )

    return _pruned(trace, same_scale)


def _close(a: Stats | None, b: Stats | None, rtol: float) -> bool:
    if a is None or b is None:
        return a is b
    # `mean_abs` covers the finite values only, and the op that first made others must stay.
    if (bool(a.nans), bool(a.infs)) != (bool(b.nans), bool(b.infs)):
        return False
    return not (a.finite or b.finite) or math.isclose(a.mean_abs, b.mean_abs, rel_tol=rtol)


def _pruned(trace: Trace, drop: Callable[[int, tuple[int, ...]], bool]) -> Trace:
    """`drop` gets a node's index, and those of the kept nodes that now feed it."""
    stand_ins: list[tuple[int, ...]] = []
    kept: dict[int, tuple[int, ...]] = {}

    def standing_for(indices: Iterable[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(i for index in indices for i in stand_ins[index]))

    for index, node in enumerate(trace.nodes):
        producers = standing_for(node.producers)
        if not drop(index, producers):
            kept[index] = producers
        stand_ins.append((index,) if index in kept else producers)

    moved = {old: new for new, old in enumerate(kept)}
    ids = {trace.nodes[index].id for index in kept}
    return replace(
        trace,
        extras={id_: extra for id_, extra in trace.extras.items() if id_ in ids},
        nodes=tuple(
            replace(trace.nodes[index], producers=tuple(moved[i] for i in producers))
            for index, producers in kept.items()
        ),
        fwd=tuple(trace.fwd[index] for index in kept),
        bwd=tuple(trace.bwd[index] for index in kept),
        outputs={path: moved[index] for path, index in trace.outputs.items() if index in moved},
        roots=tuple(moved[index] for index in standing_for(trace.roots)),
        graph=Graph(
            tuple(
                node if node.row is None else replace(node, row=moved.get(node.row))
                for node in trace.graph.nodes
            ),
            trace.graph.edges,
        ),
    )
