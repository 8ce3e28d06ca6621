import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scalewidget import Run, ScaleWidget, Tracker
from scalewidget.data import points
from scalewidget.data.records import Scalar
from scalewidget.storage import folder, stored, stream
from scalewidget.storage.stored import StoredRun

from .samples import (
    eventually,
    loss_at,
    net,
    norms_at,
    records_at,
    series,
    stream_bytes,
    train,
    write,
    write_steps,
)


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("long")
    late = Scalar(5, "loss", 1e6)
    write(path, [*(r for step in range(1, 40_001) for r in records_at(step)), late])
    return Run.load(path)


def test_steps_that_memory_thins_out_are_read_from_the_folder(long_run):
    steps, losses = long_run._data.history.series("loss")
    assert len(steps) < 35_000
    assert losses[steps == 5] == [1e6]
    assert long_run.steps == list(range(1, 40_001))
    assert series(long_run, "loss") == {s: loss_at(s) for s in range(1, 40_001)} | {5: 1e6}
    whole = series(long_run, "weight_norm", "a")
    np.testing.assert_allclose(list(whole.values()), [5 / 3 * norms_at(s)[0] for s in whole])
    assert len(whole) == 40_000


@pytest.mark.parametrize(
    "steps", [[7, 39_000], range(10, 10**15, 9_999), range(30, 20, -3), range(0), []]
)
def test_chosen_steps(long_run, steps):
    table = long_run.history(names="b.weight", steps=steps)
    expected = [step for step in range(1, 40_001) if step in steps]
    assert table["step"].tolist() == expected
    assert table["value"].tolist() == [norms_at(step)[2] for step in expected]


def test_a_few_steps_read_a_small_part_of_the_file(long_run, bytes_read):
    long_run.history(metrics="weight_norm", steps=20_000)
    assert 0 < sum(bytes_read) <= 2 * stream.WINDOW < long_run._stored.streams[0].size / 2


def test_traces_that_memory_drops_are_read_from_the_folder(tmp_path):
    model, first = net(), {}
    with Tracker(model, log_dir=tmp_path, every=1) as tracker:
        for step in range(1, 81):
            train(model, 1)
            first[step] = tracker.run._trace(step)
    run = Run.load(tmp_path)
    assert run.captured_steps == list(range(1, 81))
    assert {1, 80} <= run._data.traces.keys()
    dropped = sorted(first.keys() - run._data.traces.keys())
    assert len(dropped) == 16
    assert [s.mean for s in run._trace(dropped[3]).fwd] == [s.mean for s in first[dropped[3]].fwd]
    with pytest.raises(ValueError, match="nearest that was is 80"):
        run.scales(99)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read = [], stream._read
    monkeypatch.setattr(stream, "_read", lambda *given: counts.append(given[2]) or read(*given))
    return counts


def test_following_reads_only_what_is_new(tmp_path, bytes_read):
    folder.create(tmp_path)
    run = StoredRun(tmp_path, following=True)
    with (tmp_path / "rank-0.part-0.arrows").open("wb", buffering=0) as file:
        start, *steps = stream_bytes(range(1, 300))
        file.write(start)
        run.refresh()
        for step, batch in enumerate(steps, 1):
            file.write(batch[:100])
            run.refresh()
            assert not run.data.notices  # it is still being written
            file.write(batch[100:])
            bytes_read.clear()
            run.refresh()
            run.refresh()
            assert (run.data.last_step, bytes_read) == (step, [len(batch)])
    assert run.data.history.series("loss")[1].tolist() == [loss_at(s) for s in range(1, 300)]
    assert len(run.streams[0].chunks) < 5


def test_a_widget_follows_a_job_through_a_restart(tmp_path, quick):
    write_steps(tmp_path, [1, 2])
    widget = ScaleWidget.load(tmp_path, follow=True, view="training")
    still = ScaleWidget.load(tmp_path)
    write_steps(tmp_path, [3, 4])
    eventually(lambda: widget.run.steps == [1, 2, 3, 4])
    eventually(lambda: max(widget._snapshot["seq"], widget._increment["seq"]) > 1)
    assert (widget._data.status.state, still.run.steps) == ("following", [1, 2])
    Run._of(still._data).save(tmp_path)
    eventually(lambda: "replaced" in widget._data.notices.get("follow", ""))
    widget.close()
    still.close()
    assert widget._data.status.state == "stored"
    assert not widget._follower._thread.is_alive()


def test_a_followed_stream_that_stays_torn_is_reported(tmp_path, monkeypatch):
    folder.create(tmp_path)
    (tmp_path / "rank-0.part-0.arrows").write_bytes(b"".join(stream_bytes([1, 2]))[:-9])
    run = StoredRun(tmp_path, following=True)
    monkeypatch.setattr(stored, "PATIENCE", -1)
    run.refresh()
    assert "incomplete" in run.data.notices["torn"]


def test_load_rejects_a_misspelt_keyword(tmp_path):
    with pytest.raises(TypeError, match="Did you mean 'follow'"):
        ScaleWidget.load(tmp_path, folow=True)


def test_streams_open_with_plain_pyarrow(tmp_path):
    import pyarrow as pa

    write_steps(tmp_path, [1, 2])
    table = pa.ipc.open_stream(tmp_path / "rank-0.part-0.arrows").read_pandas()
    losses = table[table["name"] == "loss"].set_index("step")["values"].str[0]
    assert losses.equals(pd.Series({1: loss_at(1), 2: loss_at(2)}))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([64, 256, 4096]), st.booleans())
def test_thinning_by_the_bucket_keeps_the_same_points(seed, span, clean):
    random = np.random.default_rng(seed)
    values = random.choice([0, 1, 2.5, -7, np.nan, np.inf, -np.inf], (500, 100))
    values[:, :30] = random.normal(size=(500, 30))
    held = random.random(values.shape) < random.random(100) ** 4
    if clean:
        values, held = random.normal(size=values.shape).round(1), held | True
    rows = points.full(np.cumsum(random.integers(1, 3, 500)), values, held)
    fast, plain = points.thin_full(rows, span), points.thin(rows, span)
    np.testing.assert_equal(fast[:3], plain[:3])
    np.testing.assert_equal(fast.values[fast.steps >= 0], plain.values[fast.steps >= 0])
