"""What it costs to keep the findings up to date, early and late in a run of 1,000 layers."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from scalewidget import Tracker
from scalewidget.data.layout import Layout
from scalewidget.data.records import Scalar, Vector
from scalewidget.data.run_data import RunData
from scalewidget.diagnose import Diagnosis

from .harness import Report, interleave

LAYERS = 1000
#: Steps of 1 ms between two updates of the widget.
BURST = 200


def growing(steps: int) -> Callable[[], float]:
    """A run of this many steps. Each call adds a burst, and gives the seconds of diagnosis."""
    data, rng = RunData(), np.random.default_rng(0)
    diagnosis = Diagnosis(data)
    layout = Layout(tuple(f"layers.{i}.weight" for i in range(LAYERS)))
    norms = rng.lognormal(0, 0.3, (BURST, LAYERS))

    def burst() -> float:
        for step, row in enumerate(norms, (data.last_step or 0) + 1):
            data.add(Vector(step, "grad_norm", layout, row), Scalar(step, "loss", 5 + row[0]))
        assert data.history.tables  # the widget's feed has filed the new steps before it asks
        return seconds(diagnosis.findings)

    for _ in range(steps // BURST):
        burst()
    return burst


def new_trace() -> Callable[[], float]:
    model = nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(8, 8), nn.Tanh())))
    with Tracker(model, inputs=torch.randn(4, 8)) as tracker:
        trace = tracker.run._data.traces[0]

    def judge() -> float:
        data = RunData()
        data.add(replace(trace))
        return seconds(Diagnosis(data).findings)

    return judge


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> int:
    times = interleave({"early": growing(2_000), "late": growing(100_000), "trace": new_trace()})
    report = Report()
    report.add(f"an update after {BURST} new steps, at step 100,000", times["late"] * 1e3, "ms")
    report.add("the same, over that at step 2,000", times["late"] / times["early"], at_most=2)
    report.add(f"a new trace of {LAYERS:,} layers", times["trace"] * 1e3, "ms")
    return report.exit_code


if __name__ == "__main__":
    sys.exit(main())
