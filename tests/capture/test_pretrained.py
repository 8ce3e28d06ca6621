"""One line on real models, against plain hooks in float64."""

import pytest
import torch
import transformers
from transformers import AutoTokenizer

from scalewidget import ScaleWidget
from scalewidget.batches import text_batch

from .truth import assert_identical, assert_trace_matches, leaf_truth, series, state_of

TEXT_MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "distilbert/distilbert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
}


def check(model, inputs, make_widget):
    before = state_of(model)
    widget = make_widget()
    assert_identical(state_of(model), before)

    def run_backward():
        loss = model(**inputs).loss
        loss.backward()
        return loss.item()

    loss, outputs, parameters = leaf_truth(model, run_backward)
    assert series(widget.run, "loss") == {0: loss}
    assert_trace_matches(widget.run, outputs, parameters)
    assert widget.run._data.info.parameters == model.num_parameters()
    widget.close()


def check_text(model, tokenizer):
    inputs = text_batch(model, tokenizer, batch_size=2, seq_len=16).kwargs
    check(model, inputs, lambda: ScaleWidget(model, tokenizer, batch_size=2, seq_len=16))


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models(name):
    model = getattr(transformers, TEXT_MODELS[name]).from_pretrained(name)
    check_text(model, AutoTokenizer.from_pretrained(name))


def test_a_llama_in_training_mode():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=384, **sizes, **heads)
    )
    check_text(model, transformers.ByT5Tokenizer())


def test_a_resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.tensor([1, 2])}
    check(model.train(), inputs, lambda: ScaleWidget(model, inputs=inputs))
