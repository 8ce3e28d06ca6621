"""Whole runs on CUDA, where there is one, and on the CPU through the path that CUDA takes."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from scalewidget import Tracker
from scalewidget.measure import Meter

from ..marks import needs_cuda
from .truth import (
    Fn,
    assert_identical,
    assert_trace_matches,
    close,
    leaf_truth,
    mlp,
    norm,
    series,
    state_of,
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setitem(Meter.__init__.__kwdefaults__, "portable", True)
    return request.param


def batch(device):
    return torch.randn(6, 8, device=device), torch.randint(4, (6,), device=device)


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def test_the_probe_matches_float64(device):
    model, (x, y) = mlp(nn.LayerNorm(16)).to(device), batch(device)
    _, outputs, parameters = leaf_truth(model, lambda: F.cross_entropy(model(x), y).backward())
    tracker = Tracker(model, inputs=x, loss_fn=lambda output: F.cross_entropy(output, y))
    assert_trace_matches(tracker.run, outputs, parameters)


def test_the_probe_and_training_leave_no_trace(device):
    first, states = mlp(nn.BatchNorm1d(16), nn.Dropout()), []
    for tracked in (False, True):
        torch.manual_seed(1)
        model = copy.deepcopy(first).to(device)
        if tracked:
            tracker = Tracker(model, inputs=torch.ones(3, 8, device=device), every=3)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(7):
            step(model, optimizer, *batch(device))
        states.append((state_of(model), torch.rand(4, device=device)))
    assert tracker.run.captured_steps == [0, 1, 3, 6]
    assert_identical(*states)


@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision_is_shown_unscaled(device, fused):
    model = mlp().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**24, backoff_factor=2.0**-14)
    tracker, losses, gradients, weights = Tracker(model, every=3), [], [], []
    for _ in range(5):
        x, y = batch(device)
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        losses.append(loss.item())
        gradients.append(norm(p.grad for p in model.parameters()) / scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        weights.append(norm(model.parameters()))
    run = tracker.run
    assert series(run, "skipped") == {1: 1, 2: 0, 3: 0, 4: 0, 5: 0}
    assert series(run, "loss") == close(losses)
    assert series(run, "weight_norm") == close(weights)
    for metric in ("grad_norm_unclipped", "grad_norm"):
        assert {s: v for s, v in series(run, metric).items() if s > 1} == close(gradients[1:], 2)
    assert [finding for finding in run.findings() if finding.severity == "error"] == []


def test_a_replay_draws_the_same_random_numbers(device):
    def forward(self, x):
        seen.append(F.dropout(x))
        return self.head(seen[-1].log1p())

    model, seen = Fn(forward, head=mlp()).to(device), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tracker = Tracker(model, every=1000)
    for number in range(1, 6):
        x, y = batch(device)
        step(model, optimizer, x.abs() if number < 5 else -1 - x.abs(), y)
    finding = tracker.run.findings()[0]
    assert (finding.kind, finding.step, finding.op) == ("non_finite", 5, "log1p")
    assert len(seen) == 6
    assert torch.equal(seen[4], seen[5])


@needs_cuda
def test_cuda_waits_once_in_each_step():
    def waits():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step(model, optimizer, x, y)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    model, (x, y) = mlp().cuda(), batch("cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    untracked = [waits() for _ in range(2)][-1]
    tracker = Tracker(model, every=3)
    assert [waits() - untracked for _ in range(7)] == [1] * 7
    assert tracker.run.captured_steps == [1, 3, 6]
