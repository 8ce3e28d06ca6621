"""Tracking leaves the process fit for use: beside other patches, after a reload, across a fork."""

import functools
import gc
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from scalewidget import Tracker, track_scales

from .interrupts import traced
from .truth import batch, close, mlp, series, train

TARGETS = [(nn.Module, "_call_impl"), (torch.Tensor, "backward"), (torch.autograd, "backward")]


class OtherLibrary:
    def __init__(self, owner, name):
        self.calls, found = 0, getattr(owner, name)

        @functools.wraps(found)
        def wrapper(*args, **kwargs):
            self.calls += 1
            return found(*args, **kwargs)

        setattr(owner, name, wrapper)
        self.unpatch = lambda: setattr(owner, name, found)


@pytest.fixture(params=TARGETS, ids=["module", "tensor", "autograd"])
def target(request):
    gc.collect()
    original = getattr(*request.param)
    yield request.param
    left = getattr(*request.param)
    setattr(*request.param, original)
    assert left is original


def assert_tracks(model):
    with Tracker(model, every=1) as tracker:
        losses = train(model, 2)
    assert series(tracker.run, "loss") == close(losses)
    assert tracker.run.scales().query("id == '0:linear#0'").numel.tolist() == [96, 96]


def test_we_leave_before_a_library_that_came_after_us(target):
    model = mlp()
    tracker, other = Tracker(model), OtherLibrary(*target)
    tracker.detach()
    assert_tracks(model)  # with our first patch still under the library's
    assert other.calls
    other.unpatch()
    train(model, 1)


def test_a_library_that_came_before_us_leaves_first(target):
    model, other = mlp(), OtherLibrary(*target)
    optimizer = torch.optim.SGD(model.parameters())
    with Tracker(model) as tracker:
        train(model, 1, optimizer)
        other.unpatch()
        losses = train(model, 3, optimizer)
    assert [series(tracker.run, "loss")[step] for step in (3, 4)] == pytest.approx(losses[1:])
    assert_tracks(model)


def test_track_scales_leaves_a_compiled_model_compiled():
    model = mlp()
    model.compile(backend="eager")
    compiled = model._compiled_call_impl
    track_scales(model)(batch()[0])
    assert model._compiled_call_impl is compiled


RELOAD = """
import gc, importlib
try:
    from IPython.extensions.autoreload import superreload
except ImportError:  # IPython 7, which Colab has, can't load it on Python 3.12
    superreload = importlib.reload
originals = nn.Module._call_impl, torch.autograd.backward
gc.freeze()  # or IPython searches all of torch for the instances of each class
for reload in (importlib.reload, superreload):
    model = mlp()
    with scalewidget.Tracker(model) as earlier:
        losses = train(model, 1)
        for name in [name for name in sys.modules if name.startswith("scalewidget")]:
            reload(sys.modules[name])
        losses += train(model, 1)
        with scalewidget.Tracker(model) as later:
            losses += train(model, 1)
    assert series(later.run, "loss") == close(losses[2:])
    assert series(earlier.run, "loss") == close(losses[:2])
    assert (nn.Module._call_impl, torch.autograd.backward) == originals
"""
FORK = """
torch.set_num_threads(2)
model = mlp()
model.tables = nn.ParameterList(torch.ones(2**14) for _ in range(32))  # too small for torch's team
model.forward = model[:3].forward
tracker, held, done = scalewidget.Tracker(model), threading.Event(), threading.Event()
train(model, 1)
def hold():
    with tracker._data.lock:
        held.set(), done.wait()
threading.Thread(target=hold).start()
held.wait()
if not os.fork():
    signal.alarm(60)
    train(model, 1)
    os._exit(torch.ones(2**20).sum().item() != 2**20 or tracker.run.steps != [1, 2])
done.set()
assert os.wait()[1] == 0
train(model, 1)
tracker.detach()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_and_a_reload():
    imports = "import os, signal, sys, threading, scalewidget\nfrom tests.capture.truth import *\n"
    done = subprocess.run(
        [sys.executable, "-c", imports + FORK + RELOAD],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr.count("Tracking stopped")) == (0, 0), done.stderr


def test_a_library_that_came_between_another_and_us_leaves(target):
    model, first, second = mlp(), OtherLibrary(*target), OtherLibrary(*target)
    optimizer = torch.optim.SGD(model.parameters())
    with Tracker(model) as tracker:
        train(model, 1, optimizer)
        second.unpatch()
        losses = train(model, 6, optimizer)
    assert series(tracker.run, "loss")[7] == pytest.approx(losses[-1])
    first.unpatch()


def test_a_second_detach_finishes_an_interrupted_one():
    original, model = nn.Module._call_impl, mlp()
    for line in itertools.count():
        tracker = Tracker(model)
        if not traced(tracker.detach, line)[1]:
            break
        tracker.detach()
        assert (nn.Module._call_impl, tracker._data.status.state) == (original, "detached")
    assert line > 50
