"""What the browser works out equals Python's tables, on one trace sent as real frames."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from scalewidget.data.formats import FORMATS, Fit
from scalewidget.data.run_data import RunData
from scalewidget.data.stats import SCALE_METRICS
from scalewidget.data.trace import LOSS_MODULE
from scalewidget.views.feed import Feed
from scalewidget.views.format_fit import format_fit_table
from scalewidget.views.tables import scales_table

from ..browser.samples import stack_trace, stats_of
from .test_decoder import run_typescript

_BROWSER = """
import { fitOf, lossScales, scaledGradients } from "./js/state/fit";
import { heldScale } from "./js/state/flags";
import { Receiver } from "./js/state/receiver";
const receiver = new Receiver();
receiver.snapshot({ seq: 1, frames: FRAMES.map((bytes) => new Uint8Array(bytes)) });
const [trace] = receiver.run.traces;
const rows = trace.structure.nodes.flatMap(({ index }) =>
  ["fwd", "bwd"].map((direction) => ({
    stats: trace[direction][index],
    scale: heldScale(trace, direction),
    mask: direction === "fwd" && trace.masks.has(index),
  })),
);
const formats = [...trace.structure.formats].map(([name, format]) => [name, {
  fits: rows.map(({ stats, scale }) => fitOf(stats, format, scale)),
  lossScales: lossScales(scaledGradients(trace), format),
}]);
const result = { rows, formats: new Map(formats) };
"""


def samples():
    """Spreads over every format's range, values on and beside each limit, and odd tensors."""
    random = np.random.default_rng(0)
    yield from ([0.0, -1e9], [0.0, -math.inf], [], [0.0], [math.nan], [math.inf, -1.5], [5e-324])
    for fmt in list(FORMATS.values())[1:]:
        half = fmt.smallest_subnormal / 2
        for limit in (half, fmt.smallest_normal - half, fmt.max, fmt.overflows_at):
            yield [limit]
            yield [np.nextafter(limit, 0), limit, np.nextafter(limit, math.inf)]
            yield limit * random.uniform(0.3, 3, 50)
    for _ in range(40):
        yield np.exp2(random.normal(random.uniform(-40, 20), random.uniform(0.1, 25), 200))


@pytest.fixture(scope="module", params=[1.0, 65536.0, 1000.0], ids="loss scale {:g}".format)
def both(request):
    """A trace, and what the TypeScript makes of it."""
    stats = [stats_of(values) for values in samples()]
    trace = stack_trace(blocks=len(stats) // 4 + 1)
    nodes = list(trace.nodes)
    # The three kinds of gradient that the range of loss scales leaves out, each of them huge.
    for i, change in enumerate([{"view": True}, {"shape": ()}, {"module": LOSS_MODULE}], 2):
        nodes[i] = replace(nodes[i], **change)
    gradients = [stats_of([1e30] if 2 <= i <= 4 else [2.0**-i, 1e-3]) for i in range(40)]
    gradients += [s for s in stats if not s.abs_max > 1e20] * 2
    trace = replace(
        trace,
        nodes=tuple(nodes),
        fwd=tuple(stats * 2)[: len(nodes)],
        bwd=tuple(gradients)[: len(nodes)],
        loss_scale=request.param,
    )
    data = RunData()
    data.add(trace)
    frames = [list(frame) for frame in Feed(data).snapshot()]
    return trace, run_typescript(_BROWSER.replace("FRAMES", json.dumps(frames)))


def test_statistics_and_masks(both):
    trace, browser = both
    table = scales_table(trace)
    for metric in SCALE_METRICS:
        shown = [float(row["stats"][metric]) for row in browser["rows"]]
        assert shown == pytest.approx(list(table[metric]), rel=1e-14, abs=0, nan_ok=True)
    assert [row["mask"] for row in browser["rows"]] == list(table["mask"])
    assert table["mask"].any()


def test_format_fit(both):
    trace, browser = both
    assert list(browser["formats"]) == list(FORMATS)
    for name, shown in browser["formats"].items():
        table = format_fit_table(trace, name)
        for fate in Fit._fields:
            expected = table[[fate, f"{fate}_min", f"{fate}_max"]].to_numpy()
            shares = np.array([fit[fate] for fit in shown["fits"]], float)
            np.testing.assert_allclose(shares, expected, atol=1e-12, err_msg=f"{name} {fate}")
        assert (
            tuple(2.0**exponent for exponent in shown["lossScales"]) == table.attrs["loss_scales"]
        )
