import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import transformers
from torch import nn

from scalewidget import example_batch, plot, track_scales, visualiser

from ..batches.models import Bigram, tiny
from .test_track_scales import METRICS, Function, Net, batch, graph_of


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def artists(ax, gid):
    return [artist for artist in ax.collections if artist.get_gid() == gid]


def marks(ax, gid):
    names = labels(ax)
    return {names[int(y)]: x for found in artists(ax, gid) for x, y in found.get_offsets()}


def notes(ax):
    rows = labels(ax)
    found = (text for text in ax.texts if not text.get_text().startswith("FP"))
    return {(rows[text.get_position()[1]], text.get_text()) for text in found}


@pytest.mark.parametrize(
    ("metric", "measure"),
    [
        ("mean_abs", lambda t: t.abs().mean()),
        ("abs_mean", lambda t: t.mean().abs()),
        ("standard deviation", torch.std),
        ("abs_max", lambda t: t.abs().max()),
        ("abs_min", lambda t: t.abs().min()),
        ("numel", torch.numel),
    ],
)
def test_marks_sit_at_the_metric(metric, measure):
    model = Net()
    ax = plot(graph_of(model, *batch()), metric=metric)
    weight = model.up.weight
    for name, tensor in (("forward", weight.detach()), ("backward", weight.grad)):
        expected = float(measure(tensor.double()))
        assert marks(ax, f"{name} weights")["up.weight"] == pytest.approx(expected, rel=1e-4)
    assert ax.get_xlabel() == METRICS.get(metric, metric)


def test_the_axis_its_limits_and_the_theme():
    before = dict(plt.rcParams)
    ax = plot(graph_of(Net(), *batch()), "A title")
    ax.figure.canvas.draw()
    assert (ax.get_xscale(), ax.xaxis.get_transform().base) == ("log", 2)
    assert (ax.xaxis.get_ticks_position(), ax.get_title()) == ("top", "A title")
    assert [line.get_xdata()[0] for line in ax.lines] == [2**-14, 2**-6, 448, 65504]
    assert dict(plt.rcParams) == before
    drawn = ax.get_tightbbox()
    assert ax.figure.bbox.contains(*drawn.min)
    assert ax.figure.bbox.contains(*drawn.max)


def test_arrows_run_with_the_data_and_whiskers_skip_zeros():
    ax = plot(graph_of(Function(lambda x: (4 * x).sum()), torch.tensor([0, 1.0, 2])))
    assert labels(ax) == ["x", "mul", "sum"]
    forward, backward = (artists(ax, f"{side} arrows")[0] for side in ("forward", "backward"))
    assert forward.ends.tolist() == [[[1, 0], [4, 1]], [[4, 1], [12, 2]]]
    assert backward.ends.tolist() == [[[1, 1], [4, 0]], [[1, 2], [1, 1]]]
    assert [line[:, 0].tolist() for line in artists(ax, "whiskers")[0].get_segments()] == [
        [1, 2],
        [4, 8],
    ]


def test_switches():
    graph = graph_of(Net(), *batch())
    bare = plot(graph, prune_same_scale=False, show_arrows=False, show_error_bars=False)
    assert set(labels(bare)) - set(labels(plot(graph))) == {"view"}
    assert not artists(bare, "whiskers") + artists(bare, "forward arrows")
    assert labels(plot(graph, include="up")) == ["up.weight", "up.bias", "up · linear"]
    narrow = plot(graph, xmin=2**-3, xmax=1)
    assert narrow.get_xlim() == (2**-3, 1)
    assert marks(narrow, "forward above")["cross_entropy"] == 1
    assert marks(narrow, "backward below")["up.weight"] == 2**-3


def test_zeros_nans_and_masks_have_their_own_marks():
    def function(x):
        return x * 0, (-x).sqrt(), x / 0, torch.full_like(x, torch.finfo().min)

    tracked = track_scales(Function(function))
    tracked(torch.tensor([1.0, 2]))
    ax = plot(tracked.scales_graph())
    assert notes(ax) == {("sqrt", "NaN"), ("div", "inf")}
    assert set(marks(ax, "forward tensors")) == {"x"}
    assert set(marks(ax, "forward above")) == {"full_like"}
    assert ax.get_xlim()[1] < 2**24
    assert notes(plot(tracked.scales_graph(), show_zero_tensors=True)) - notes(ax) == {("mul", "0")}


def test_names_are_text(tmp_path):
    model = nn.Sequential()
    model.add_module(r"$\nothing$", nn.Linear(2, 1))
    ax = plot(graph_of(model, torch.ones(2)))
    ax.figure.savefig(tmp_path / "plot.pdf")
    assert r"$\nothing$.weight" in labels(ax)


def test_bad_options_are_refused_before_anything_runs(tokenizer):
    for options, error, message in [
        ({"metric": "mean"}, ValueError, "'mean_abs', 'abs_mean', 'std', 'abs_max', 'abs_min'"),
        ({"xmin": 0}, ValueError, "above 0"),
        ({"xmin": 2, "xmax": 1}, ValueError, "below xmax"),
        ({"tittle": "x"}, TypeError, "tittle"),
    ]:
        with pytest.raises(error, match=message):
            visualiser(Bigram(), tokenizer, 2, 8, dataset_path="./absent.txt", **options)


def test_too_few_and_too_many_rows():
    with pytest.raises(ValueError, match="modules that match 'absent'"):
        plot(graph_of(Net(), *batch()), include="absent")
    long = graph_of(Function(lambda x: math.prod([1] * 3000, start=x)), torch.ones(()))
    with pytest.raises(ValueError, match="at most 3,000 tensors, not 3,001"):
        plot(long, prune_same_scale=False)


def test_visualiser_on_a_plain_model_leaves_no_trace(tokenizer, corpus):
    model, state = Bigram(), torch.get_rng_state()
    ax = visualiser(model, tokenizer, 2, 8, dataset_path=corpus, title="Bigram")
    assert list(marks(ax, "backward weights")) == ["table.weight"]
    assert (ax.get_title(), model.table.weight.grad) == ("Bigram", None)
    assert torch.equal(torch.get_rng_state(), state)
    assert not marks(visualiser(model, tokenizer, 2, 8, False, corpus), "backward weights")
    with pytest.raises(ValueError, match="105 tokens but the model has 9 embeddings"):
        visualiser(Bigram(9), tokenizer, 2, 8, dataset_path=corpus)


def test_visualiser_shifts_labels_once(bare_tokenizer, corpus):
    model = tiny("GPT2LMHeadModel", initializer_range=1.0)
    inputs, _, _ = example_batch(bare_tokenizer, 2, 16, corpus)
    logits = model(inputs).logits[:, :-1].flatten(0, 1).double()
    loss = nn.functional.cross_entropy(logits, inputs[:, 1:].flatten()).item()
    ax = visualiser(model, bare_tokenizer, 2, 16, dataset_path=corpus)
    assert marks(ax, "forward tensors")["cross_entropy"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
        ("distilbert/distilbert-base-uncased", transformers.AutoModelForMaskedLM),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_visualiser_on_pretrained_models(name, auto, corpus):
    model, tokenizer = auto.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    ax = visualiser(model, tokenizer, 2, 12, dataset_path=corpus)
    assert len(set(labels(ax))) == len(labels(ax))
    weights = marks(ax, "forward weights")
    assert weights.keys() == marks(ax, "backward weights").keys()
    for path, parameter in model.named_parameters():
        expected = np.abs(parameter.detach().numpy()).mean(dtype=float)
        assert weights[path] == pytest.approx(expected, rel=1e-5)
