"""The kernels' surroundings: threads, forks, the disk cache, and a numba that is not there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scalewidget.measure import Meter
from scalewidget.measure.backends.cpu import compiler, threads

from .truth import as_float64, assert_stats, close_to, true_norm

PRELUDE = """
import os, sys, torch
from scalewidget.measure import Meter
assert "numba" not in sys.modules
"""


def run(code, **environment):
    command = [sys.executable, "-W", "error", "-c", PRELUDE + code]
    root = Path(__file__).parents[2]
    done = subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True, timeout=240
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def recompile():
    compiler.compiled.cache_clear()
    yield compiler.compiled.cache_clear
    compiler.compiled.cache_clear()


def test_results_do_not_depend_on_the_threads(set_threads):
    x = torch.randn(1_000_003) * torch.randn(1_000_003).mul(9).exp()
    tensors = [x.half(), x.clone(), x[1:5], x.double()]
    x[::50_000] = torch.nan
    results = []
    for count in (1, 2, 3):
        set_threads(count)
        stats, norms = Meter().stats(x).value, Meter().norms(tensors).value
        results.append((repr(stats), norms.tolist()))
        assert torch.get_num_threads() == count
    assert results[0] == results[1] == results[2]
    assert_stats(stats, as_float64(x))
    assert norms.tolist() == close_to([true_norm(as_float64(tensor)) for tensor in tensors])


def test_only_big_tensors_use_threads_and_no_more_than_torch(set_threads, monkeypatch):
    teams = []

    def parallel(worker, job, count, flags):
        teams.append(count)
        threads._plain_call(worker, keep_gil=False)(job)

    monkeypatch.setattr(threads, "_openmp_parallel", lambda: parallel)
    for count, numel in [(3, 1000), (1, 10**6), (3, 10**6)]:
        set_threads(count)
        assert Meter().stats(torch.ones(numel)).value.numel == numel
    assert teams == [3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")
def test_torchs_own_threads_are_used_and_a_forked_child_does_not_hang():
    run("""
import signal, warnings
from scalewidget.measure.backends.cpu.threads import _openmp_parallel
assert _openmp_parallel() is not None
torch.set_num_threads(2)
x = torch.ones(10**6)
Meter().stats(x[:9])
before = os.listdir("/proc/self/task")
assert Meter().stats(x).value.mean == 1
assert os.listdir("/proc/self/task") == before
warnings.simplefilter("ignore", DeprecationWarning)
if not os.fork():
    signal.alarm(60)
    os._exit(Meter().stats(x).value.mean != 1)
assert os.wait()[1] == 0
""")


def test_a_processor_without_vector_extensions(tmp_path):
    run(
        """
from tests.measure.truth import as_float64, assert_stats
x = torch.arange(-2**15, 2**15, dtype=torch.int16).view(torch.float16)
assert_stats(Meter().stats(x).value, as_float64(x))
""",
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES="",
        NUMBA_CACHE_DIR=str(tmp_path),
    )


def test_the_disk_cache_is_used_and_may_be_damaged(recompile, monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert compiler.compiled("norms_worker").cache_hits == 0
    recompile()
    assert compiler.compiled("norms_worker").cache_hits == 1
    recompile()
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(b"damaged")
    assert Meter().norms([torch.ones(4)]).value.tolist() == [2]


def test_a_cache_that_cannot_be_written(recompile, monkeypatch):
    def refuse(self):
        raise PermissionError("read-only file system")

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert Meter().norms([torch.ones(4)]).value.tolist() == [2]


def test_without_numba(recompile, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    meter, x = Meter(), torch.randn(100)
    stats, norms = meter.stats(x), meter.norms([x])
    assert not stats.ready
    meter.resolve()
    assert_stats(stats.value, as_float64(x))
    assert norms.value.tolist() == [close_to(true_norm(as_float64(x)))]
