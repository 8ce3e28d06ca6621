"""Pruning a captured pass and tabulating it, with the signatures that unit_scaling gives them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..capture.trace.ops import identify
from ..data import prune
from ..data.stats import Stats
from ..data.trace import Trace

if TYPE_CHECKING:
    import pandas as pd

METRICS = {
    "mean_abs": "mean absolute value",
    "abs_mean": "absolute mean value",
    "std": "standard deviation",
    "abs_max": "absolute maximum",
    "abs_min": "absolute minimum",
    "numel": "number of elements",
}


def prune_non_float_tensors(g: Trace) -> Trace:
    """Drops complex and quantised tensors. Integer and boolean ones are never recorded."""
    return prune.without(checked(g), lambda node: node.dtype.startswith(("complex", "q")))


def prune_same_scale_tensors(g: Trace, rtol: float = 2**-16) -> Trace:
    """Drops each tensor with one float input, whose `mean_abs` it matches in both directions."""
    if not isinstance(rtol, numbers.Real) or not rtol >= 0:
        raise ValueError(f"rtol must be a number of at least 0, not {rtol!r:.60}.")
    return prune.without_same_scale(checked(g), rtol)


def prune_selected_nodes(g: Trace, targets: Iterable[Callable | str]) -> Trace:
    """Drops the results of some ops, each given as a function, an op's name or a tensor's id."""
    listed: Iterable[Any] = [targets] if isinstance(targets, str) or callable(targets) else targets
    names = set(map(_op_name, listed))
    return prune.without(checked(g), lambda node: node.op in names or node.id in names)


def graph_to_dataframe(g: Trace) -> pd.DataFrame:
    """A `fwd` and a `bwd` row for each tensor. Where no gradient arrived, the metrics are NaN."""
    import pandas as pd

    rows = []
    for node, fwd, bwd in zip(checked(g).nodes, g.fwd, g.bwd, strict=True):
        weight = node.kind == "parameter"
        for direction, prefix, stats in (("fwd", "", fwd), ("bwd", "grad_", bwd)):
            kind = prefix + ("w" if weight else "x")
            rows.append([node.id, weight, direction, kind, *_metrics(stats)])
    columns = ["layer", "weight tensor", "direction", "tensor type", *METRICS.values()]
    return pd.DataFrame(rows, columns=columns)


def checked(g: Any) -> Trace:
    if not isinstance(g, Trace):
        raise TypeError(
            f"Expected the result of track_scales(model).scales_graph(), not a {type(g).__name__}."
        )
    return g


def _metrics(stats: Stats | None) -> list[float]:
    """The table has no column for NaNs and infinities, so they show in the metrics."""
    if stats is None:
        return [math.nan] * len(METRICS)
    values = {name: getattr(stats, name) for name in METRICS}
    if stats.nans:
        values |= dict.fromkeys(METRICS.keys() - {"numel"}, math.nan)
    elif stats.infs:
        values |= dict.fromkeys(("mean_abs", "abs_mean", "abs_max"), math.inf)
        values |= {"std": math.nan, "abs_min": stats.abs_min if stats.finite else math.inf}
    return list(values.values())


def _op_name(target: Any) -> str:
    if isinstance(target, str):
        return target
    if getattr(target, "__module__", "") == "_operator":
        target = getattr(Tensor, f"__{target.__name__}__", target)
    op = identify(target) if callable(target) and not isinstance(target, type) else None
    if op is None:
        raise TypeError(
            f"A target is a function (torch.add) or a name ('view'), not {target!r:.60}."
        )
    return op.name
