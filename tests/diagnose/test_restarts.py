"""Two jobs in one folder are judged apart, live and when the folder is opened again."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from scalewidget import Run, Tracker
from scalewidget.data.layout import Layout
from scalewidget.data.records import Restart, Scalar, Vector
from scalewidget.data.run_data import RunData
from scalewidget.diagnose import Diagnosis

from .models import around, mean_square, trained


def found(run, folder):
    """The kind and step of each finding, which must be the same from memory and from disk."""
    assert Run.load(folder).findings() == run.findings()
    return [(finding.kind, finding.step) for finding in run.findings()]


def scaled_by(factor):
    return lambda step: torch.randn(8, 16) * factor(step)


def test_the_join_is_no_spike_and_hides_none(tmp_path):
    def job(factor):
        model = around(torch.relu)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
        return trained(model, 30, optimizer, scaled_by(factor), log_dir=tmp_path)

    job(lambda _: 1)
    assert found(job(lambda _: 30), tmp_path) == []
    assert found(job(lambda step: 10 if step == 20 else 1), tmp_path) == [("spike", 80)]


def test_each_job_has_its_own_first_bad_step(tmp_path):
    for bad in (3, 1):
        batch = scaled_by(lambda step, bad=bad: math.nan if step == bad else 1)
        run = trained(around(torch.relu), 3, batch=batch, log_dir=tmp_path, every=1)
    assert found(run, tmp_path) == [("non_finite", 4), ("non_finite", 3)]


def test_weights_that_start_broken_are_not_put_down_to_an_earlier_job(tmp_path):
    trained(around(lambda x: (x - 99).log()), 2, log_dir=tmp_path)
    model = around(torch.relu)
    nn.init.constant_(model[2].bias, math.nan)
    run = trained(model, 2, log_dir=tmp_path)
    assert found(run, tmp_path) == [("non_finite", 3), ("non_finite", 1)]
    assert run.findings()[0].id == "2.bias"


def test_an_earlier_jobs_fault_explains_nothing_in_a_later_one(tmp_path):
    model = around(torch.tanh)
    trained(model, 1, torch.optim.AdamW(model.parameters(), lr=1), log_dir=tmp_path)
    run = trained(around(lambda x: (x - 99).relu()), 2, log_dir=tmp_path)
    assert found(run, tmp_path) == [("dead", 2), ("update_ratio", 1)]


def test_an_earlier_jobs_gradients_clear_no_parameter(tmp_path):
    trained(around(torch.relu), 5, log_dir=tmp_path)
    run = trained(around(torch.detach), 2, log_dir=tmp_path)
    assert found(run, tmp_path) == [("no_gradient", 6)]


def test_zero_gradients_are_counted_from_the_restart(tmp_path):
    for _ in range(2):
        run = trained(around(torch.sign), 6, log_dir=tmp_path)
    assert found(run, tmp_path) == []


def test_a_later_job_may_start_from_zero_weights(tmp_path):
    trained(around(torch.tanh), 2, log_dir=tmp_path)
    model = around(torch.tanh)
    nn.init.normal_(model[2].weight, std=1e-6)
    assert found(trained(model, 1, log_dir=tmp_path), tmp_path) == []


def test_an_earlier_jobs_learning_rate_is_not_the_peak(tmp_path):
    trained(around(torch.tanh), 2, log_dir=tmp_path)
    model = around(torch.tanh).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    run = trained(model, 3, optimizer, lambda _: torch.randn(8, 16).bfloat16(), log_dir=tmp_path)
    assert found(run, tmp_path) == [("update_ratio", 3)]


def test_skips_and_the_scaler_belong_to_their_job(tmp_path):
    for _ in range(2):  # twelve skips each, which would be a warning if they were added up
        model, scaler = around(torch.log), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters())
        with Tracker(model, log_dir=tmp_path) as tracker:
            for _ in range(12):
                scaler.scale(mean_square(model(torch.randn(8, 16)))).backward()
                scaler.step(optimizer)
                scaler.update()
    assert tracker.run.history(metrics="skipped").value.sum() == 24
    assert found(tracker.run, tmp_path) == []
    with Tracker(model, log_dir=tmp_path) as tracker:
        tracker.record(loss=math.nan, step=25)
    assert found(tracker.run, tmp_path) == [("non_finite", 25)]


@pytest.mark.parametrize("marked_late", [False, True])
def test_a_restart_within_thinned_history(marked_late):
    data, layout = RunData(), Layout(tuple(f"{i}.weight" for i in range(1000)))
    diagnosis = Diagnosis(data)
    for step in range(1, 2001):
        size = 1.0 if step <= 301 else 100.0
        data.add(Vector(step, "grad_norm", layout, np.full(1000, size)), Scalar(step, "loss", size))
        if step == 301 and not marked_late:
            data.add(Restart(step))
    if marked_late:  # as when one rank's stream is read after another's
        assert [finding.step for finding in diagnosis.findings()] == [302]
        data.mark_restarts([301])
    assert diagnosis.findings() == []


def test_findings_go_with_the_steps_that_give_way():
    data = RunData()
    diagnosis = Diagnosis(data)
    data.add(*(Scalar(step, "loss", 9.0 if step == 15 else 1.0) for step in range(1, 20)))
    assert [finding.step for finding in diagnosis.findings()] == [15]
    data.add(Restart(12), *(Scalar(step, "loss", 1.0) for step in range(13, 30)))
    assert diagnosis.findings() == []
