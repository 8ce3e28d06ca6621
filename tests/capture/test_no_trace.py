"""Tracking changes nothing, survives anything, and leaves nothing behind."""

import copy
import gc
import io
import pickle
import random
import warnings
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from scalewidget import ScaleWidget, Tracker
from scalewidget.measure import Meter

from .truth import Fn, assert_identical, batch, mlp, rows_of, series, state_of, train


def noisy():
    torch.manual_seed(0)
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.5))


def modes():
    return torch._C._len_torch_function_stack()


def torch_state():
    scaler = torch.amp.GradScaler
    functions = nn.Module._call_impl, torch.Tensor.backward, torch.autograd.backward
    return *functions, scaler.scale, scaler.step, len(optimizers._global_optimizer_pre_hooks)


@pytest.mark.parametrize("every", [None, 1])
def test_fifty_steps_are_bit_identical(every):
    x = batch()[0]
    model = noisy()
    want = train(model, 50), state_of(model)
    model = noisy()
    widget = ScaleWidget(model, inputs=x, every=every)
    assert_identical((train(model, 50), state_of(model)), want)
    assert widget.run.steps == list(range(51))
    widget.close()


def test_the_probe_leaves_everything_as_it_was():
    def forward(self, x):
        self.calls += 1
        self.config.problem_type = "regression"
        self.seen.append(random.random() + np.random.rand())
        self.register_buffer("late", x.sum())
        self.scale.data.mul_(2)
        self.shift.data = self.shift.data + 1
        return self.net(x.mul_(2)) * self.scale + self.shift + self.table(torch.tensor(1))

    members = {"scale": nn.Parameter(torch.ones(4)), "shift": nn.Parameter(torch.ones(4))}
    table = nn.Embedding(3, 4, max_norm=0.1)
    model = Fn(
        forward, net=noisy(), table=table, calls=0, seen=[], config=SimpleNamespace(), **members
    )
    train(model.net, 1)
    model.net[2].eval()
    x = batch()[0]
    before = state_of(model), x.clone(), random.getstate()[1], np.random.get_state()[1]
    Tracker(model, inputs=x)
    assert_identical((state_of(model), x, random.getstate()[1], np.random.get_state()[1]), before)
    assert (model.calls, model.seen, vars(model.config)) == (0, [], {})


def test_the_probe_spares_a_pending_graph_and_gradient_hooks():
    model = noisy()
    stepped = []
    model[0].weight.register_post_accumulate_grad_hook(stepped.append)
    pending = model(batch()[0]).sum()
    Tracker(model, inputs=batch()[0])
    assert not stepped
    pending.backward()
    assert len(stepped) == 1


def test_a_lazy_model_is_probed_on_a_copy():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    x, state = batch()[0], torch.get_rng_state()
    tracker = Tracker(model, inputs=x)
    assert nn.parameter.is_lazy(model[0].weight)
    assert torch.equal(torch.get_rng_state(), state)
    assert rows_of(tracker.run).loc["0.weight", "fwd"].numel == 32
    train(model, 2)
    assert list(series(tracker.run, "grad_norm")) == [1, 2]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("where", ["forward", "backward", "optimizer"])
@pytest.mark.parametrize("every", [1, 100])
def test_an_exception_leaves_no_mode_and_the_next_step_is_tracked(error, where, every):
    armed = False

    def trip(*_):
        if armed:
            raise error

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    register = {
        "forward": model[1].register_forward_hook,
        "backward": model[0].weight.register_hook,
        "optimizer": optimizer.register_step_pre_hook,
    }
    register[where](trip)
    tracker = Tracker(model, every=every)
    first = train(model, 1, optimizer)
    armed = True
    with pytest.raises(error):
        train(model, 1, optimizer)
    assert modes() == 0
    armed = False
    assert series(tracker.run, "loss")[1] == first[0]
    last = train(model, 1, optimizer)[0]
    step = 3 if where == "optimizer" else 2  # an update that was begun keeps its number
    assert series(tracker.run, "loss")[step] == last
    assert tracker.run.steps[-1] == step
    if every == 1:
        assert rows_of(tracker.run, step).loc["2:linear#0", "bwd"].numel == 24


def test_the_mode_goes_when_no_backward_can_come():
    model = mlp()
    Tracker(model)
    out = model(batch()[0])
    assert modes() == 1
    del out
    assert modes() == 0


def test_the_users_own_modes_see_the_same_calls_and_exit_in_order():
    class Log(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    def run(model):
        with torch.device("cpu"), Log(), FlopCounterMode(display=False) as flops:
            out = model(x)
        assert all(
            not isinstance(m, Log) for m in torch.overrides._get_current_function_mode_stack()
        )
        with torch.device("cpu"), Log():
            out.sum().backward()
        return flops.get_total_flops()

    x, calls = batch()[0], []
    want = run(mlp()), calls
    model, calls = mlp(), []
    tracker = Tracker(model)
    assert (run(model), calls) == want
    assert ("(loss):sum#0", "bwd") in rows_of(tracker.run).index


def test_a_dispatch_mode_sees_nothing_of_a_step_between_captures():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    logs = []
    for tracked in (False, True):
        model, seen = mlp(), []
        tracker = Tracker(model, every=1000) if tracked else None
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x = batch()[0]
        for mode in (nullcontext(), Ops()):
            with mode:
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
        logs.append(seen)
    assert tracker.run.steps == [1, 2]
    assert logs[0] == logs[1] != []


def test_a_default_device_can_change_while_a_loss_is_awaited():
    model = mlp()
    tracker = Tracker(model)
    torch.set_default_device("cpu")
    out = model(batch()[0])
    torch.set_default_device(None)
    vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # or torch 2.9's `get_default_device` now raises
    out.sum().backward()
    assert ("(loss):sum#0", "bwd") in rows_of(tracker.run).index


def test_a_frozen_encoder_keeps_its_fused_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False)
    model = Fn(lambda m, x: m.head(m.encoder(x)), encoder=encoder, head=nn.Linear(8, 4))
    x = torch.randn(3, 5, 8)
    want = model(x)
    tracker = Tracker(model)
    got = model(x)
    assert_identical(got, want)
    assert "encoder:fused_attention#0" in rows_of(tracker.run).index


def test_saving_and_copying_while_attached():
    model = noisy()
    tracker = Tracker(model, every=1)
    train(model, 1)
    out = model(batch()[0])  # in the middle of a captured step
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"scalewidget" not in saved.getvalue()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    del out
    for twin in copies:
        train(twin, 2)
    assert list(series(tracker.run, "grad_norm")) == [1]


def test_a_rerun_cell_replaces_the_tracker():
    model, x = mlp(), batch()[0]
    widgets = [ScaleWidget(model, inputs=x) for _ in range(5)]
    train(model, 2)
    assert [w.run.steps for w in widgets] == [[0]] * 4 + [[0, 1, 2]]
    assert [w.run._data.status.state for w in widgets] == ["replaced"] * 4 + ["tracking"]


def test_torch_is_restored_and_memory_is_freed():
    gc.collect()
    before, model, seen = torch_state(), mlp(), []
    model[1].register_forward_hook(lambda *call: seen.append(weakref.ref(call[2])))
    tracker = Tracker(model, inputs=batch()[0], every=2)
    train(model, 3)
    assert [ref() for ref in seen] == [None] * 4
    assert torch_state() != before
    weight = weakref.ref(model[0].weight)
    model(batch()[0]).sum().backward()
    del model
    gc.collect()
    assert weight() is None
    assert torch_state() == before
    assert tracker.run.captured_steps[:3] == [0, 1, 2]


@pytest.mark.stops_tracking
@pytest.mark.parametrize("method", ["stats", "norms", "scalar", "resolve"])
@pytest.mark.parametrize("action", ["always", "error"])
def test_a_bug_of_ours_stops_tracking_and_not_training(monkeypatch, caplog, method, action):
    model = noisy()
    want = train(model, 3), state_of(model)
    model = noisy()
    tracker = Tracker(model)
    later = optimizers.register_optimizer_step_pre_hook(lambda *_: None)
    monkeypatch.setattr(Meter, method, lambda *_: 1 / 0)
    with warnings.catch_warnings(record=True) as caught, later:
        warnings.simplefilter(action)
        assert_identical((train(model, 3), state_of(model)), want)
    assert len(caught) + len(caplog.records) == 1
    assert "ZeroDivisionError" in tracker.run._data.notices["failed"]
