"""A small folder costs little to open, and real runs that compress very well still open."""

import os
import sys

import numpy as np
import pytest
import torch
from torch import nn

from scalewidget import Run, Tracker
from scalewidget.data.records import Placement, Vector
from scalewidget.storage import allowance, folder

from . import costly
from .samples import series, write, write_steps
from .test_log import posix, python

#: The kinds that are quick to build and to refuse. `python -m tests.runs.costly` tries them all.
REFUSED = [
    *("padding", "many_tensors", "deep_modules", "many_ranks", "ranks_far_apart", "deep_names"),
    *("many_aliases", "wide_table", "long_name_in_many_metrics", "backwards"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_costly_folders_are_refused_in_little_memory():
    code = "import sys; from tests.runs.costly import main; main(sys.argv[1:], [1])"
    with python(code, *REFUSED, "long_name", "far_steps") as child:
        found = [line.split() for line in child.stdout]
    expected = dict.fromkeys(REFUSED, "refused") | {"long_name": "shown", "far_steps": "read"}
    assert {kind: outcome for kind, _, outcome, *_ in found} == expected
    assert max(int(mebibytes) for *_, mebibytes in found) < costly.CAP >> 20


def test_a_refusal_names_the_cause_the_limit_and_the_fix(tmp_path):
    costly.write(tmp_path / "deep", costly.deep_names(1))
    with pytest.raises(ValueError, match=r"its names would take too much.*128 MiB.*fresh copy"):
        Run.load(tmp_path / "deep")
    costly.write(tmp_path / "long", costly.long_name(1))
    with pytest.raises(ValueError, match="Ask for less of it, with names="):
        Run.load(tmp_path / "long").history()
    assert len(series(Run.load(tmp_path / "long"), "weight_norm")) == 8999


@posix
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_one_file_cannot_be_many_streams(tmp_path, link):
    write_steps(tmp_path, range(1, 100))
    link(tmp_path / str(folder.StreamName(0, 0)), tmp_path / str(folder.StreamName(0, 1)))
    with pytest.raises(ValueError, match="links to one file"):
        Run.load(tmp_path)


class Unrolled(nn.Linear):
    def forward(self, x):
        x = super().forward(x) * 0
        for _ in range(1000):
            x = x.relu()  # 每一步的数值都相同，所以这个记录压缩得非常好，而这一行又很长。
        return x


def test_the_longest_trace_of_a_dead_net_opens_from_many_ranks(tmp_path, monkeypatch):
    """Both the trace and the allowance are a thirtieth of their real size."""
    monkeypatch.setattr(allowance, "BASE", allowance.BASE // 30)
    model = Unrolled(1, 1)
    with Tracker(model, inputs=torch.ones(1, 1)) as tracker:
        trace = tracker.run._trace(0)
    for rank in range(16):
        write(tmp_path, [trace], Placement(rank, 16))
    assert len(Run.load(tmp_path)._trace(0).nodes) == len(trace.nodes) > 1000


def test_a_long_run_of_one_layer_that_is_used_48_times(tmp_path, monkeypatch):
    """Few stored values stand for many modules. The allowance must be earned by the steps."""
    monkeypatch.setattr(allowance, "BASE", allowance.BASE // 4)
    model = nn.Sequential(*[nn.TransformerEncoderLayer(2, 1, 2)] * 48)
    with Tracker(model) as tracker:
        layout = tracker._tree.layout
    assert len(layout.modules) > 20 * len(layout.names)
    write(tmp_path, [Vector(n, "weight_norm", layout, np.ones(12)) for n in range(1, 20_001)])
    assert len(series(Run.load(tmp_path), "weight_norm", "47.linear1")) == 20_000
