"""Sinks that work, sinks that fail, and Ctrl-C at every line of adding to a run."""

import itertools
import sys
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import scalewidget
from scalewidget import Observer, Run, TensorboardWriter, Tracker
from scalewidget.data import history, table
from scalewidget.data.records import Histogram, Placement, Scalar
from scalewidget.data.run_data import RunData
from scalewidget.sinks.logger import Logger
from scalewidget.sinks.tensorboard import TensorBoard
from scalewidget.storage.log import Log
from scalewidget.views import publisher
from scalewidget.views.feed import Feed

from ..runs.samples import LAYOUT, eventually, loss_at, net, norms_at, records_at, series, train
from .samples import ABSENT, vector
from .test_history import points_of


class Broken:
    calls = 0

    def add(self, *_):
        self.calls += 1
        raise OSError("no route")

    log = add


def points(folder, tag):
    return [(p.step, p.value) for p in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.mark.drops_sink
def test_a_sink_that_fails_is_dropped_with_one_warning_and_the_rest_go_on(tmp_path):
    model, broken, logged = net(), Broken(), []
    with Tracker(model, log_dir=tmp_path) as tracker:
        tracker._data.sinks.insert(0, broken)
        tracker._data.sinks.append(Logger(SimpleNamespace(log=logged.append)))
        with pytest.warns(RuntimeWarning, match=r"Broken.*OSError: no route") as caught:
            losses = train(model, 3)
    assert (len(caught), broken.calls) == (1, 1)
    assert list(tracker._data.notices.values()) == [str(caught[0].message)]
    assert [values["loss"] for values in logged if "loss" in values] == losses
    assert list(series(Run.load(tmp_path), "loss").values()) == losses


@pytest.mark.drops_sink
def test_a_warning_that_is_set_to_raise_is_logged_instead(caplog):
    (data := RunData()).sinks.append(Broken())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data.add(Scalar(1, "loss", 1))
    assert ["no route" in message for message in caplog.messages] == [True]


@pytest.mark.drops_sink
def test_the_compat_writers_drop_what_fails(tmp_path):
    broken, writer = Broken(), TensorboardWriter(tmp_path)
    writer._logs["train"]._writer.add_summary = Broken().add
    for sink in (broken, writer):
        observer = Observer(net(), sink=sink)
        with pytest.warns(RuntimeWarning, match="no route") as caught:
            first, second = observer.log_weight_norm(), observer.log_weight_norm()
        assert (len(caught), len(first), second) == (1, 3, first)
    writer.add_validation_scalar("x", 2, 5)
    writer.close()
    assert (broken.calls, points(tmp_path / "log/validation", "x")) == (1, [(5, 2)])


def test_keys_name_the_model_its_modules_and_its_parameters(tmp_path):
    data, logged = RunData(), []
    histogram = Histogram(3, "h", np.arange(3.0), np.ones(2))
    with SummaryWriter(tmp_path) as writer:
        data.sinks += [Logger(SimpleNamespace(log=logged.append)), TensorBoard(writer.file_writer)]
        data.add(vector(3, "grad_norm", LAYOUT, [3, 4, ABSENT]), Scalar(4, "x", -1), histogram)
    norms = {"grad_norm/a.weight": 3, "grad_norm/a.bias": 4, "grad_norm/a": 5, "grad_norm": 5}
    assert logged == [norms | {"h": histogram}, {"x": -1}]
    assert (points(tmp_path, "grad_norm/a"), points(tmp_path, "x")) == ([(3, 5)], [(4, -1)])


def test_a_second_export_replaces_the_first_and_leaves_other_event_files(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("mine", 7, 1)
    run = Run._of(RunData())
    for step in (1, 2):
        run._data.add(Scalar(1, "x", step), Scalar(step, "x", step))
        run.to_tensorboard(tmp_path)
    assert (points(tmp_path, "x"), points(tmp_path, "mine")) == ([(1, 2), (2, 2)], [(1, 7)])


def interrupted_at(line, work):
    """Presses Ctrl-C at the n-th distinct line that scalewidget runs. False if it runs fewer."""
    seen = set()
    lines, package = itertools.count(), str(Path(scalewidget.__file__).parent)

    def trace(frame, event, _):
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            if next(lines) == line:
                raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= line, "Ctrl-C was swallowed"
    return False


@pytest.mark.parametrize("reads", [False, True], ids=["adding", "reading"])
def test_ctrl_c_at_any_line_loses_no_earlier_step(tmp_path, monkeypatch, reads):
    """The interrupted call fills a batch, amends a thinned step, and makes the table thin."""
    monkeypatch.setattr(history, "_BATCH", 1000 if reads else 5)
    monkeypatch.setattr(table, "RECENT_ROWS", (4, 4))
    monkeypatch.setattr(publisher, "SHORTEST_PAUSE", 0.001)
    monkeypatch.setattr("scalewidget.storage.folder.sync", lambda _: None)
    for line in itertools.count():
        data, sent, path = RunData(), [], tmp_path / str(line)
        (log := Log(path, Placement(), pytest.fail)).start()
        data.sinks.append(log)
        for step in range(1, 14):
            data.add(*records_at(step))
            _ = step == 10 and data.history.tables
        data.add(*records_at(2))
        view = publisher.Publisher(Feed(data), lambda *u, s=sent: s.append(u), lambda _: None)
        data.sinks += [] if reads else [view]
        work = (lambda d=data: d.history.tables) if reads else lambda d=data: d.add(*records_at(14))
        interrupted = interrupted_at(line, work)
        if not reads:
            other = threading.Thread(target=data.add, args=records_at(15), daemon=True)
            other.start()
            eventually(lambda other=other, sent=sent: sent and not other.is_alive())
        view.close()
        log.close()
        live, loaded = Run._of(data), Run.load(path)
        steps = loaded.steps
        assert set(steps) | {14} == set(range(1, 15 if reads else 16))
        for run in (live, loaded):
            assert points_of(run._data.history, "loss") == {s: loss_at(s) for s in steps}
            norms = points_of(run._data.history, "weight_norm", "a.bias")
            assert norms == {s: norms_at(s)[1] for s in steps}
        if not interrupted:
            break
    assert line > 100
