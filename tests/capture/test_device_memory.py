"""`system/memory` on devices that the tests can't assume, with torch's own readers stood in for."""

import inspect

import torch

from scalewidget import Tracker

from .truth import mlp, series, train


def _memory_on(devices, monkeypatch):
    monkeypatch.setattr("scalewidget.capture.tree.accelerators", lambda _: set(devices))
    run = Tracker(model := mlp(), replay=False).run
    train(model, 1)
    return series(run, "system/memory")


def test_mps_gives_what_the_driver_holds_which_includes_torchs_cache(monkeypatch):
    assert not inspect.signature(torch.mps.driver_allocated_memory).parameters
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 3000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1000)
    assert _memory_on([torch.device("mps", 0)], monkeypatch) == {1: 3000}


def test_cuda_devices_add_up(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 10**device.index)
    assert _memory_on([torch.device("cuda", i) for i in (1, 2)], monkeypatch) == {1: 110}
