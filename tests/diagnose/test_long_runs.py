"""Findings don't depend on how often they are asked for, and outlive what they came from."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from scalewidget.data.layout import Layout
from scalewidget.data.records import Scalar, Vector
from scalewidget.data.run_data import RunData
from scalewidget.diagnose import Diagnosis, reviews

from .models import around, trained

LAYOUT = Layout(tuple(f"layers.{i}.weight" for i in range(20)))


@pytest.mark.parametrize("asked_every", [97, 10**6])
def test_one_spike_in_a_long_noisy_run(asked_every):
    data, rng = RunData(), np.random.default_rng(0)
    diagnosis, seen = Diagnosis(data), set()
    for step, norms in enumerate(rng.lognormal(0, 0.3, (30_000, 20)), 1):
        norms[7] *= 500 if step == 1234 else 1
        data.add(Vector(step, "grad_norm", LAYOUT, norms), Scalar(step, "loss", 1 + norms[0]))
        if step > 1234 and not step % asked_every:
            seen.add(tuple(diagnosis.findings()))
    assert len(data.history.series("grad_norm")[0]) < 29_000, "it was thinned"
    (finding,) = diagnosis.findings()
    assert (finding.kind, finding.step, finding.module) == ("spike", 1234, "layers.7")
    assert seen <= {(finding,)}


@pytest.mark.parametrize(("noise", "steps"), [(0.03, [150]), (0.8, [])])
def test_a_jump_in_the_loss_must_stand_out_from_its_noise(noise, steps):
    losses = np.random.default_rng(0).lognormal(0, noise, 200)
    losses[149] = 5
    data = RunData()
    data.add(*(Scalar(step, "loss", loss) for step, loss in enumerate(losses, 1)))
    assert [finding.step for finding in Diagnosis(data).findings()] == steps


def test_a_trace_is_judged_once_and_its_finding_outlives_it(monkeypatch):
    healthy = trained(around(torch.relu), 1)._data.traces[1]
    dead = trained(around(lambda x: (x - 99).relu()), 1)._data.traces[1]
    judged, review = [], reviews.review
    monkeypatch.setattr(reviews, "review", lambda *a: judged.append(a[0].step) or review(*a))
    data = RunData()
    diagnosis = Diagnosis(data)
    for step in range(1, 200):
        data.add(replace(dead if step == 2 else healthy, step=step))
        assert [(f.kind, f.step) for f in diagnosis.findings()] == [("dead", 2)][: step - 1]
    assert 2 not in data.traces
    assert judged == list(range(1, 200))
