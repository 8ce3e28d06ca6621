"""The TypeScript in js/state, run under Node on the bytes that Python really sends."""

import json
import math
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

from scalewidget.data.layout import Layout
from scalewidget.data.records import Notice, Scalar, Vector
from scalewidget.data.run_data import RunData
from scalewidget.data.stats import SCALE_METRICS
from scalewidget.views.feed import Feed, Feeds

from ..browser.lab import ROOT
from ..browser.samples import stack_trace, stats_of

_PRINT = """
console.log(JSON.stringify(result, (_, value) => {
  if (value instanceof Map) return Object.fromEntries(value);
  if (ArrayBuffer.isView(value)) return [...value];
  return typeof value === "number" && !Number.isFinite(value) ? String(value) : value;
}));
"""


def run_typescript(source):
    """The value of `result`, with non-finite numbers as text."""
    options = {"cwd": ROOT, "text": True, "check": True, "stdout": subprocess.PIPE}
    esbuild = [ROOT / "node_modules/.bin/esbuild", "--bundle", "--loader=ts"]
    script = subprocess.run(esbuild, input=source + _PRINT, **options).stdout
    return json.loads(subprocess.run(["node"], input=script, **options).stdout)


def received(snapshot, *increments, part="run"):
    updates = [[list(frame) for frame in frames] for frames in (snapshot, *increments)]
    return run_typescript(f"""
        import {{ Receiver }} from "./js/state/receiver";
        const receiver = new Receiver();
        {json.dumps(updates)}.forEach((frames, i) => {{
          // As in a real message, a frame starts at an odd place in a larger buffer.
          const views = frames.map((b) => new DataView(new Uint8Array([9, ...b]).buffer, 1));
          receiver[i ? "increment" : "snapshot"]({{ seq: i + 1, frames: views }});
        }});
        const result = receiver.{part};
    """)


def test_a_trace_arrives_whole():
    values = np.array([0.0, 0.75, -3.0, 2.5, 1e-40, math.nan, math.inf])
    trace = stack_trace(blocks=1, step=7)
    trace = replace(trace, fwd=(stats_of(values), *trace.fwd[1:]), bwd=(None, *trace.bwd[1:]))
    data = RunData()
    data.add(trace, Notice("key", "naïve <b>"))
    run = received(Feed(data).snapshot())

    assert run["status"]["notices"] == ["naïve <b>"]
    (got,) = run["traces"]
    assert got["step"] == 7
    assert got["shapes"] == [list(node.shape) for node in trace.nodes]
    nodes = got["structure"]["nodes"]
    assert [node["id"] for node in nodes] == [node.id for node in trace.nodes]
    assert nodes[0]["consumers"] == [2, 4]
    assert nodes[2]["source"] == {**trace.nodes[2].source._asdict(), "place": "model.py:12"}
    assert got["bwd"][0] is None

    stats, finite = got["fwd"][0], values[:5]
    expected = {
        **{"numel": 7, "zeros": 1, "nans": 1, "infs": 1, "abs_min": 0, "abs_min_nonzero": 1e-40},
        **{"abs_max": 3, "std": finite.std(ddof=1), "rms": np.sqrt(np.mean(finite**2))},
        **{"mean_abs": np.abs(finite).mean(), "abs_mean": abs(finite.mean())},
    }
    assert set(SCALE_METRICS) <= expected.keys()
    assert {name: stats[name] for name in expected} == pytest.approx(expected, rel=1e-12, abs=0)
    bins = {stats["expLow"] + i: count for i, count in enumerate(stats["expCounts"]) if count}
    assert bins == {-133: 1, -1: 1, 1: 2}


def test_increments_extend_the_series():
    data, layout = RunData(), Layout(("a.weight", "a.bias"))
    feed, updates = Feed(data), []
    for step, loss in enumerate([2.5, math.nan, math.inf], 1):
        data.add(
            Scalar(step, "loss", loss), Vector(step, "grad_norm", layout, np.r_[3, 4.0] * step)
        )
        updates.append(feed.increment())
    run = received(*updates)

    losses = [(row["first"], *row["low"], *row["marks"]) for row in run["model"]["loss"]["rows"]]
    assert losses == [(1, 2.5, 0), (2, "NaN", 1), (3, "NaN", 2)]
    norms = run["layers"]["grad_norm"]
    assert [row["low"][norms["columns"]["a"]] for row in norms["rows"]] == [5, 10, 15]


def test_format_limits_are_torchs():
    data = RunData()
    data.add(stack_trace(blocks=1))
    formats = received(Feed(data).snapshot())["traces"][0]["structure"]["formats"]
    # torch has no finfo for FP4. Its magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    expected = {"float4_e2m1fn": (6, 1, 0.5)}
    integers = {8: torch.int8, 16: torch.int16, 32: torch.int32, 64: torch.int64}
    for name in formats.keys() - expected.keys():
        info = torch.finfo(dtype := getattr(torch, name))
        lowest_bit = torch.ones(1, dtype=integers[info.bits]).view(dtype)
        expected[name] = (info.max, info.smallest_normal, lowest_bit.double().item())
    limits = ("max", "smallestNormal", "smallestSubnormal")
    assert {name: tuple(f[key] for key in limits) for name, f in formats.items()} == expected
    assert {"float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"} <= formats.keys()


def test_a_layers_value_keeps_its_sign_and_its_size():
    data, layout = RunData(), Layout(("a", "b", "c"))
    rows = {"usual": [-1, -0.25, -math.inf], "extreme": [-1e300, 1e-300, 0]}
    data.add(*(Vector(1, name, layout, np.array(row, float)) for name, row in rows.items()))
    layers = received(Feed(data).snapshot())["layers"]
    (usual,), (extreme,) = (layers[name]["rows"] for name in rows)
    assert (usual["low"], usual["marks"]) == ([-1, -0.25, "NaN"], [0, 0, 6])
    assert extreme["low"] == rows["extreme"]


def test_eight_runs_travel_together():
    runs = [RunData() for _ in range(8)]
    feeds = Feeds([Feed(data) for data in runs])
    snapshot = feeds.snapshot()
    for index, data in enumerate(runs):
        data.add(Scalar(1, "loss", index))
    got = received(snapshot, feeds.increment(), part="runs")
    assert [run["model"]["loss"]["rows"][0]["low"] for run in got] == [[i] for i in range(8)]
