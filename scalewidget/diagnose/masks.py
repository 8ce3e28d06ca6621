"""Attention masks hold -inf, or a huge negative number, on purpose. They are no fault."""

from __future__ import annotations

from ..data.stats import Stats
from .flow import Flow, op_name

#: A mask's finite stand-in for -inf is at most this.
HUGE = -1e4

#: Ops that write a value the programmer chose.
_FILLS = frozenset(
    {"masked_fill", "where", "full", "full_like", "new_full", "fill", "fill_diagonal", "tensor"}
    | {"setitem", "index_put", "index_fill", "scatter", "pad"}
)


def masks(flow: Flow) -> set[int]:
    """The nodes whose infinite or hugely negative values are all a mask's."""
    found: set[int] = set()
    for i, stats in enumerate(flow.fwd):
        if stats is not None and (stats.infs or stats.min <= HUGE) and _is_mask(flow, i, found):
            found.add(i)
    return found


def _is_mask(flow: Flow, index: int, known: set[int]) -> bool:
    node, stats = flow.nodes[index], flow.fwd[index]
    assert stats is not None
    if stats.nans or node.kind == "parameter":
        return False
    others = [s for p in node.producers if p not in known and (s := flow.fwd[p]) is not None]
    if any(s.infs or (not stats.infs and s.min <= stats.min / 2) for s in others):
        return False
    if op_name(node) in _FILLS or any(p in known for p in node.producers):
        return True
    return not node.requires_grad and _is_bare(stats)


def _is_bare(stats: Stats) -> bool:
    """Nothing but zeros and values that are hugely negative."""
    return (
        not stats.max > 0
        and not stats.abs_min_nonzero < -HUGE
        and (stats.zeros > 0 or not stats.infs)
    )
