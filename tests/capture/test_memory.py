"""We read no memory that isn't there, copy nothing large, and take no leftovers for values."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from scalewidget import Tracker
from scalewidget.capture.rerun.holder import Holder

from .truth import Fn, assert_row, batch, mlp, norm, rows_of, series


def step(model, optimizer, *args):
    optimizer.zero_grad()
    model(*args).square().mean().backward()
    optimizer.step()


def with_missing_memory(folder):
    """Any read of it would kill the process."""
    path = Path(folder) / "weights.pt"

    def shrunk(size):
        tensor = torch.ones(2**20)
        tensor.untyped_storage().resize_(size)
        return tensor

    def mapped(_):
        torch.save(torch.ones(2**20), path)
        tensor = torch.load(path, mmap=True)
        torch.save(torch.ones(1), path)
        return tensor

    for make in (shrunk, mapped):
        for size in (0, 64):
            model = Fn(lambda m, x, _: m.net(x), net=mlp(), nested={"table": [make(size)]})
            model.idle = nn.Parameter(make(size), requires_grad=False)
            model.register_buffer("spare", make(size))
            model.plain = make(size)
            optimizer = torch.optim.SGD(model.net.parameters(), lr=0.1)
            with Tracker(model, inputs=(batch()[0], make(size)), every=2) as tracker:
                for extra in (None, make(size), [make(size)], None):
                    step(model, optimizer, batch()[0], extra)
                step(model, optimizer, batch()[0] * torch.nan, None)
            run = tracker.run
            assert "freed" in rows_of(run, 2).loc["idle", "fwd"].note
            assert series(run, "weight_norm") == {}
            assert list(series(run, "weight_norm", "net")) == [0, 1, 2, 3, 4, 5]
            assert "idle" in run._data.notices["unmeasured/weight_norm"]
            assert "freed" in run.findings()[0].message


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file can't be cut short there")
def test_missing_memory_is_never_read(tmp_path):
    code = f"from {__name__} import with_missing_memory as f; f({str(tmp_path)!r})"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("Tracking stopped")) == (0, 0), done.stderr


def test_a_mapped_weight_is_measured_while_its_file_is_whole(tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "weights.pt")
    model = mlp()
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    tracker = Tracker(model)
    step(model, torch.optim.SGD(model.parameters(), lr=0.1), batch()[0])
    assert series(tracker.run, "weight_norm") == {1: pytest.approx(norm(model.parameters()))}


def reads_rows():
    return Fn(lambda m, x: m.net(torch.as_tensor(x[:6]).log()), net=mlp())


@pytest.mark.parametrize("kind", [torch.clone, torch.Tensor.numpy])
def test_a_large_input_is_borrowed_and_still_replayed(kind):
    model, large = reads_rows(), kind(torch.ones(2**19, 8))
    optimizer, tracker = torch.optim.SGD(model.parameters()), Tracker(model, every=1000)
    step(model, optimizer, large)
    large[0, 0] = -1
    loss = model(large).sum()
    (holder,) = (i for i in tracker._session.context.instruments if isinstance(i, Holder))
    (held,) = (pass_() for pass_ in holder._passes)
    assert np.shares_memory(held.held.arguments[0][0], large)
    loss.backward()
    optimizer.step()
    finding = tracker.run.findings()[0]
    assert (finding.step, finding.op) == (2, "log")


@pytest.mark.parametrize("overwrite", [torch.Tensor.fill_, lambda x, v: x.numpy().fill(v)])
def test_a_borrowed_input_that_has_changed_is_not_replayed(overwrite):
    model, large = reads_rows(), torch.ones(2**19, 8)
    optimizer, tracker = torch.optim.SGD(model.parameters()), Tracker(model, every=1000)
    step(model, optimizer, large)
    for value in (-1, 2):
        overwrite(large, value)
        model(large).sum().backward()
    optimizer.step()
    assert "has been overwritten" in tracker.run.findings()[0].message


def dirty(tensor):
    tensor.numpy().fill(3e38)  # stands for whatever the allocator left there
    return tensor


def by_rows(scratch, y):
    scratch[0] = y
    scratch[1] = y
    return scratch


def by_views(scratch, y):
    for row in range(2):
        scratch.view(2, -1)[row].copy_(y.flatten())
    return scratch


def by_index(scratch, y):
    scratch = scratch.clone().index_copy_(0, torch.tensor([1]), y[None])
    return scratch.index_put_((torch.tensor(0),), y)


def by_out(scratch, y):
    return torch.stack([y.detach()] * 2, out=scratch) + 0 * y


def half_used(scratch, y):
    scratch[0] = y
    return scratch[:1].expand(2, -1, -1) * 1


@pytest.mark.parametrize("fill", [by_rows, by_views, by_index, by_out, half_used])
@pytest.mark.parametrize("make", [lambda y: y.new_empty(2, 6, 4), lambda y: y.new(2, 6, 4)])
def test_what_an_allocation_held_is_no_value(make, fill):
    def forward(self, x):
        outputs.append(y := self.net(x))
        return fill(dirty(make(y)), y)

    model, outputs = Fn(forward, net=mlp()), []
    tracker = Tracker(model)
    step(model, torch.optim.SGD(model.parameters(), lr=0.01), batch()[0])
    trace = tracker.run._trace(1)
    assert tracker.run.scales().abs_max.max() < 100
    assert_row(rows_of(tracker.run), trace.nodes[trace.outputs[""]].id, "fwd", *outputs * 2)
    assert tracker.run.findings() == []


def test_a_scratch_buffer_is_measured_once_it_is_filled():
    model = Fn(lambda m, x: m.net(by_rows(m.scratch, x) * 1), net=mlp())
    model.register_buffer("scratch", dirty(torch.empty(2, 6, 8)))
    x = batch()[0]
    assert_row(rows_of(Tracker(model, inputs=x).run), "scratch", "fwd", x, x)


@pytest.mark.parametrize(
    "use",
    [
        lambda m, y: y + dirty(torch.empty(6, 4)).exponential_(),
        lambda m, y: y + nn.init.constant_(dirty(torch.empty(6, 4)), 1),
        lambda m, y: torch.addmm(dirty(torch.empty(6, 6)), y, y.T, beta=0),
        lambda m, y: dirty(torch.empty(6, 4)).index_copy(0, torch.arange(6), y),
        lambda m, y: half(dirty(torch.empty(2, 6, 4)), y)[torch.tensor([0])] * 1,
        lambda m, y: y * m.cache[:6].copy_(y.detach()) * m.cache[:6],
    ],
)
def test_other_ways_to_use_an_allocation(use):
    model = Fn(lambda m, x: use(m, m.net(x)), net=mlp())
    model.register_buffer("cache", dirty(torch.empty(9, 4)))
    tracker = Tracker(model)
    step(model, torch.optim.SGD(model.parameters(), lr=0.01), batch()[0])
    trace = tracker.run._trace(1)
    assert tracker.run.scales().abs_max.max() < 100
    assert trace.fwd[trace.outputs[""]] is not None


def half(scratch, y):
    scratch[0] = y
    return scratch
