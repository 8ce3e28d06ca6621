import errno
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from scalewidget import Run, Tracker
from scalewidget.storage import folder, log

from .samples import eventually, net, series, train

ROOT = Path(__file__).parents[2]
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdin=-1, stdout=-1)


def test_steps_reach_the_disk_while_the_tracker_is_idle(tmp_path):
    model = net()
    with Tracker(model, log_dir=tmp_path):
        losses = train(model, 3)
        assert log.FLUSH_SECONDS <= 2
        eventually(lambda: Run.load(tmp_path).steps == [1, 2, 3])
        assert list(series(Run.load(tmp_path), "loss").values()) == losses


def test_a_restarted_job_continues_its_folder(tmp_path):
    losses, files = [], {}
    for _ in range(3):
        model = net()
        with Tracker(model, inputs=torch.randn(2, 6), log_dir=tmp_path, every=100) as tracker:
            losses += train(model, 4)
        files.setdefault("probe", tracker.run.scales(0))
        for path in tmp_path.iterdir():
            assert files.setdefault(path, path.read_bytes()) == path.read_bytes()
    for run in (tracker.run, Run.load(tmp_path)):
        assert series(run, "loss") == dict(enumerate(losses, 1))
        assert run.captured_steps == [0, 1, 5, 9]
        assert run.scales(0).equals(files["probe"])


def test_a_restarted_job_does_not_log_the_error_of_the_last(tmp_path, caplog):
    for bad_step in (2, None):
        with Tracker(model := net(), inputs=torch.randn(2, 6), log_dir=tmp_path):
            train(model, 2, bad_step)
    assert [message[:7] for message in caplog.messages] == ["Step 2:"]


def test_running_a_cell_again_takes_the_folder_over(tmp_path):
    model = net()
    for new_model in (False, True, False):
        Tracker(model, log_dir=tmp_path)
        train(model, 2)
        model = net() if new_model else model
    eventually(lambda: Run.load(tmp_path).steps == [1, 2, 3, 4, 5, 6])


def test_two_trackers_cannot_share_a_folder(tmp_path):
    model = net()
    with Tracker(model, log_dir=tmp_path), pytest.raises(RuntimeError, match="detach"):
        Tracker(net(), log_dir=tmp_path)


def test_two_jobs_cannot_share_a_folder_until_one_dies(tmp_path):
    code = """
import pathlib, sys
from scalewidget.storage import folder
folder.create(path := pathlib.Path(sys.argv[1]))
print(folder.Claim(path, 0), flush=True)
input()"""
    with python(code, tmp_path) as job:
        job.stdout.readline()
        with pytest.raises(RuntimeError, match="Another job is writing rank 0"):
            Tracker(net(), log_dir=tmp_path)
        job.kill()
    Tracker(net(), log_dir=tmp_path).detach()
    assert folder.streams(tmp_path) == [(0, 0)]


def test_a_script_that_just_ends_loses_nothing(tmp_path):
    code = """
import sys
from scalewidget import Tracker
from scalewidget.storage import log
from tests.runs.samples import net, train
log.FLUSH_SECONDS = 1000
Tracker(model := net(), log_dir=sys.argv[1])
train(model, 5)
sys.exit(3)"""
    with python(code, tmp_path) as job:
        assert job.wait() == 3
    assert Run.load(tmp_path).steps == [1, 2, 3, 4, 5]


def test_the_folder_stays_put_when_the_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Tracker(model := net(), log_dir="deep/er"):
        monkeypatch.chdir("deep")
        train(model, 2)
    assert Run.load("er").steps == [1, 2]


def test_a_read_only_disk_warns_once(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.warns(RuntimeWarning) as caught, Tracker(m := net(), log_dir=tmp_path / "a") as t:
        train(m, 3)
    assert ["Read-only file system" in str(w.message) for w in caught] == [True]
    assert t.run.steps == [1, 2, 3]


@posix
def test_a_full_disk_warns_once_and_loses_nothing_if_it_clears(tmp_path, quick, recwarn):
    import resource

    model, limits = net(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with Tracker(model, log_dir=tmp_path) as tracker:
        losses = train(model, 2)
        eventually(lambda: Run.load(tmp_path).steps == [1, 2])
        size = (tmp_path / "rank-0.part-0.arrows").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100, limits[1]))
        try:
            for _ in range(3):
                losses += train(model, 1)
                time.sleep(0.03)
            eventually(lambda: tracker._data.notices)
            while_full = Run.load(tmp_path).steps
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert while_full == [1, 2]
    assert sum("Can't write to" in str(w.message) for w in recwarn) == 1
    assert list(series(Run.load(tmp_path), "loss").values()) == losses


_KILLED = """
import os, sys, torch
from scalewidget import Tracker
from scalewidget.storage import log, resume
from tests.runs.samples import net, train

torch.set_num_threads(1)
log.FLUSH_SECONDS = 0.002
with Tracker(model := net()):
    train(model, 2)
list(log.batches([log.Encoder(log.Placement()).start()]))


def flush(self, flush=log.Log._flush):
    queued = [r for records in list(self._queue) for r in records]
    flush(self)
    for step in {r.step for r in queued if getattr(r, "metric", "") == "weight_norm"}:
        os.write(1, b"%d\\n" % step)


log.Log._flush = flush
while line := sys.stdin.readline():
    if not os.fork():
        os.write(1, b"%d\\n" % os.getpid())
        Tracker(model := net(), log_dir=line.strip(), every=5)
        train(model, 10**9)
    os.wait()
    os.write(1, b"dead\\n")
"""


@posix
def test_a_killed_writer_leaves_every_flushed_step(tmp_path):
    """Each job continues the folder that the last one was killed in, four to a folder."""
    seeded, flushed = random.Random(0), {}
    with python(_KILLED) as launcher:
        for attempt in range(20):
            path = tmp_path / str(attempt // 4)
            print(path, file=launcher.stdin, flush=True)
            pid = int(launcher.stdout.readline())
            steps = flushed.setdefault(path, set())
            if attempt % 4 != 1:  # the rest are killed around the time that they start
                steps.add(int(launcher.stdout.readline()))
            time.sleep(seeded.uniform(0, 0.05))
            os.kill(pid, signal.SIGKILL)
            steps.update(map(int, iter(launcher.stdout.readline, "dead\n")))
            run = Run.load(path)
            assert steps <= series(run, "weight_norm").keys()
            assert {step for step in steps if step % 5 == 0} <= set(run.captured_steps)
            assert len(run.scales()) > 0
        launcher.stdin.close()
