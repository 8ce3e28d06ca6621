import math
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from traitlets import TraitError

from scalewidget.data.records import ModelInfo, Notice, Scalar
from scalewidget.views import bundle

from ..browser.samples import Sample, stack_trace, stats_of


class Page(HTMLParser):
    def __init__(self, widget):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(widget._repr_mimebundle_()[0]["text/html"])

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("trait", "value", "hint"),
    [
        ("metric", "mean", "mean_abs"),
        ("view", "Scales", "'scales'"),
        ("expanded", "blocks", "tuple of module paths"),
        ("expanded", (1,), "tuple of module paths"),
        ("selected", 3, "string"),
    ],
)
def test_a_bad_value_says_what_is_allowed(trait, value, hint):
    with pytest.raises(TraitError, match=f"{trait}.*{hint}"):
        setattr(Sample(), trait, value)


def test_the_browsers_default_never_undoes_a_choice_made_in_python():
    proposal = {"type": "expand", "was": [], "now": ["blocks"]}
    untouched, chosen = Sample(), Sample(expanded=["head"])
    for widget in (untouched, chosen):
        widget._handle_custom_msg(proposal, [])
    assert (untouched.expanded, chosen.expanded) == (("blocks",), ("head",))


def test_widgets_share_their_assets_until_those_are_closed():
    first, second = Sample(), Sample()
    assert first._assets is second._assets
    assert len(first._esm) < 3000
    reference = first.get_state()["_assets"]
    first._assets.close()
    assert first.get_state()["_assets"] == reference
    first._repr_mimebundle_()
    assert first._assets.comm is not None


def test_a_missing_bundle_says_how_to_build_it(monkeypatch, tmp_path):
    monkeypatch.setattr(bundle, "STATIC", tmp_path)
    with pytest.raises(FileNotFoundError, match="npm run build"):
        Sample()


def test_the_fallback_gives_each_blocks_output():
    trace = stack_trace(blocks=40, step=3)
    fwd = list(trace.fwd)
    fwd[trace.outputs["blocks.1"]] = stats_of([1, -2, math.nan])
    texts = Page(Sample(replace(trace, fwd=tuple(fwd)), Scalar(3, "loss", 0.25))).texts
    assert texts[0] == "Stack · 3,072 params · float32 · cpu · step 3 · loss 0.25"
    assert texts[texts.index("blocks.1") + 1] == "1.5, 1 NaN"
    assert "and 8 more" in texts


def test_the_fallback_keeps_names_as_text():
    name = "<img src=x onerror=alert(1)>"
    trace = replace(stack_trace(), outputs={name: 1})
    page = Page(Sample(trace, ModelInfo(name), Notice("key", name)))
    assert sum(name in text for text in page.texts) == 3
    assert not page.tags & {"img", "script", "style"}


def test_the_fallback_of_an_empty_run():
    assert "No forward pass had been captured yet." in Page(Sample()).texts
