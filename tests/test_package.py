import subprocess
import sys
from pathlib import Path

import pytest

import scalewidget

HEAVY = {"bqplot", "datasets", "graphviz", "matplotlib", "numba", "pandas", "transformers"}
WIDGETS = {"anywidget", "ipywidgets"}


def test_public_names():
    """Whatever is added here has to keep working for ever."""
    assert sorted(scalewidget.__all__) == [
        "Finding",
        "Observer",
        "Run",
        "ScaleWidget",
        "TensorboardWriter",
        "Trace",
        "Tracker",
        "example_batch",
        "gradient_norm_fn",
        "gradients_fn",
        "graph_to_dataframe",
        "make_autograd_graph",
        "plot",
        "prune_non_float_tensors",
        "prune_same_scale_tensors",
        "prune_selected_nodes",
        "sample_text",
        "track_scales",
        "visualiser",
        "weight_norm_fn",
        "weights_fn",
    ]
    assert dir(scalewidget) == sorted(scalewidget.__all__)


@pytest.mark.parametrize("name", scalewidget.__all__)
def test_public_name_resolves_and_is_documented(name):
    value = getattr(scalewidget, name)
    assert value.__name__ == name
    assert value.__doc__


def test_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="ScaleWidgit"):
        _ = scalewidget.ScaleWidgit


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import scalewidget", HEAVY | WIDGETS | {"numpy", "torch"}),
        ("from scalewidget import Run", HEAVY | WIDGETS | {"torch"}),
        ("from scalewidget import Tracker, sample_text", HEAVY | WIDGETS),
        ("from scalewidget import ScaleWidget", HEAVY),
    ],
)
def test_heavy_libraries_wait_until_used(statement, unwanted):
    command = [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"]
    loaded = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).split()
    assert "scalewidget" in loaded
    assert not unwanted & set(loaded)
