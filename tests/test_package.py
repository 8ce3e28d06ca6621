import re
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


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], text=True, capture_output=True)


WITHOUT_WIDGETS = """
import sys
for name in ("anywidget", "bqplot", "ipywidgets", "traitlets", "comm"):
    sys.modules[name] = None
import torch
from scalewidget import Run, Tracker
from scalewidget.cli import main

model, x, folder = torch.nn.Linear(2, 1), torch.ones(3, 2), sys.argv[1]
with Tracker(model, inputs=x, log_dir=f"{folder}/run") as tracker:
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.001).step()
assert len(Run.load(f"{folder}/run").scales(1)) == len(tracker.run.scales(1)) > 0
assert main(["check", f"{folder}/run"]) == 0
assert main(["report", f"{folder}/run", "-o", f"{folder}/report.html"]) == 0
from scalewidget import ScaleWidget
"""


def test_all_but_the_widget_works_with_no_widget_library(tmp_path):
    last_line = run_python(WITHOUT_WIDGETS, tmp_path).stderr.splitlines()[-1]
    assert re.match("ModuleNotFoundError: .*(anywidget|ipywidgets|traitlets)", last_line)
    assert "<script" in (tmp_path / "report.html").read_text(encoding="utf-8")


OLD_TORCH = """
import torch, scalewidget, scalewidget.cli
torch.__version__ = type(torch.__version__)("2.5.1+cu121")
del torch.nn.parameter.is_lazy
for name in ("Tracker", "ScaleWidget", "Observer", "make_autograd_graph", "Run"):
    try:
        print(getattr(scalewidget, name).__name__)
    except ImportError as error:
        print(error)
print(scalewidget.cli.main(["probe", "any"]))
"""


def test_an_old_torch_gets_one_sentence_and_can_still_read_runs():
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    floor = re.search(r'"torch>=([\d.]+)', project)[1]
    sentence = f"scalewidget needs torch {floor} or later, but 2.5.1+cu121 is installed."
    result = run_python(OLD_TORCH)
    assert result.stdout.splitlines() == [*[sentence] * 4, "Run", "2"]
    assert result.stderr.endswith(f"{sentence}\n")


def test_an_attribute_error_during_an_import_is_not_taken_for_a_missing_name(tmp_path, monkeypatch):
    (tmp_path / "mismatched.py").write_text("import math\nmath.gone_in_this_release")
    monkeypatch.setattr(scalewidget, "__path__", [*scalewidget.__path__, str(tmp_path)])
    monkeypatch.setitem(scalewidget._HOMES, "Broken", ".mismatched")
    with pytest.raises(ImportError, match="gone_in_this_release") as caught:
        from scalewidget import Broken  # noqa: F401
    assert isinstance(caught.value.__cause__, AttributeError)
