"""The one table of metrics. Capture, history, rank merging, storage and every view read it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Metric:
    """Something that is measured over time."""

    name: str
    label: str
    #: "layers": parameters or modules can have values of their own. "model": only the whole has.
    scope: Literal["model", "layers"] = "model"
    #: Whether every step has it, or only the steps whose ops are captured.
    cadence: Literal["step", "capture"] = "step"
    #: How the values of several ranks become one. "norm": the L2 norm over a parameter's shards,
    #: with replicas counted once; a scalar has no shards. "rms": the root mean square, weighted
    #: by `Vector.counts` if there are any. The others cover every rank that has a value.
    ranks: Literal["mean", "sum", "max", "min", "norm", "rms"] = "mean"
    #: How a module gets a value from the names inside it, if it does. "norm": their L2 norm.
    #: "ratio": the norm of their `Vector.values` over the norm of their `Vector.over`.
    modules: Literal["norm", "ratio", "sum", "max", "min"] | None = None
    #: The axis that its charts start with. None leaves that to the values.
    axis: Literal["log", "linear"] | None = None
    unit: Literal["bytes", "seconds"] | None = None


_NORM: Any = {"scope": "layers", "ranks": "norm", "modules": "norm", "axis": "log"}
_SYSTEM: Any = {"cadence": "capture", "axis": "linear"}

#: By name, in the order of their charts.
METRICS = {
    metric.name: metric
    for metric in (
        Metric("loss", "Loss"),
        Metric("grad_norm", "Gradient norm", **_NORM),
        Metric("grad_norm_unclipped", "Unclipped gradient norm", **_NORM),
        Metric("weight_norm", "Weight norm", **_NORM),
        Metric("update_ratio", "Update ratio", "layers", "capture", "norm", "ratio", "log"),
        Metric("activation_rms", "Activation RMS", "layers", "capture", "rms", axis="log"),
        Metric("lr", "Learning rate", "layers", axis="linear"),
        Metric("loss_scale", "Loss scale", axis="log"),
        Metric("skipped", "Skipped update", ranks="max", axis="linear"),
        Metric("system/step_time", "Step time", ranks="max", unit="seconds", **_SYSTEM),
        Metric("system/memory", "Memory", ranks="max", unit="bytes", **_SYSTEM),
        Metric("system/batch_size", "Batch size", ranks="sum", **_SYSTEM),
    )
}


def metric_named(name: str) -> Metric:
    """A name that is not in the table, such as one that the user recorded, gets the defaults."""
    return METRICS.get(name) or Metric(name, name)
