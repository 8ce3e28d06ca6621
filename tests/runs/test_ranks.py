"""Merging, in the cases that two healthy ranks don't produce. Streams are written by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest

from scalewidget import Run
from scalewidget.capture.instruments.activations import activation_rms
from scalewidget.data.layout import Layout
from scalewidget.data.records import Placement, Scalar, Shard, Vector
from scalewidget.data.trace import Node, Trace
from scalewidget.storage import stream
from scalewidget.storage.resume import earlier
from scalewidget.storage.stored import StoredRun

from ..browser.samples import stats_of
from ..data.samples import ABSENT, vector
from .samples import LAYOUT, loss_at, norms_at, records_at, series, write, write_steps


def sharded(rank, ranks, pieces=None):
    pieces = pieces or ranks
    return Placement(rank, ranks, dict.fromkeys(LAYOUT.names, Shard(rank % pieces, pieces)))


def test_a_long_hybrid_job_adds_shards_and_counts_replicas_once(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW", 4096)
    monkeypatch.setattr("scalewidget.storage.rows.WINDOW", 2048)
    for rank in (0, 1, 2, 4, 5):  # rank 0 has the shard that rank 3 would
        records = [r for s in range(1, 500) for r in (*records_at(s), Scalar(s // 99, "epoch", s))]
        write(tmp_path, records, sharded(rank, 6, pieces=3))
    run = Run.load(tmp_path)
    expected = {step: math.sqrt(3) * np.linalg.norm(norms_at(step)) for step in range(1, 500)}
    assert series(run, "weight_norm") == pytest.approx(expected, rel=1e-12)
    assert run._data.history.series("weight_norm")[1] == pytest.approx([*expected.values()])
    assert series(run, "loss") == {step: loss_at(step) for step in range(1, 500)}
    assert series(run, "epoch") == {0: 98, 1: 197, 2: 296, 3: 395, 4: 494, 5: 499}
    assert "rank 3 wrote nothing" in run._data.notices["missing"]
    assert earlier(tmp_path, 6).data.last_step == 499


def test_a_followed_step_is_merged_again_when_a_slow_rank_adds_to_it(tmp_path):
    write_steps(tmp_path, [1, 2, 3], sharded(0, 2))
    write_steps(tmp_path, [1], sharded(1, 2))
    assert "rank 1 reached only step 1 of 3" in Run.load(tmp_path)._data.notices["missing"]
    run = StoredRun(tmp_path, following=True)
    assert run.data.history.series("weight_norm")[0].tolist() == [1]
    assert run.data.notices == {}
    write(tmp_path, [*records_at(2), Scalar(2, "loss", 0.0)], sharded(1, 2))
    run.refresh()
    assert run.data.history.series("weight_norm")[0].tolist() == [1, 2]
    assert run.data.history.series("loss")[1].tolist() == [loss_at(1), loss_at(2) / 2, loss_at(3)]


def test_a_job_may_restart_at_another_size(tmp_path):
    for rank in range(4):
        write_steps(tmp_path, [1], sharded(rank, 4))
    write_steps(tmp_path, [2])
    for rank in range(2):
        write_steps(tmp_path, [3], Placement(rank, 2))
    run = Run.load(tmp_path)
    expected = {1: 2 * norms_at(1)[2], 2: norms_at(2)[2], 3: norms_at(3)[2]}
    assert series(run, "weight_norm", "b.weight") == pytest.approx(expected)
    assert run._data.notices == {}


def test_odd_values_in_shards(tmp_path):
    for rank, values in enumerate([[np.inf, 1e300, ABSENT], [np.nan, 1e300, 1]]):
        write(tmp_path, [vector(1, "grad_norm", LAYOUT, values)], sharded(rank, 2))
    found = Run.load(tmp_path).history().set_index("name")["value"]
    assert math.isnan(found["a.weight"])
    assert found["a.bias"] == pytest.approx(math.sqrt(2) * 1e300)
    assert "b.weight" not in found


def test_ranks_that_run_different_ops_on_uneven_batches(tmp_path):
    x = Node(":input#0", "", "input", "input", (2,), "float32")
    op = Node("m:neg#0", "m", "neg", "activation", (2,), "float32", producers=(0,))
    extra = replace(op, id="m:exp#0", op="exp")
    batches = [np.array([1.0, 2]), np.array([30.0, 40, 50, 60])]
    for rank, nodes in enumerate([(x, op), (x, extra, op)]):
        stats = (stats_of(batches[rank]),) * len(nodes)
        trace = Trace(1, nodes, stats, (None,) * len(nodes), outputs={"m": len(nodes) - 1})
        own = Vector(1, "weight_norm", Layout((f"stage{rank}.w",)), np.array([3.0 + rank]))
        write(tmp_path, [trace, activation_rms(trace), own], Placement(rank, 2))
    run, rms = Run.load(tmp_path), np.sqrt(np.mean(np.concatenate(batches) ** 2))
    rows = run.scales().set_index("id")
    assert rows["numel"].to_dict() == {":input#0": 6, "m:neg#0": 6, "m:exp#0": 4}
    assert rows.loc["m:neg#0", "rms"] == pytest.approx(rms)
    assert series(run, "activation_rms", "m") == {1: pytest.approx(rms)}
    assert series(run, "weight_norm") == {1: 5}
    assert [len(trace.nodes) for trace in run._trace(1).by_rank.values()] == [2, 3]


def test_pipeline_stages_that_name_their_parameters_alike_add_up(tmp_path):
    for rank in range(2):
        shards = dict.fromkeys(LAYOUT.names, Shard(0, 1, stage=rank))
        write_steps(tmp_path, [1], Placement(rank, 2, shards))
    expected = math.sqrt(2) * np.linalg.norm(norms_at(1))
    assert series(Run.load(tmp_path), "weight_norm") == pytest.approx({1: expected})
