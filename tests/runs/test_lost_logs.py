"""What users do to a folder while a job writes it, and odd text in what the job measures."""

import json
import os
import shutil
import signal
import zlib

import pytest
import torch
from torch import nn

from scalewidget import Run, Tracker
from scalewidget.data.records import Notice, Placement
from scalewidget.storage import folder, rows, schema
from scalewidget.storage.stored import StoredRun
from scalewidget.storage.stream import HEADER, Row, batch_bytes
from scalewidget.views.feed import Feed

from ..data.test_sinks import points
from ..views.test_feed import decode
from .samples import assert_same, eventually, net, series, train, write_steps
from .test_log import posix, python

NAME = "rank-0.part-0.arrows"
ODD, SPELT = "caf\udce9", r"caf\udce9"


def test_lone_surrogates_are_spelt_out_everywhere(tmp_path):
    scope = {}
    exec(compile("def forward(self, **x): return self[0](*x.values())", ODD, "exec"), scope)
    model, path = type("Net", (nn.Sequential,), {"forward": scope["forward"]})(), tmp_path / ODD
    model.add_module(ODD, nn.Linear(6, 2))
    with Tracker(model, inputs={ODD: torch.ones(2, 6)}, log_dir=path / "log") as tracker:
        optimizer = torch.optim.SGD([model[0].weight], 0.1)
        model(x=torch.full((2, 6), torch.nan)).sum().backward()
        optimizer.step()
        tracker.record({ODD: 1, "😀\\": 2})
        tracker._data.add(Notice(ODD, ODD))
    tracker.run.save(path / "saved")
    for run in (tracker.run, Run.load(path / "log"), Run.load(path / "saved")):
        assert_same(run, tracker.run)
        assert (series(run, ODD), series(run, "😀\\")) == ({1: 1}, {1: 2})
        assert f"{SPELT}.weight" in set(run.scales()["id"]) & set(run.history()["name"])
        assert SPELT in {node.source.file for node in run._trace(0).nodes if node.source}
        assert run._data.notices[SPELT] == SPELT
        frames = [decode(frame) for frame in Feed(run._data, run.findings).snapshot()]
        assert json.dumps(frames, default=str, ensure_ascii=False).encode()
    run.save_html(path / "run.html")
    assert SPELT in (path / "run.html").read_text()
    run.to_tensorboard(path / "board")
    assert points((path / "board").rename(tmp_path / "board"), SPELT) == [(1, 1)]


@pytest.mark.parametrize(
    "text", [ODD, "\ud83d", "😀\ude00", "\ud83d😀", r"\udce9", "\\\udce9", "\udce9\udce9\ud83d"]
)
def test_surrogates_that_the_first_release_stored(text):
    expected = text.encode(errors="backslashreplace").decode()
    assert schema.decode(json.dumps(text).encode(), str) == expected


def test_numbers_that_the_first_release_stored_though_json_lacks_them(tmp_path):
    folder.create(tmp_path)
    row = Row("optimizers", 1, detail=b'{"names":["A"],"eps":Infinity,"unheld":[]}')
    (tmp_path / NAME).write_bytes(HEADER + batch_bytes([rows.Encoder(Placement()).start(), row]))
    assert Run.load(tmp_path)._data.optimizers == (1, ("A",), None, ())


def test_unknown_keys_and_extra_items_are_skipped():
    node = [
        "x",
        "",
        "neg",
        "input",
        [2],
        "float32",
        [],
        True,
        False,
        False,
        "",
        "",
        ["f", 1, "c", 0],
    ]
    stored = {"nodes": [[*node, {}]], "modules": {}, "outputs": {}, "roots": [0], "new": [1]}
    stored |= {"functions": [["f", "leaf", 0, [["s", "t", 1, 0]], 0]], "edges": [[0, 0, None, 0]]}
    packed = zlib.compress(json.dumps(stored).encode())
    fields = rows.traces.unpack_structure(packed, rows.Allowance(None, 0))
    assert (fields["nodes"][0].source, fields["graph"].edges) == (("f", 1, "c"), ((0, 0, None),))


_HOLDER = """
import os, pathlib, shutil, sys, time
from scalewidget.storage import folder
folder.create(path := pathlib.Path(sys.argv[1]))
claim = folder.Claim(path, 0)
shutil.copytree(path, f"{path}-copy")
if not os.fork():
    print(os.getpid(), flush=True)
time.sleep(60)"""


@posix
def test_the_lock_outlasts_a_copy_but_not_its_job(tmp_path):
    with python(_HOLDER, tmp_path / "run") as job:
        loader = int(job.stdout.readline())
        try:
            with pytest.raises(RuntimeError, match="Another job"):
                folder.Claim(tmp_path / "run", 0)
            folder.Claim(tmp_path / "run-copy", 0).release()
            job.kill()
            job.wait()
            folder.Claim(tmp_path / "run", 0).release()
        finally:
            job.kill()
            os.kill(loader, signal.SIGKILL)


def replace_stream(path):
    shutil.copy(path / NAME, path / "new")
    (path / "new").replace(path / NAME)


HARM = {
    "delete the folder": (shutil.rmtree, "was deleted"),
    "delete the stream": (lambda path: (path / NAME).unlink(), "was deleted"),
    "replace the stream": (replace_stream, "was deleted"),
    "empty the stream": (lambda path: (path / NAME).write_bytes(b""), "overwritten"),
    "delete the manifest": (lambda path: (path / folder.MANIFEST).unlink(), "is gone"),
    "move the folder": (lambda path: path.rename(path.with_name("moved")), "was moved"),
}


@posix
@pytest.mark.parametrize("harm", HARM)
def test_harm_to_the_folder_gives_one_warning(tmp_path, quick, recwarn, harm):
    model, path, (do, text) = net(), tmp_path / "run", HARM[harm]
    with Tracker(model, log_dir=path) as tracker:
        train(model, 2)
        eventually(lambda: Run.load(path).steps == [1, 2])
        do(path)
        train(model, 1)
        eventually(lambda: tracker._data.notices)
        train(model, 1)
    assert [text in str(w.message) for w in recwarn if w.category is RuntimeWarning] == [True]
    if harm == "move the folder":
        assert Run.load(tmp_path / "moved").steps == [1, 2, 3, 4]
    elif harm != "delete the manifest":
        tracker.run.save(path)
        assert (Run.load(path).steps, Run.load(path)._data.notices) == ([1, 2, 3, 4], {})


def test_a_reader_notices_a_new_run_under_the_old_names(tmp_path):
    write_steps(tmp_path, [1, 2])
    follower, run = StoredRun(tmp_path, following=True), Run.load(tmp_path)
    shutil.rmtree(tmp_path)
    write_steps(tmp_path, [3, 4])
    for read in (follower.refresh, run.history, lambda: run.save(tmp_path / "copy")):
        with pytest.raises(ValueError, match="changed or removed"):
            read()
