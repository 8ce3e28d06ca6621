"""`nn.DataParallel` with simulated devices, against one float64 model on the whole batch."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from scalewidget import Tracker

from ..capture.truth import (
    Fn,
    assert_identical,
    assert_row,
    assert_same_rows,
    batch,
    close,
    mlp,
    norm,
    rows_of,
    series,
    state_of,
    train,
)
from .simulated import data_parallel, simulate

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its devices are simulated")


@pytest.fixture(autouse=True)
def _devices(monkeypatch):
    simulate(monkeypatch)


def _step(model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (loss := F.cross_entropy(model(x), y)).backward()
    optimizer.step()
    return loss.item()


def _by_replicas(model):
    """What the function `data_parallel` does, with no wrapper to be called."""

    def forward(_, x):
        parts = nn.parallel.scatter(x, [0, 1, 2])
        replicas = nn.parallel.replicate(model, range(len(parts)))
        return nn.parallel.gather(nn.parallel.parallel_apply(replicas, parts, devices=[0] * 3), 0)

    return Fn(forward, model=model)


@pytest.mark.parametrize(
    ("how", "size"),
    [("inside", 7), ("wrapper", 7), ("functions", 7), ("inside", 1), ("wrapper", 1)],
)
def test_replicas_rows_are_merged_into_those_of_the_whole_batch(how, size):
    """7 splits unevenly. 1 makes one replica, which runs on the calling thread."""
    model, (x, y) = mlp(), batch(size)
    exact = copy.deepcopy(model).double()
    values = [x.double()]
    for layer in exact:
        values.append(layer(values[-1]))
        values[-1].retain_grad()
    (loss := F.cross_entropy(values[-1], y)).backward()

    wrapper = _by_replicas(model) if how == "functions" else data_parallel(model)
    run = Tracker(wrapper if how == "wrapper" else model).run
    _step(wrapper, x, y)

    rows, prefix = rows_of(run), "module." * (how == "wrapper")
    for id_, value in zip(["0:linear#0", "1:tanh#0", "2:linear#0"], values[1:], strict=True):
        assert_row(rows, prefix + id_, "fwd", value, exact=False)
        assert_row(rows, prefix + id_, "bwd", value.grad, exact=False)
    for name, parameter in exact.named_parameters():
        assert_row(rows, prefix + name, "fwd", parameter, exact=False)
        assert_row(rows, prefix + name, "bwd", parameter.grad, exact=False)
    assert series(run, "loss") == close([loss.item()])
    assert series(run, "grad_norm") == close([norm(p.grad for p in exact.parameters())])
    assert series(run, "activation_rms", prefix + "1") == close([norm(values[2:3]) / 4 / size**0.5])
    assert series(run, "system/batch_size") == ({} if how == "functions" else {1: size})
    assert not run.findings()

    trace = run._trace(None)
    reads = {node.id: {trace.nodes[i].id for i in node.producers} for node in trace.nodes}
    assert reads[f"{prefix}2:linear#0"] == {prefix + i for i in ("1:tanh#0", "2.weight", "2.bias")}
    assert [read for id_, read in reads.items() if ":gather#" in id_] == [{f"{prefix}2:linear#0"}]
    tanh = {trace.nodes[n.row].op for n in trace.graph.nodes if n.label.startswith("Tanh")}
    assert tanh == {"tanh"}
    assert {node.source[0] for node in trace.nodes if node.source} == {__file__}


def test_replicas_run_at_the_same_time():
    """A synchronised batch norm waits for the other replicas, so taking turns would hang it."""
    barrier = threading.Barrier(3, timeout=20)

    def forward(self, x):
        for _ in range(20):
            barrier.wait()
            x = self.layer(x).tanh()
        return x

    model, (x, y) = Fn(forward, layer=nn.Linear(8, 8)), batch()
    twin = copy.deepcopy(model)
    run = Tracker(model).run
    _step(data_parallel(model), x, y)
    barrier = threading.Barrier(1)
    alone = Tracker(twin).run
    _step(twin, x, y)
    want = rows_of(alone)
    assert_same_rows(rows_of(run).loc[want.index], want)


@pytest.mark.parametrize("reentrant", [True, False])
def test_part_of_a_model_is_replicated_and_checkpointed(reentrant):
    def block(self, x):
        return checkpoint(self.inner, x, use_reentrant=reentrant) + x

    inner = nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 16))
    model, (x, y) = mlp(data_parallel(Fn(block, inner=inner))), batch()
    twin = copy.deepcopy(model)
    twin[1].device_ids = []
    run, alone = Tracker(model).run, Tracker(twin).run
    _step(model, x, y)
    _step(twin, x, y)
    want = rows_of(alone)
    assert_same_rows(rows_of(run).loc[want.index], want)
    assert not run._trace(None).notices


def test_training_is_unchanged_by_a_probe_captures_and_evaluation():
    def trained(tracked):
        torch.manual_seed(0)
        wrapper = data_parallel(mlp(nn.BatchNorm1d(16)))
        wrapper.module[0].bias.requires_grad_(False)
        x = batch()[0]
        run = tracked and Tracker(wrapper, inputs=x, every=2).run
        losses = train(wrapper, 2)
        with torch.no_grad():
            wrapper(x)
        return run, losses + train(wrapper, 2), state_of(wrapper)

    run, losses, state = trained(True)
    assert_identical((losses, state), trained(False)[1:])
    assert {s: v for s, v in series(run, "loss").items() if s} == close(losses)
    for step in (0, 4):
        rows = rows_of(run, step)
        assert rows.loc["module.1:batch_norm#0", "bwd"].numel == 6 * 16
        assert rows.loc["module.1.running_mean", "fwd"].numel == 16


@pytest.mark.parametrize("how", ["inside", "wrapper"])
def test_a_fault_in_one_replica_is_named(how):
    model = Fn(lambda self, x: self.layer(x.sqrt()), layer=nn.Linear(8, 4))
    wrapper = data_parallel(model)
    run = Tracker(wrapper if how == "wrapper" else model, every=100).run
    x, y = batch()
    _step(wrapper, x.abs(), y)
    for _ in range(2):
        _step(wrapper, torch.cat([x[:5].abs(), -x[5:].abs()]), y)
    # Only a wrapper that is tracked can be called again.
    assert run._data.incidents[2].outcome == ("replayed" if how == "wrapper" else "not_replayed")
    if how == "wrapper":
        assert run.findings()[0].id == "module:sqrt#0"


def test_an_error_in_a_replica_reaches_the_user_and_the_next_step_is_tracked():
    model = mlp()
    wrapper, run = data_parallel(model), Tracker(model).run
    for size in (6, 1):
        with pytest.raises(RuntimeError, match="in replica 0"):
            wrapper(torch.ones(size, 3))
    assert series(run, "loss") == {}
    losses = train(wrapper, 1)
    assert series(run, "loss") == close(losses)
    assert rows_of(run).loc["1:tanh#0", "fwd"].numel == 6 * 16
