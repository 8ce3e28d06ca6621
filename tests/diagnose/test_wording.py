"""Names and source lines, as findings give them."""

import pytest
import torch
from torch import nn

from scalewidget.data.trace import Source

from .models import around, probed, trained


@pytest.mark.parametrize(
    ("file", "place"),
    [
        ("/src/model.py", "model.py:10"),
        ("<cell 7>", "cell 7, line 10"),
        ("<ipython-input-7-3f2a9c>", "cell 7, line 10"),
        ("/tmp/ipykernel_41/3724084426.py", "line 10 of a cell"),
    ],
)
def test_places(file, place):
    assert Source(file, 10, "").place == place


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("0", "module `0`"),
        ("0.1", "module `0.1`"),
        ("output", "module `output`"),
        ("layers.3", "layers.3"),
    ],
)
def test_a_module_reads_as_a_name(path, words):
    model = around(torch.log)[1]
    for name in reversed(path.split(".")):
        model, inner = nn.Sequential(), model
        model.add_module(name, inner)
    (finding,) = probed(model)
    assert finding.message.startswith(f"log in {words} made")


def test_a_spike_names_its_module():
    model = nn.Sequential(nn.Linear(16, 16))
    run = trained(model, 60, batch=lambda step: torch.randn(8, 16) * (30 if step == 50 else 1))
    (spike,) = [finding for finding in run.findings() if finding.kind == "spike"]
    assert "of it in module `0`." in spike.message


def test_inputs_and_parameters_read_as_names():
    bad = torch.full((8, 16), torch.nan)
    assert "came in with the input." in probed(nn.Linear(16, 16), bad)[0].message
    assert "came in with the input `x`." in probed(around(torch.neg)[1], bad)[0].message
    model = nn.Linear(16, 16)
    model.weight.data.fill_(torch.nan)
    assert probed(model)[0].message.startswith("parameter `weight` held")
