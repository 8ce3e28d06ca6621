"""Where an `Observer` sends what it logs."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..data.records import Histogram
from ..data.stats import Stats
from ..measure.distribution import Bins
from ..tracker import Tracker
from .tensorboard_writer import TensorboardWriter


class Binned(NamedTuple):
    bins: Bins
    stats: Stats


def check_sink(sink: Any) -> None:
    known = sink is None or isinstance(sink, TensorboardWriter) or _tracker_of(sink) is not None
    if not known and not callable(getattr(sink, "log", None)):
        raise TypeError(
            "sink must be a ScaleWidget, a Tracker, a TensorboardWriter or an object with "
            f"log(dict), not a {type(sink).__name__}."
        )


def send(sink: Any, scalars: Mapping[str, Tensor], histograms: Mapping[str, Binned]) -> dict:
    """Returns what was logged. With no sink, it goes to the active wandb run if there is one."""
    logged = {**scalars, **{name: binned.bins for name, binned in histograms.items()}}
    wandb: Any = sys.modules.get("wandb")  # there is no run unless the user has imported it
    if sink is None and getattr(wandb, "run", None) is not None:
        sink = wandb
    if sink is None or not logged:
        return logged
    if (tracker := _tracker_of(sink)) is not None:
        tracker.record(scalars)
        if (session := tracker._session) is not None and histograms:
            tracker._data.add(*(_record(session.latest_step, *h) for h in histograms.items()))
    elif isinstance(sink, TensorboardWriter):
        sink._add_scalars(scalars)
        for name, binned in histograms.items():
            sink._add_bins(name, *binned)
    elif sink is wandb or type(sink).__module__.partition(".")[0] == "wandb":
        bins = {name: wandb.Histogram(np_histogram=b.bins) for name, b in histograms.items()}
        sink.log({**scalars, **bins})
    else:
        sink.log(dict(logged))
    return logged


def _record(step: int, name: str, binned: Binned) -> Histogram:
    return Histogram(step, name, binned.bins.edges.copy(), binned.bins.counts.astype(float))


def _tracker_of(sink: Any) -> Tracker | None:
    widgets = sys.modules.get("scalewidget.widget")  # not imported here: it loads ipywidgets
    if widgets is not None and isinstance(sink, widgets.ScaleWidget):
        return sink._live("record")
    return sink if isinstance(sink, Tracker) else None
