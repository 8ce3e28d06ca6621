"""Loops that do more than one forward, one backward and one step."""

import random
import threading
from collections import deque

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint_sequential

from scalewidget import Tracker

from .truth import Fn, assert_row, batch, close, mlp, norm, rows_of, series, train


def test_other_threads_train_other_models_and_run_inference():
    model, done, left = mlp(), threading.Event(), []
    tracker = Tracker(model, every=2)
    losses = train(model, 1)

    def other():
        net = mlp()
        while not done.is_set():
            train(net, 1)
            with torch.no_grad():
                model(batch()[0])
        left.append(torch._C._len_torch_function_stack())

    thread = threading.Thread(target=other)
    thread.start()
    losses += train(model, 80)
    done.set()
    thread.join()
    assert series(tracker.run, "loss") == close(losses)
    assert len({len(tracker.run.scales(step)) for step in tracker.run.captured_steps}) == 1
    assert left == [0]


@pytest.mark.parametrize("attack", [False, True])
def test_many_passes_that_lead_to_no_update(attack):
    model = mlp()
    tracker, optimizer = Tracker(model, every=1), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in (1, 2):
        for _ in range(12):
            optimizer.zero_grad()
            wasted = model(batch(2)[0]).sum()
            wasted.backward() if attack else wasted.item()
        optimizer.zero_grad()
        out = model(batch()[0])
        out.square().sum().backward()
        optimizer.step()
        assert_row(rows_of(tracker.run, step), "2:linear#0", "bwd", 2 * out)
        assert not tracker.run._trace(step).notices
    assert list(series(tracker.run, "update_ratio")) == [1, 2]


@pytest.mark.parametrize("freeze", [False, True])
def test_a_critic_that_another_models_loss_runs_through(freeze):
    critic, losses = mlp(), []
    tracker, optimizer = Tracker(critic, every=1), torch.optim.SGD(critic.parameters(), lr=0.1)
    for _ in range(3):
        critic.requires_grad_(not freeze)
        critic(batch()[0].requires_grad_()).sum().backward()
        critic.requires_grad_(True)
        optimizer.zero_grad(set_to_none=False)
        loss = critic(batch()[0]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert series(tracker.run, "loss") == close(losses)
    assert rows_of(tracker.run).loc["2:linear#0", "fwd"].numel == 24


def test_a_frozen_model_is_not_recorded_for_ever():
    model, x = mlp().requires_grad_(False), batch()[0].requires_grad_()
    tracker = Tracker(model)
    for _ in range(12):
        out = model(x)
        modes = torch._C._len_torch_function_stack()
        out.sum().backward()
    assert modes == 0
    assert rows_of(tracker.run).loc[":input#0", "bwd"].numel == 48


@pytest.mark.parametrize("pair", [False, True])
def test_a_returned_scalar_that_is_not_the_loss(pair):
    def forward(self, x):
        out = self.net(x)
        return (out, out.square().mean() / 1000) if pair else out[0, 0]

    model = Fn(forward, net=mlp())
    tracker, out = Tracker(model), model(batch()[0])
    loss = (out[0] - 3).square().mean() + out[1] if pair else F.mse_loss(out, torch.tensor(3.0))
    loss.backward()
    torch.optim.SGD(model.parameters()).step()
    assert series(tracker.run, "loss") == close([loss.item()])
    assert not tracker.run._data.notices


def test_a_leaf_that_every_micro_batch_reads():
    model, x = mlp(), batch()[0].requires_grad_()
    tracker = Tracker(model)
    for _ in range(3):
        x.grad = None
        model(x).sum().backward()
    assert_row(rows_of(tracker.run), ":input#0", "bwd", *[x.grad] * 3)


def test_a_jacobian_of_the_model():
    model, losses = mlp(), []
    tracker, optimizer = Tracker(model, every=2), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.func.jacrev(model)(torch.randn(8)).square().sum() + model(batch()[0]).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert series(tracker.run, "loss") == close(losses)


def test_the_probe_spares_a_modules_own_generators_and_tensors():
    def forward(self, x):
        self.total += 1
        self.recent.append(self.dice.random())
        return x + torch.randn(1, generator=self.noise)

    members = {"noise": torch.Generator(), "dice": random.Random(0), "recent": deque()}
    model = Fn(forward, total=torch.zeros(()), **members)
    Tracker(model, inputs=batch()[0])
    assert (model.total, list(model.recent)) == (0, [])
    assert model.dice.getstate() == random.Random(0).getstate()
    assert torch.equal(model.noise.get_state(), torch.Generator().get_state())


def test_a_reentrant_checkpoint_around_the_models_parts():
    model, x = nn.Sequential(*mlp(), nn.Tanh()), batch()[0].requires_grad_()
    tracker = Tracker(model)
    checkpoint_sequential(model, 2, x, use_reentrant=True).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    tracker.detach()
    first = model[0](x)
    (gradient,) = torch.autograd.grad(model[1:](first).sum(), first)
    assert tracker.run.captured_steps == [1]
    assert_row(rows_of(tracker.run), "0:linear#0", "bwd", gradient)


def test_tracking_only_modules_with_no_parameters():
    model = mlp()
    tracker = Tracker(model, include="1")
    losses = train(model, 3)
    assert series(tracker.run, "loss") == close(losses)
    assert list(tracker.run.scales(1).id) == ["1:tanh#0"] * 2


@pytest.mark.parametrize("together", [False, True])
def test_two_losses_scaled_at_once(together):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024)
    tracker = Tracker(model)
    losses = [model(batch()[0]).square().mean() for _ in range(2)]
    scaled = scaler.scale(losses)
    for roots in [scaled] if together else scaled:
        torch.autograd.backward(roots)
    unscaled = norm(p.grad for p in model.parameters()) / 1024
    scaler.step(torch.optim.SGD(model.parameters()))
    assert series(tracker.run, "loss") == close([sum(losses).item()])
    assert series(tracker.run, "grad_norm_unclipped") == close([unscaled])
