"""TensorBoard event files, written through `torch.utils.tensorboard`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import closing
from itertools import groupby

import numpy as np

from ..data.records import Histogram
from ..data.run_data import RunData
from ..data.stats import Stats


class EventLog:
    """One new event file in a folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from tensorboard.compat.proto.summary_pb2 import Summary
            from torch.utils.tensorboard import FileWriter
        except ImportError as error:
            raise ImportError(
                "Event files need TensorBoard. Install the extra scalewidget[tensorboard], or run "
                "`pip install tensorboard`."
            ) from error
        folder = os.path.expanduser(folder)
        os.makedirs(folder, exist_ok=True)
        self._summary, self._writer = Summary, FileWriter(folder, max_queue=1000)

    def scalars(self, step: int, values: Iterable[tuple[str, float]]) -> None:
        """As one event, which is many times faster than an event for each."""
        summary = self._summary()
        for tag, value in values:
            summary.value.add(tag=tag, simple_value=value)
        self._writer.add_summary(summary, step)

    def histogram(self, histogram: Histogram, stats: Stats | None = None) -> None:
        """Without `stats`, the extremes and the sums are those of the bins."""
        step, name, edges, counts = histogram
        total = float(counts.sum())
        if not total:
            return
        if stats is None:
            centres = edges[:-1] / 2 + edges[1:] / 2
            with np.errstate(over="ignore", invalid="ignore"):
                sums = float(counts @ centres), float(counts @ centres**2)
            low, high = edges[0], edges[-1]
        else:
            low, high = stats.min, stats.max
            sums = stats.mean * total, stats.rms * stats.rms * total
        summary = self._summary()
        bins = summary.value.add(tag=name).histo
        bins.min, bins.max, bins.num, (bins.sum, bins.sum_squares) = low, high, total, sums
        bins.bucket_limit.extend(edges[1:].tolist())
        bins.bucket.extend(counts.tolist())
        self._writer.add_summary(summary, step)

    def close(self) -> None:
        self._writer.close()


def export(data: RunData, path: str | os.PathLike[str]) -> None:
    """Tags are `<metric>` for the whole model, `<metric>/<name>` for a parameter or a module."""
    from .tables import history_table

    with closing(EventLog(path)) as log:
        with data.lock:
            table = history_table(data.history, None, None, None)
            histograms = [h for held in data.histograms.values() for h in held.values()]
        columns = (table[column].tolist() for column in ("step", "metric", "name", "value"))
        for step, rows in groupby(zip(*columns, strict=True), lambda row: row[0]):
            log.scalars(step, ((f"{m}/{name}" if name else m, v) for _, m, name, v in rows))
        for histogram in sorted(histograms, key=lambda h: h.step):
            log.histogram(histogram)
