"""Resuming: live, reloaded and followed, against a dict from which later steps are deleted."""

import random
import shutil
import time

import numpy as np
import pytest
import torch

from scalewidget import Run, Tracker
from scalewidget.data import table
from scalewidget.data.records import (
    START_OVER,
    Histogram,
    Incident,
    Notice,
    Placement,
    Restart,
    Scalar,
    Status,
    Vector,
)
from scalewidget.data.run_data import RunData
from scalewidget.data.trace import Trace
from scalewidget.storage import folder
from scalewidget.storage.resume import earlier
from scalewidget.storage.rows import Encoder, batches
from scalewidget.storage.stored import StoredRun
from scalewidget.storage.stream import HEADER
from scalewidget.views.feed import Feed

from ..data.test_history import points_of
from ..views.test_feed import decode
from .samples import LAYOUT, loss_at, net, records_at, series, train, write, write_steps
from .test_format import STORED


def job(path, steps, bad_step=None, resumed_from=None, **keywords):
    model = net()
    with Tracker(model, inputs=torch.randn(2, 6), log_dir=path, every=2, **keywords) as tracker:
        if resumed_from is not None:
            tracker._data.add(Restart(resumed_from))
        return tracker.run, train(model, steps, bad_step)


def followed(path):
    stored = StoredRun(path, following=True)
    return Run._of(stored.data, stored=stored)


def test_start_step_alone_just_numbers_the_steps():
    run, losses = job(None, 2, start_step=100)
    assert series(run, "loss") == dict(enumerate(losses, 101))
    assert (run.captured_steps, run._data.restarts, run._data.notices) == ([0, 101, 102], [], {})


def test_resuming_from_an_older_checkpoint(tmp_path):
    path = tmp_path / "run"
    _, first = job(path, 8, bad_step=7)
    watcher, stored = followed(path), (path / "rank-0.part-0.arrows").read_bytes()
    feed = Feed(watcher._data)
    assert watcher.findings()[0].step == 7
    assert feed.snapshot()
    live, second = job(path, 2, start_step=3)
    watcher._stored.refresh()
    live.save(tmp_path / "saved")
    Run.load(path).save(tmp_path / "copied")
    for run in (live, watcher, *map(Run.load, tmp_path.iterdir())):
        assert series(run, "loss") == dict(enumerate(first[:3] + second, 1))
        assert (run.steps, run.captured_steps) == ([0, 1, 2, 3, 4, 5], [0, 1, 2, 4])
        assert (run.history()["step"].max(), run._data.last_step) == (5, 5)
        assert [f for f in run.findings() if f.severity == "error"] == []
        assert run._data.restarts == [3]
        assert ["continued from step 4" in text for text in run._data.notices.values()] == [True]
    frames = [decode(frame) for frame in feed.increment()]
    assert frames[0]["type"] == "start"
    assert max(frame["last"].max() for frame in frames if frame["type"] == "series") == 5
    assert (path / "rank-0.part-0.arrows").read_bytes() == stored


def test_start_step_0_starts_over(tmp_path):
    job(tmp_path, 4, bad_step=2)
    write(tmp_path, [Notice("old", "Of the first job."), Scalar(0, "old", 1)])
    live, losses = job(tmp_path, 2, start_step=0)
    for run in (live, Run.load(tmp_path)):
        assert series(run, "loss") == dict(enumerate(losses, 1))
        assert run.scales(0).equals(live.scales(0))
        assert "old" not in set(run.history()["metric"])
        assert (run._data.restarts, run._data.notices, run._data.incidents) == ([], {}, {})


@pytest.mark.parametrize("step", [2, 4, 9])
def test_a_trainers_restart_replaces_the_one_at_the_folders_end(tmp_path, step):
    job(tmp_path, 4)
    watcher = followed(tmp_path)
    live, _ = job(tmp_path, 0, resumed_from=step)
    watcher._stored.refresh()
    for data in (live._data, watcher._data, Run.load(tmp_path)._data):
        assert (data.restarts, data.last_step) == ([step], step)
        assert f"from step {step + 1}:" in data.notices["continued"]
    assert earlier(tmp_path, 2).data.last_step == step


@pytest.mark.parametrize(
    ("value", "error"),
    [(-1, ValueError), (2**60, ValueError), (1.5, TypeError), (True, TypeError), ("3", TypeError)],
)
def test_bad_steps_are_refused_before_the_folder_is_touched(tmp_path, value, error):
    with pytest.raises(error, match="start_step"):
        Tracker(net(), log_dir=tmp_path / "run", start_step=value)
    assert not (tmp_path / "run").exists()
    with Tracker(net()) as tracker, pytest.raises(error, match="step"):
        tracker.record(x=1, step=value)


def test_version_1_has_restarts_where_its_parts_meet(tmp_path):
    found = {path.name: Run.load(path)._data.restarts for path in STORED.iterdir()}
    assert found == {"logged": [2], "saved": [], "sharded": []}
    shutil.copytree(STORED / "logged", tmp_path / "run")
    live, _ = job(tmp_path / "run", 1, start_step=3)
    assert live._data.restarts == Run.load(tmp_path / "run")._data.restarts == [2, 3]


def test_a_restart_inside_thinned_history(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "RECENT_ROWS", (256, 256))
    (data := RunData()).add(*(r for step in range(1, 5000) for r in records_at(step)))
    data.add(Scalar(4000, "late", 1))
    Run._of(data).save(tmp_path)
    later = [Restart(1001), *(Scalar(step, "loss", 5.0) for step in range(1002, 3000))]
    data.add(*later)
    write(tmp_path, later, job=1)
    for run in (Run._of(data), Run.load(tmp_path)):
        losses = series(run, "loss")
        assert losses == {step: loss_at(step) if step <= 1001 else 5 for step in losses}
        assert (max(losses), losses[1]) == (2999, loss_at(1))
        assert 960 < max(series(run, "weight_norm", "a")) <= 1001
        assert "late" not in {metric for metric, _ in run._data.history.tables}


def step_records(step, value):
    records = [Scalar(step, "loss", value), Vector(step, "weight_norm", LAYOUT, np.ones(3))]
    if value % 3 == 0:
        histogram = Histogram(step, "h", np.arange(2.0), np.ones(1))
        records += [Trace(step, (), (), ()), Incident(step, "update"), histogram]
    return records


@pytest.mark.parametrize("seed", range(12))
def test_random_jobs_whose_ranks_write_at_their_own_pace(tmp_path, seed):
    seeded, truth, live, values = random.Random(seed), {}, RunData(), iter(range(10**6))
    folder.create(tmp_path)
    watcher = followed(tmp_path)
    for _ in range(5):
        ranks, records = seeded.choice([1, 2, 3]), []
        begun = earlier(tmp_path, ranks)
        last = begun.data.last_step or 0
        assert last == (live.last_step or 0)
        for restart in [last, *(seeded.randint(-1, last + 3) for _ in range(seeded.randrange(3)))]:
            truth = {step: value for step, value in truth.items() if step <= restart}
            records.append([Restart(restart)])
            for step in range(max(restart, 0) + 1, restart + seeded.choice([0, 3, 6])):
                truth[step] = next(values)
                records.append(step_records(step, truth[step]))
        live.add(*(record for group in records for record in group))
        waiting = {}
        for rank in range(ranks):
            encoder = Encoder(Placement(rank, ranks))
            path = tmp_path / str(folder.StreamName(rank, folder.next_part(tmp_path, rank)))
            parts = [[encoder.start(begun.job)], *(list(encoder.rows(group)) for group in records)]
            waiting[path] = [HEADER, *(b"".join(batches(rows)) for rows in parts)]
        while waiting:
            path = seeded.choice(list(waiting))
            with path.open("ab") as file:
                file.writelines(waiting[path][: (count := seeded.randint(1, 6))])
            waiting = {p: r for p, w in waiting.items() if (r := w[count * (p == path) :])}
            watcher._stored.refresh()
            # A mean of two jobs' losses for one step would be no whole number, or a wrong one.
            assert all(v % 1 == 0 for v in points_of(watcher._data.history, "loss").values())
        captured = sorted(step for step, value in truth.items() if value % 3 == 0)
        for run in (Run._of(live), watcher, Run.load(tmp_path)):
            data = run._data
            assert series(run, "loss") == points_of(data.history, "loss") == truth
            assert (run.steps, run.captured_steps) == (sorted(truth), captured)
            assert sorted(data.incidents) == sorted(data.histograms.get("h", ())) == captured
            assert (data.restarts, data.last_step or 0) == (live.restarts, live.last_step or 0)


def test_a_rank_that_has_not_restarted_yet_is_cut_too(tmp_path):
    for rank in range(2):
        write(tmp_path, [r for s in (1, 2, 3) for r in step_records(s, 1)], Placement(rank, 2), 1)
    write(tmp_path, [Restart(1), *step_records(2, 5)], Placement(0, 2), 2)
    assert series(Run.load(tmp_path), "loss") == {1: 1, 2: 5}
    write(tmp_path, [START_OVER], Placement(1, 2), 3)
    assert Run.load(tmp_path).steps == []


def test_a_followed_run_is_finished_when_all_its_writers_have_closed(tmp_path):
    for rank in range(3):  # killed, and larger than the next job
        write_steps(tmp_path, [1], Placement(rank, 3))
    stored = StoredRun(tmp_path, following=True)
    written = max(path.stat().st_mtime for path in tmp_path.glob("*.arrows"))
    stored.refresh()
    assert (stored.data.status.state, stored.data.status.updated) == ("following", written)
    for rank, state in enumerate(["following", "finished"]):
        write(tmp_path, [Status("detached")], Placement(rank, 2), job=1)
        before = time.time()
        stored.refresh()
        assert (stored.data.status.state, stored.data.status.updated >= before) == (state, True)
    model = net()
    with Tracker(model, log_dir=tmp_path):
        stored.refresh()
        assert stored.data.status.state == "following"
    stored.refresh()
    assert stored.data.status.state == "finished"
    assert Run.load(tmp_path)._data.status.state == "stored"
