"""How a trace's tensors would fit a number format, as a DataFrame."""

from __future__ import annotations

import pandas as pd

from ..data.formats import Fit, fit, format_named, loss_scales
from ..data.trace import LOSS_MODULE, Trace

COLUMNS = (
    *("id", "module", "op", "kind", "direction", "dtype", "numel"),
    *(name + bound for name in Fit._fields for bound in ("", "_min", "_max")),
)


def format_fit_table(trace: Trace, fmt: object) -> pd.DataFrame:
    """A row for each measured tensor and direction. Gradients carry the step's loss scale."""
    target = format_named(fmt)
    rows = []
    for node, fwd, bwd in zip(trace.nodes, trace.fwd, trace.bwd, strict=True):
        for direction, stats, scale in (("fwd", fwd, 1.0), ("bwd", bwd, trace.loss_scale)):
            if stats is not None:
                facts = [node.id, node.module, node.op, node.kind, direction, node.dtype]
                shares = [value for share in fit(stats, target, scale) for value in share]
                rows.append([*facts, stats.numel, *shares])
    table = pd.DataFrame(rows, columns=list(COLUMNS))
    # Mixed precision keeps the loss in float32.
    gradients = [
        stats
        for node, stats in zip(trace.nodes, trace.bwd, strict=True)
        if stats is not None and node.shape and not node.view and node.module != LOSS_MODULE
    ]
    table.attrs.update(format=target.name, loss_scales=loss_scales(gradients, target))
    return table
