"""Real weights: distilgpt2 in float16 has harmless infinities that must not be blamed."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scalewidget import Tracker

from .models import where

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def stock():
    return AutoModelForCausalLM.from_pretrained(NAME).half()


@pytest.fixture
def model(stock):
    return copy.deepcopy(stock)


@pytest.fixture(scope="module")
def batch():
    tokens = AutoTokenizer.from_pretrained(NAME)("The river rose overnight.", return_tensors="pt")
    return {**tokens, "labels": tokens["input_ids"]}


def run_of(model, batch):
    with Tracker(model, inputs=batch) as tracker:
        return tracker.run


def test_an_absorbed_infinity_is_no_finding(model, batch):
    run = run_of(model, batch)
    assert "transformer.h.1.mlp.act" in set(run.scales().query("infs > 0").module)
    assert run.findings() == []


def test_the_layer_that_overflows_is_named(model, batch):
    model.transformer.h[3].mlp.c_proj.weight.data *= 2000
    (finding,) = run_of(model, batch).findings()
    assert where(finding) == ("non_finite", "transformer.h.3.mlp.c_proj", "addmm", "fwd")


def test_a_dead_mlp_is_named(model, batch):
    model.transformer.h[2].mlp.c_fc.bias.data.fill_(-100)
    finding = run_of(model.float(), batch).findings()[0]
    assert (finding.kind, finding.module) == ("dead", "transformer.h.2.mlp.act")
    assert "c_fc.bias (all -100)" in finding.message


def test_one_adamw_step_is_blamed_and_not_the_embedding_after_it(model, batch):
    optimizer = torch.optim.AdamW(model.parameters())
    with Tracker(model, every=1) as tracker:
        model(**batch).loss.backward()
        optimizer.step()
        model(**batch).loss.backward()
        (finding,) = tracker.run.findings()
    assert (finding.kind, finding.step) == ("optimizer", 1)
    assert tracker.run.scales(2).nans.any()
