"""`plot` and `visualiser`, with the signatures that unit_scaling gives them."""

from __future__ import annotations

import inspect
import math
import numbers
import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..batches import text_batch
from ..batches.tokens import Tokens
from ..capture.rerun.probe import probe
from ..capture.tree import ModelTree, matches
from ..data import prune
from ..data.choices import one_of
from ..data.trace import Trace
from .example_batch import CONFIGURATION, DATASET, example_texts
from .scale_graphs import METRICS, checked, prune_same_scale_tensors

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ROWS = 3_000


def plot(
    g: Trace,
    title: str = "",
    metric: str = "mean_abs",
    prune_same_scale: bool = True,
    show_arrows: bool = True,
    show_error_bars: bool = True,
    show_zero_tensors: bool = False,
    xmin: float | None = None,
    xmax: float | None = None,
    *,
    include: str | Iterable[str] | None = None,
) -> Axes:
    """A matplotlib figure of every tensor's scale, forward and backward, a row each.

    Args:
        g: From `track_scales(model).scales_graph()`.
        metric: `mean_abs`, `abs_mean`, `std`, `abs_max`, `abs_min` or `numel`.
        prune_same_scale: Leave out ops that change no scale, such as views.
        show_arrows: From each producer to its consumers, and back for gradients.
        show_error_bars: From the smallest magnitude that is not zero to the largest.
        show_zero_tensors: Mark values of zero at the left edge.
        xmin, xmax: The axis's limits. A value beyond one is marked at that edge.
        include: Glob patterns on module paths, to draw a part of the model.
    """
    from ..views.scale_plot import Limit, draw

    metric = _checked_options(metric, xmin, xmax)
    trace = prune_same_scale_tensors(g) if prune_same_scale else checked(g)
    if include is not None:
        patterns = [include] if isinstance(include, str) else list(include)
        trace = prune.without(trace, lambda node: not matches(node.module, patterns))
    if not trace.nodes:
        where = "" if include is None else f" in modules that match {include!r:.80}"
        raise ValueError(f"There are no floating-point tensors to plot{where}.")
    if len(trace.nodes) > MAX_ROWS:
        raise ValueError(
            f"A plot holds at most {MAX_ROWS:,} tensors, not {len(trace.nodes):,}. Choose a part "
            "with include=, or use ScaleWidget."
        )
    half, e4 = torch.finfo(torch.float16), torch.finfo(torch.float8_e4m3fn)
    limits = [
        Limit(half.smallest_normal, "FP16, FP8 E5\nmin normal", wide=True),
        Limit(e4.smallest_normal, "FP8 E4\nmin normal", wide=False),
        Limit(e4.max, "FP8 E4\nmax", wide=False),
        Limit(half.max, "FP16\nmax", wide=True),
    ]
    counts = metric == "numel"  # no magnitude, so formats and extremes don't apply
    return draw(
        trace,
        metric,
        title=title,
        xlabel=METRICS[metric],
        limits=[] if counts else limits,
        arrows=show_arrows,
        whiskers=show_error_bars and not counts,
        zeros=show_zero_tensors,
        xmin=xmin,
        xmax=xmax,
    )


def visualiser(
    model: nn.Module,
    tokenizer: Any,
    batch_size: int,
    seq_len: int,
    backward: bool = True,
    dataset_path: str | os.PathLike[str] = DATASET,
    dataset_name: str | None = CONFIGURATION,
    **plot_kwargs: Any,
) -> Axes:
    """Runs a model on the texts that `example_batch` picks, and returns their `plot`.

    It takes Hugging Face models, and those called as `output, loss = model(inputs, labels)`. The
    model, its gradients, the tokenizer and the random generators are left as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    # Mistakes are refused before the text loads and the model runs.
    Tokens(tokenizer)
    options = inspect.signature(plot).bind(None, **plot_kwargs).arguments
    _checked_options(options.get("metric", "mean_abs"), options.get("xmin"), options.get("xmax"))

    texts = example_texts(batch_size, seq_len, dataset_path, dataset_name)
    batch = text_batch(model, tokenizer, texts=texts, batch_size=batch_size, seq_len=seq_len)
    records = probe(ModelTree(model), batch.args, batch.kwargs, None, backward, batch.notices)
    trace = next(record for record in records if isinstance(record, Trace))
    for notice in trace.notices:
        warnings.warn(notice, stacklevel=2)
    return plot(trace, **plot_kwargs)


def _checked_options(metric: str, xmin: Any, xmax: Any) -> str:
    """Returns the metric's short name."""
    for name, limit in (("xmin", xmin), ("xmax", xmax)):
        if limit is not None and not (
            isinstance(limit, numbers.Real) and 0 < float(limit) < math.inf
        ):
            raise ValueError(f"{name} must be above 0 and finite on a log axis, not {limit!r:.60}.")
    if None not in (xmin, xmax) and xmin >= xmax:
        raise ValueError(f"xmin ({xmin}) must be below xmax ({xmax}).")
    short = {full: name for name, full in METRICS.items()}
    return one_of("metric", short.get(metric, metric), METRICS)
