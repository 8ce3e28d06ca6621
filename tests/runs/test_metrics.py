"""Each way that the table of metrics can merge, against plain Python, in memory and from disk."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from scalewidget import Run, Tracker
from scalewidget.data import prune, table
from scalewidget.data.layout import Layout
from scalewidget.data.metrics import METRICS, Metric
from scalewidget.data.records import Placement, Scalar, Shard
from scalewidget.data.run_data import RunData
from scalewidget.data.trace import Node, Trace

from ..data.samples import ABSENT, UNKNOWN, vector
from .samples import LAYOUT, net, series, write

PLAIN = {
    "mean": fmean,
    "sum": sum,
    "max": max,
    "min": min,
    "norm": lambda values: math.hypot(*values),
    "rms": lambda values: math.sqrt(fmean(v * v for v in values)),
}


@pytest.fixture
def define(monkeypatch):
    return lambda **how: monkeypatch.setitem(METRICS, "m", Metric("m", "M", "layers", **how))


def every_way(path, records):
    """The run live, logged and saved."""
    (data := RunData()).add(*records)
    write(path / "log", records)
    Run._of(data).save(path / "saved")
    return Run._of(data), Run.load(path / "log"), Run.load(path / "saved")


def at(run, step):
    rows = run.history(steps=step)
    return dict(zip(rows["name"], rows["value"], strict=True))


@pytest.mark.parametrize("how", ["norm", "sum", "max", "min"])
def test_module_totals(tmp_path, define, how):
    define(modules=how)
    rows = [[-1, -3, 2], [-1, ABSENT, ABSENT], [-1, -3, UNKNOWN]]
    records, total = [vector(n, "m", LAYOUT, row) for n, row in enumerate(rows)], PLAIN[how]
    a = {"a.weight": -1, "a.bias": -3, "a": total([-1, -3])}
    for run in every_way(tmp_path, records):
        assert at(run, 0) == pytest.approx(a | {"b.weight": 2, "b": 2, "": total([-1, -3, 2])})
        assert at(run, 1) == {"a.weight": -1, "a": total([-1]), "": total([-1])}
        assert at(run, 2) == pytest.approx(a)


def test_a_ratio_of_norms(tmp_path, define):
    define(modules="ratio")
    for run in every_way(tmp_path, [vector(1, "m", LAYOUT, [-1, 2, UNKNOWN], [1, 4, 1])]):
        assert at(run, 1) == pytest.approx({"a.weight": -1, "a.bias": 0.5, "a": (5 / 17) ** 0.5})


def test_a_module_with_a_value_of_its_own_is_among_its_members(tmp_path, define):
    define(modules="max")
    records = [vector(1, "m", Layout(("a", "a.b", "c", "")), [-2, -5, -7, -9])]
    for run in every_way(tmp_path, [*records, vector(2, "m", Layout(("",)), [-1])]):
        assert (at(run, 1), at(run, 2)) == ({"a": -2, "a.b": -5, "c": -7, "": -2}, {"": -1})


def test_a_total_goes_when_its_step_is_reported_again_with_an_unknown_member():
    run = Run._of(RunData())
    for last in (12, UNKNOWN):
        run._data.add(vector(1, "grad_norm", LAYOUT, [3, 4, last]))
        assert at(run, 1).get("") == (13 if last == 12 else None)


@pytest.mark.parametrize("how", PLAIN)
def test_ranks_merge_as_the_table_says(tmp_path, define, how):
    define(ranks=how)
    values = [-1.0, -4.0, 2.5]
    for rank, value in enumerate(values):
        rows = [
            [value, -1, ABSENT],
            [value if rank else ABSENT, UNKNOWN if rank == 1 else 1, ABSENT],
        ]
        records = [vector(step, "m", LAYOUT, row) for step, row in enumerate(rows)]
        place = Placement(rank, 3, {"a.weight": Shard(rank, 3)})
        write(tmp_path, [*records, Scalar(2, "m", value)], place)
    run, merge = Run.load(tmp_path), PLAIN[how]
    replicated = -3 if how == "sum" else -1
    # A norm needs every shard, and takes the first replica. The others take the ranks with a value.
    second = {"a.bias": 1} if how == "norm" else {"a.weight": merge(values[1:])}
    assert at(run, 0) == pytest.approx({"a.weight": merge(values), "a.bias": replicated})
    assert at(run, 1) == pytest.approx(second)
    assert at(run, 2) == pytest.approx({"": values[0] if how == "norm" else merge(values)})


def test_counts_weigh_a_root_mean_square(tmp_path, define):
    define(ranks="rms")
    for rank, (value, count) in enumerate([(-1, 3), (5, 1)]):
        write(
            tmp_path, [vector(1, "m", Layout(("a",)), [value], None, [count])], Placement(rank, 2)
        )
    assert at(Run.load(tmp_path), 1) == pytest.approx({"a": PLAIN["rms"]([-1, -1, -1, 5])})


def test_minus_one_survives_thinning(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "RECENT_ROWS", (256, 256))
    records = [vector(n, "m", LAYOUT, [-1 if n == 7 else 0, -1, ABSENT]) for n in range(2000)]
    live, _, saved = every_way(tmp_path, records)
    for run in (live, saved):
        assert series(run, "m", "a.weight")[7] == -1
        assert set(series(run, "m", "a.bias").values()) == {-1}
        assert len(series(run, "m", "a.bias")) < 1000
        assert series(run, "m", "b.weight") == {}


def test_a_groups_learning_rate_of_minus_one(tmp_path):
    model = net()
    optimizer = torch.optim.SGD([{"params": model[i].parameters()} for i in (0, 2)], 0.5)
    optimizer.param_groups[1]["lr"] = -1.0
    with Tracker(model, log_dir=tmp_path) as tracker:
        model(torch.ones(1, 6)).sum().backward()
        optimizer.step()
    for run in (tracker.run, Run.load(tmp_path)):
        assert (series(run, "lr", "0.bias"), series(run, "lr", "2.bias")) == ({1: 0.5}, {1: -1})


def test_extras_are_stored_merged_and_pruned(tmp_path):
    nodes = tuple(Node(name, "", "neg", "activation", (), "float32") for name in "xy")
    extras = {"x": {"heads": (-1.0, 0.1, math.inf, math.nan)}}
    trace = Trace(1, nodes, (None, None), (None, None), extras=extras)
    for run in every_way(tmp_path, [trace]):
        np.testing.assert_equal(run._trace(1).extras, extras)
    other = {"x": {"heads": (5.0,)}, "y": {"experts": ()}}
    for rank, own in enumerate([extras, other]):
        write(tmp_path / "ranks", [replace(trace, extras=own)], Placement(rank, 2))
    merged = Run.load(tmp_path / "ranks")._trace(1)
    np.testing.assert_equal(merged.extras, other | extras)
    assert merged.by_rank[1].extras == other
    assert prune.without(merged, lambda node: node.id == "x").extras == {"y": {"experts": ()}}
