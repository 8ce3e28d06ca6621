import numpy as np
import pandas as pd
import pytest
import torch

from scalewidget import Run, Tracker
from scalewidget.data.layout import Layout
from scalewidget.data.records import Histogram, Notice, Scalar
from scalewidget.data.run_data import RunData
from scalewidget.views.tables import history_table

from ..data.samples import ABSENT, vector
from .samples import assert_same, in_order, net, series, train, write_steps


def tracked(steps=12, **keywords):
    model = net()
    with Tracker(model, inputs=torch.randn(4, 6), every=4, **keywords) as tracker:
        train(model, steps, bad_step=10)
        tracker.record({"val/négative": -1.0}, step=3)
        histogram = Histogram(2, "h", np.arange(4.0), np.array([5.0, 0, 1]))
        tracker._data.add(histogram, Notice("key", "Some text."))
    return tracker.run


@pytest.mark.parametrize("way", ["save", "log_dir", "copy"])
def test_nothing_is_lost(tmp_path, way):
    run = tracked(log_dir=tmp_path / "log")
    if way != "log_dir":
        (run if way == "save" else Run.load(tmp_path / "log")).save(tmp_path / "saved")
    loaded = Run.load(tmp_path / ("log" if way == "log_dir" else "saved"))
    assert run.captured_steps == [0, 1, 4, 8, 10, 12]
    assert run.findings()[0].step == 10
    assert_same(loaded, run)
    for field in ("info", "notices", "incidents", "optimizers", "histograms", "last_step"):
        np.testing.assert_equal(getattr(loaded._data, field), getattr(run._data, field))
    assert (loaded._data.status.state, loaded._data.status.interval) == ("stored", 4)


def test_thinned_history_is_saved_whole(tmp_path):
    layout = Layout(tuple(f"block{i // 10}.w{i}" for i in range(300)))
    random, data = np.random.default_rng(0), RunData()
    for step in range(1, 4001):
        norms = random.random(300).tolist()
        norms[7], norms[8] = ABSENT, np.nan if step == 77 else 1
        data.add(vector(step, "grad_norm", layout, norms))
    data.add(*(Scalar(step, "signed", random.normal()) for step in range(40_000)))
    run = Run._of(data)
    assert len(series(run, "grad_norm", "block0.w0")) < 2500
    assert len(series(run, "signed")) < 35_000
    run.save(tmp_path)
    loaded = Run.load(tmp_path)
    assert_same(loaded, run)
    in_memory = history_table(loaded._data.history, None, None, None)
    pd.testing.assert_frame_equal(in_order(in_memory), in_order(run.history()))
    part = {"names": "block0.w8", "steps": range(70, 80)}
    pd.testing.assert_frame_equal(loaded.history(**part), run.history(**part))


def test_a_tied_weight_keeps_its_other_names(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with Tracker(model, inputs=torch.ones(1, 2)) as tracker:
        tracker.run.save(tmp_path)
    assert Run.load(tmp_path)._trace(0).aliases == {"1.weight": "0.weight"}


def test_an_empty_run(tmp_path):
    Tracker(net()).run.save(tmp_path)
    loaded = Run.load(tmp_path)
    assert (loaded.steps, len(loaded.history()), loaded.findings()) == ([], 0, [])


def test_a_run_is_replaced_and_other_files_stay(tmp_path):
    write_steps(tmp_path, range(1, 50))
    (tmp_path / "notes.txt").write_text("mine")
    earlier, run = Run.load(tmp_path), tracked()
    run.save(tmp_path)
    assert_same(Run.load(tmp_path), run)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(ValueError, match="changed or removed"):
        earlier.history()


def test_saving_a_loaded_run_onto_itself_changes_nothing(tmp_path):
    write_steps(tmp_path, range(1, 50))
    run = Run.load(tmp_path)
    run.save(tmp_path)
    assert len(series(run, "loss")) == 49


@pytest.mark.parametrize("target", ["", "notes.txt"])
def test_what_is_not_a_run_is_not_overwritten(tmp_path, target):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a run"):
        tracked(1).save(tmp_path / target)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("notes.txt", "mine")]


def test_a_log_is_not_overwritten_while_in_use_or_by_its_own_thinned_run(tmp_path):
    model = net()
    with Tracker(model, log_dir=tmp_path) as tracker, pytest.raises(RuntimeError, match="writing"):
        tracked(1).save(tmp_path)
    with pytest.raises(ValueError, match="log_dir"):
        tracker.run.save(tmp_path)


@pytest.mark.parametrize(
    ("path", "error", "text"),
    [(3, TypeError, "must be a path"), ("", ValueError, "empty"), ("s3://a", ValueError, "disk")],
)
def test_bad_paths(path, error, text):
    for use in (Run.load, tracked(1).save, lambda path: Tracker(net(), log_dir=path)):
        with pytest.raises(error, match=text):
            use(path)
