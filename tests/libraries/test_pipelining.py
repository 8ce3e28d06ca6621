"""Real pipeline schedules on CPU ranks, against their own losses and one float64 model."""

import json

import pytest
import torch
from torch.nn import functional as F

from scalewidget import Run

from ..capture.truth import assert_row, close, norm, rows_of, series
from ..runs.launch import run_ranks
from . import pipeline_job as job

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = run_ranks(job, 2, tmp_path_factory.mktemp("pipeline"), *job.SCHEDULES, timeout=900)
    return path


def _said(folder, name, rank):
    return json.loads((folder / f"{rank}.json").read_text())[name]


def _one_model(factor):
    """Each step's loss and norms, and for each step the tensors by layer and name."""
    layers = {name: layer.double() for name, layer in job.fresh_layers().items()}
    parameters = [p for layer in layers.values() for p in layer.parameters()]
    optimizer = torch.optim.SGD(parameters, job.RATE)
    metrics, tensors = {"loss": [], "grad_norm": [], "weight_norm": []}, {}
    for step in range(1, job.STEPS + 1):
        (x, y), outputs = job.batch(step).double(), {}
        optimizer.zero_grad()
        for name, layer in layers.items():
            (x := layer(x)).retain_grad()
            outputs[f"{name}.1:tanh#0"], outputs[f"{name}.0.weight"] = x, layer[0].weight
        (loss := factor * F.mse_loss(x, y)).backward()
        tensors[step] = {id_: (t.detach().clone(), t.grad.clone()) for id_, t in outputs.items()}
        metrics["loss"].append(loss.item())
        metrics["grad_norm"].append(norm(p.grad for p in parameters))
        optimizer.step()
        metrics["weight_norm"].append(norm(parameters))
    return metrics | {"grad_norm_unclipped": metrics["grad_norm"]}, tensors


@pytest.mark.parametrize("name", job.SCHEDULES)
def test_training_is_bit_identical(folder, name):
    for rank in range(2):
        tracked, untracked = _said(folder, name, rank)
        assert tracked == untracked


@pytest.mark.parametrize("name", job.SCHEDULES)
def test_loss_and_norms_are_those_of_one_model(folder, name):
    run, factor = Run.load(folder / name), job.MICRO_BATCHES if name == "summed" else 1
    losses = _said(folder, name, 0 if name == "v-shaped" else 1)[1]["losses"]
    assert series(run, "loss") == close([factor * sum(own) / len(own) for own in losses])
    for metric, values in _one_model(factor)[0].items():
        assert series(run, metric) == close(values), metric
    assert series(run, "system/batch_size") == {1: 8, 2: 8}
    assert series(run, "loss_scale") == series(run, "skipped") == {}
    assert not run.findings()
    assert not run._data.notices


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("name", [name for name in job.SCHEDULES if name != "same-names"])
def test_micro_batches_share_their_rows(folder, name, step):
    run = Run.load(folder / name)
    rows = rows_of(run, step)
    for id_, both in _one_model(job.MICRO_BATCHES if name == "summed" else 1)[1][step].items():
        prefix = f"{id_[5]}." * (job.SCHEDULES[name][1] > 1)
        for direction, tensor in zip(("fwd", "bwd"), both, strict=True):
            assert_row(rows, prefix + id_, direction, tensor, exact=False)
    assert sum(node.op == "tanh" for node in run._trace(step).nodes) == job.LAYERS
    assert sum(node.op == "mse_loss" for node in run._trace(step).nodes) == 1
    assert run.steps[0] == 1  # the pass that learns the shapes is no picture of the model


def test_two_pipelines_that_shard_their_weights(tmp_path):
    run_ranks(job, 4, tmp_path, *job.DOUBLED, timeout=900)
    for name in job.DOUBLED:
        for rank in range(4):
            tracked, untracked = _said(tmp_path, name, rank)
            assert tracked == untracked
        run, (metrics, tensors) = Run.load(tmp_path / name), _one_model(1)
        for metric, values in metrics.items():
            assert series(run, metric) == close(values), (name, metric)
        assert series(run, "system/batch_size") == {1: 8, 2: 8}
        for direction, tensor in zip(("fwd", "bwd"), tensors[2]["layer3.0.weight"], strict=True):
            assert_row(rows_of(run, 2), "layer3.0.weight", direction, tensor, exact=False)
        assert not run.findings()
