"""Weights that the real Accelerate has offloaded, against the same model with none offloaded."""

import copy

import accelerate
import pytest
import torch
from torch import nn

from scalewidget import Tracker

from ..capture.truth import (
    assert_identical,
    assert_same_rows,
    batch,
    close,
    mlp,
    rows_of,
    series,
    train,
)


def _model():
    """Many weights, so that new ones take the ids of those that were freed."""
    layers = [nn.Linear(16, 16) for _ in range(6)]
    return mlp(nn.BatchNorm1d(16), nn.Sequential(*layers)).eval()


def _dispatched(model, folder):
    devices = {"0": "cpu", "1": "disk", "2": "disk", "3": "cpu", "4": "cpu"}
    return accelerate.dispatch_model(model, devices, offload_dir=folder)


OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, "cpu"),
    "buffers": lambda model, _: accelerate.disk_offload(model, _, "cpu", offload_buffers=True),
    "blocks": lambda model, _: accelerate.cpu_offload(
        model, "cpu", preload_module_classes=["Sequential"]
    ),
    "device map": _dispatched,
}


@pytest.mark.parametrize("how", OFFLOADS)
def test_a_probe_has_the_rows_of_the_model_in_memory(how, tmp_path):
    model, x = _model(), batch()[0]
    want = rows_of(Tracker(twin := copy.deepcopy(model), inputs=x, backward=False).run)
    run = Tracker(OFFLOADS[how](model, tmp_path), inputs=x, backward=False).run
    assert model[2][0].weight.is_meta
    assert_same_rows(rows_of(run), want)
    assert run._data.info.parameters == sum(p.numel() for p in twin.parameters())
    assert_identical(model(x), twin(x))
    assert {node.source[0] for node in run._trace(0).nodes if node.source} == {__file__}


def test_a_head_trains_on_top_of_offloaded_weights(tmp_path):
    def trained(offloaded, tracked):
        torch.manual_seed(0)
        model = _model()
        model[1:3].requires_grad_(False)
        model = _dispatched(model, tmp_path) if offloaded else model
        run = tracked and Tracker(model, every=2).run
        losses = train(
            model, 4, torch.optim.Adam([model[0].weight, model[0].bias, *model[4].parameters()])
        )
        return run, (losses, model[0].weight, model[4].weight)

    (run, result), (plain, _) = trained(True, True), trained(False, True)
    assert_identical(result, trained(True, False)[1])
    assert series(run, "loss") == close(result[0])
    for metric, name in [("grad_norm", ""), ("grad_norm_unclipped", ""), ("update_ratio", "4")]:
        assert series(run, metric, name) == pytest.approx(series(plain, metric, name)) != {}
    assert_same_rows(rows_of(run, 4), rows_of(plain, 4))
    assert series(run, "weight_norm") == {}  # a total without the offloaded ones would be wrong
    assert "offloaded" in run._data.notices["unmeasured/weight_norm"]
    assert not run.findings()


def test_tied_weights_keep_one_name():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight, x = model[0].weight, batch()[0]
    want = rows_of(Tracker(copy.deepcopy(model), inputs=x, backward=False).run)
    run = Tracker(accelerate.cpu_offload(model, "cpu"), inputs=x, backward=False).run
    assert_same_rows(rows_of(run).loc[want.index], want)
    assert not [id_ for id_, _ in rows_of(run).index if "constant" in id_]
