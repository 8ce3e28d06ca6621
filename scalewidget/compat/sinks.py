"""Where an `Observer` sends what it logs."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..data.records import Histogram
from ..data.sink import dropped, warn
from ..measure.distribution import Bins
from ..sinks.logger import Logger
from ..sinks.wandb import Wandb
from ..tracker import Tracker
from .tensorboard_writer import Binned, TensorboardWriter


class Destination:
    """The argument `sink`, as the user gave it. None stands for the active wandb run, if any."""

    def __init__(self, sink: Any) -> None:
        known = sink is None or isinstance(sink, TensorboardWriter) or _tracker_of(sink) is not None
        if not known and not callable(getattr(sink, "log", None)):
            raise TypeError(
                "sink must be a ScaleWidget, a Tracker, a TensorboardWriter or an object with "
                f"log(dict), not a {type(sink).__name__}."
            )
        self.sink, self._failed = sink, False

    def send(self, scalars: Mapping[str, Tensor], histograms: Mapping[str, Binned]) -> dict:
        """Returns what was logged."""
        logged = {**scalars, **{name: Bins(h.counts, h.edges) for name, h in histograms.items()}}
        if (tracker := _tracker_of(self.sink)) is not None:
            tracker.record(scalars)
            if (session := tracker._session) is not None and histograms:
                tracker._data.add(*(_record(session.latest_step, *h) for h in histograms.items()))
        elif isinstance(self.sink, TensorboardWriter):
            self.sink._add_scalars(scalars)
            self.sink._write(histograms)
        elif logged and not self._failed and (logger := self._logger()):
            try:
                logger.write(0, logged)  # these two count their own steps
            except Exception as error:
                self._failed = True
                warn(dropped(logger if self.sink is None else self.sink, error))
        return logged

    def _logger(self) -> Logger | Wandb | None:
        sink, wandb = self.sink, sys.modules.get("wandb")  # with no import there is no run
        if sink is None:
            return None if getattr(wandb, "run", None) is None else Wandb(wandb)
        is_wandb = sink is wandb or type(sink).__module__.partition(".")[0] == "wandb"
        return Wandb(sink) if is_wandb else Logger(sink)


def _record(step: int, name: str, binned: Binned) -> Histogram:
    return Histogram(step, name, binned.edges.copy(), binned.counts.astype(float))


def _tracker_of(sink: Any) -> Tracker | None:
    widgets = sys.modules.get("scalewidget.widget")  # not imported here: it loads ipywidgets
    if widgets is not None and isinstance(sink, widgets.ScaleWidget):
        return sink._live("record")
    return sink if isinstance(sink, Tracker) else None
