"""Runs to store: a real one of a small net, and long ones of numbers that are known by formula."""

import dataclasses
import time

import numpy as np
import pandas as pd
import torch
from torch import nn

from scalewidget.data.layout import Layout
from scalewidget.data.records import Placement, Scalar, Vector
from scalewidget.storage.log import Log
from scalewidget.storage.rows import Encoder, batches
from scalewidget.storage.stream import HEADER

LAYOUT = Layout(("a.weight", "a.bias", "b.weight"))


def net():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def train(model, steps, bad_step=None):
    """Gives the loss of each step."""
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for step in range(1, steps + 1):
        x = torch.randn(16, 6)
        if step == bad_step:
            x[0, 0] = torch.nan
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def loss_at(step):
    return np.sin(step) + 1 / step


def norms_at(step):
    return np.array([3.0, 4.0, 12.0]) * (2 + np.cos(step))


def records_at(step):
    return Scalar(step, "loss", loss_at(step)), Vector(step, "weight_norm", LAYOUT, norms_at(step))


def write(path, records, placement=Placement(), job=0):  # noqa: B008
    log = Log(path, placement, _raise)
    log.start(job)
    log.add(tuple(records))
    log.close()


def write_steps(path, steps, placement=Placement()):  # noqa: B008
    write(path, [record for step in steps for record in records_at(step)], placement)


def _raise(text):
    raise AssertionError(text)


def stream_bytes(steps):
    """A stream with a batch for each step: its start, then each batch."""
    encoder = Encoder(Placement())
    start = HEADER + b"".join(batches([encoder.start()]))
    return [start, *(b"".join(batches(encoder.rows(records_at(step)))) for step in steps)]


def series(run, metric, name=""):
    table = run.history(metrics=metric, names=name)
    return dict(zip(table["step"].tolist(), table["value"].tolist(), strict=True))


def in_order(history):
    return history.sort_values(["metric", "name", "step"], ignore_index=True)


def assert_same(loaded, run):
    assert loaded.steps == run.steps
    assert loaded.captured_steps == run.captured_steps
    pd.testing.assert_frame_equal(
        in_order(loaded.history()), in_order(run.history()), check_exact=True
    )
    for step in run.captured_steps:
        np.testing.assert_equal(_plain(loaded._trace(step)), _plain(run._trace(step)))
    assert loaded.findings() == run.findings()


def _plain(trace):
    return dataclasses.asdict(trace)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
