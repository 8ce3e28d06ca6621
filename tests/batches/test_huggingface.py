import random
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy

from scalewidget.batches import text_batch

from .models import VOCAB, ids_of, next_token_loss, run, tiny

TEXTS = ["A short one.", "This text is a good deal longer.", "Tiny"]


def close(value):
    return pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "BartForCausalLM"])
def test_causal_loss_predicts_next_tokens_and_ignores_padding(name, bare_tokenizer):
    model = tiny(name)
    bare_tokenizer.padding_side = "left"
    batch = text_batch(model, bare_tokenizer, texts=TEXTS, batch_size=3)
    output = run(model, batch)
    assert output.loss.item() == close(next_token_loss(model, TEXTS))
    assert output.get("past_key_values") is None
    assert batch.kwargs["use_cache"] is False


def test_labels_are_moved_on_for_a_model_that_does_not_move_them(bare_tokenizer):
    batch = text_batch(tiny("XLNetLMHeadModel"), bare_tokenizer, texts=["abc"])
    assert batch.kwargs["labels"].tolist() == [[*ids_of("bc"), -100]]


def test_distilgpt2_loss_is_its_own_on_the_bundled_text():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    batch = text_batch(model, transformers.AutoTokenizer.from_pretrained(name), seq_len=32)
    ids = batch.kwargs["input_ids"]
    with torch.no_grad():
        output = run(model, batch)
    expected = cross_entropy(output.logits[:, :-1].flatten(0, 1).double(), ids[:, 1:].flatten())
    assert (ids.shape, batch.notices) == ((4, 32), ())
    assert output.loss.item() == close(expected.item())
    assert expected < 5  # labels shifted twice give about 10


def test_masked_model_scores_only_the_hidden_tokens(tokenizer):
    model = tiny("BertForMaskedLM")
    batch = text_batch(model, tokenizer, texts=TEXTS)
    ids, labels = batch.kwargs["input_ids"], batch.kwargs["labels"]
    original = tokenizer(TEXTS, padding=True, return_tensors="pt")
    hidden = ids == tokenizer.mask_token_id
    assert hidden.sum(1).tolist() == [2, 5, 1]
    assert torch.equal(torch.where(hidden, labels, ids), original.input_ids)
    assert torch.equal(batch.kwargs["attention_mask"], original.attention_mask)
    assert original.input_ids[hidden].min() > 4  # no special token
    output = run(model, batch)
    expected = cross_entropy(output.logits[hidden].double(), original.input_ids[hidden])
    assert output.loss.item() == close(expected.item())


def test_missing_mask_token_is_noticed(bare_tokenizer):
    assert "no mask token" in text_batch(tiny("BertForMaskedLM"), bare_tokenizer).notices[0]


@pytest.mark.parametrize("start", [0, None])
def test_encoder_decoder_reproduces_its_text(start, tokenizer):
    model = tiny("T5ForConditionalGeneration", decoder_start_token_id=start)
    losses = []
    for text in TEXTS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        shifted = nn.functional.pad(ids[:, :-1], (1, 0))
        logits = model(input_ids=ids, decoder_input_ids=shifted).logits[0].double()
        losses.append(cross_entropy(logits, ids[0], reduction="none"))
    loss = run(model, text_batch(model, tokenizer, texts=TEXTS)).loss
    assert loss.item() == close(torch.cat(losses).mean().item())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForSequenceClassification", {"num_labels": 3, "problem_type": "regression"}),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}),
        ("BertForTokenClassification", {"num_labels": 5}),
        ("BertForQuestionAnswering", {}),
        ("BertForMultipleChoice", {}),
        ("BertForNextSentencePrediction", {}),
        ("BertForPreTraining", {}),
        ("ElectraForPreTraining", {}),
        ("LlamaForSequenceClassification", {"pad_token_id": 1}),
        ("BartForConditionalGeneration", {}),
        ("BartForSequenceClassification", {}),
        ("T5ForQuestionAnswering", {"decoder_start_token_id": 0}),
    ],
)
def test_each_head_gives_a_loss_that_padding_does_not_move(name, settings, tokenizer):
    model = tiny(name, **settings)
    batch = text_batch(model, tokenizer, texts=[*TEXTS, "x" * 99], seq_len=20)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # such as a regression target that broadcasts
        loss = run(model, batch).loss
    assert 0 < loss.item() < 100
    real = batch.kwargs["attention_mask"].bool()
    assert not real.all()
    if "start_positions" in batch.kwargs:
        start, end = batch.kwargs["start_positions"], batch.kwargs["end_positions"]
        assert ((start > 0) & (start <= end) & (end < real.sum(1) - 1)).all()
    elif not name.startswith("Llama"):  # which finds the last token by its id
        batch.kwargs["input_ids"][~real] = 50
        assert run(model, batch).loss.item() == close(loss.item())


def test_decoder_classifier_pools_the_last_real_token(bare_tokenizer):
    model = tiny("GPT2ForSequenceClassification", pad_token_id=1)
    logits = run(model, text_batch(model, bare_tokenizer, texts=TEXTS)).logits
    alone = torch.cat([model(torch.tensor([ids_of(text)])).logits for text in TEXTS])
    torch.testing.assert_close(logits, alone)


def test_decoder_classifier_without_a_pad_token_gets_one_row(bare_tokenizer):
    model = tiny("GPT2ForSequenceClassification")
    batch = text_batch(model, bare_tokenizer)
    assert run(model, batch).logits.shape == (1, 2)
    assert ["pad_token_id" in notice for notice in batch.notices] == [True]


@pytest.mark.parametrize("name", ["BertModel", "GPT2Model", "T5Model", "T5EncoderModel"])
def test_headless_model_gets_no_labels(name, tokenizer):
    model = tiny(name)
    batch = text_batch(model, tokenizer)
    assert "labels" not in batch.kwargs
    assert run(model, batch).last_hidden_state.shape == (4, 64, 16)


@pytest.mark.parametrize(("name", "limit"), [("GPT2LMHeadModel", 20), ("RobertaForMaskedLM", 18)])
def test_seq_len_is_cut_to_the_position_limit(name, limit, tokenizer):
    model = tiny(name, max_position_embeddings=20)
    batch = text_batch(model, tokenizer, seq_len=10**9)
    assert run(model, batch).logits.shape[:2] == (4, limit)
    assert f"to {limit}, the model's position limit" in batch.notices[0]


class PassesAll(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class NamesSome(PassesAll):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return self.inner(input_ids, attention_mask=attention_mask, labels=labels)


class Renames(PassesAll):
    def forward(self, x, mask, y):
        return self.inner(x, attention_mask=mask, labels=y)


def lora(model, **settings):
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], **settings)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    "wrap",
    [
        PassesAll,
        NamesSome,
        Renames,
        nn.DataParallel,
        lora,
        lambda model: lora(model, task_type="CAUSAL_LM"),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_wrappers_give_the_same_loss(wrap, bare_tokenizer):
    model = tiny("LlamaForCausalLM")
    expected = next_token_loss(model, TEXTS)
    wrapped = wrap(model)
    batch = text_batch(wrapped, bare_tokenizer, texts=TEXTS)
    with torch.compiler.set_stance("force_eager"):
        assert run(wrapped, batch).loss.item() == close(expected)


def test_wrapper_with_its_own_loss_gets_labels_moved_on(bare_tokenizer):
    class OwnLoss(PassesAll):
        def forward(self, inputs, labels):
            logits = self.inner(inputs).logits
            return logits, cross_entropy(logits.flatten(0, 1), labels.view(-1))

    model = OwnLoss(tiny("LlamaForCausalLM"))
    _, loss = run(model, text_batch(model, bare_tokenizer, texts=TEXTS[:1]))
    assert loss.item() == close(next_token_loss(model.inner, TEXTS[:1]))


def test_prompt_tuning_takes_up_positions(bare_tokenizer):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model = peft.get_peft_model(tiny("GPT2LMHeadModel", n_positions=20), config)
    assert run(model, text_batch(model, bare_tokenizer)).logits.shape == (4, 20, VOCAB)


def test_vision_model_is_sent_to_inputs(tokenizer):
    config = transformers.ResNetConfig(hidden_sizes=[4], depths=[1], embedding_size=4)
    with pytest.raises(TypeError, match=r"does not run on text.*inputs="):
        text_batch(transformers.ResNetModel(config), tokenizer)


def test_nothing_changes_and_the_batch_repeats(tokenizer):
    model = tiny("BertForMaskedLM")
    tokenizer(TEXTS, padding="max_length", truncation=True, max_length=8)

    def state():
        return (
            tokenizer.backend_tokenizer.to_str(),
            repr(vars(tokenizer)),
            model.config.to_dict(),
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
        )

    before = state()
    first = text_batch(model, tokenizer)
    assert state() == before
    assert first.kwargs["input_ids"].shape == (4, 64)
    torch.manual_seed(1)
    assert torch.equal(text_batch(model, tokenizer).kwargs["labels"], first.kwargs["labels"])


def test_tensors_follow_the_model_not_the_default_device(tokenizer):
    model = tiny("BertForMaskedLM")
    with torch.device("meta"):
        assert text_batch(model, tokenizer).kwargs["labels"].device.type == "cpu"
    assert text_batch(model.to("meta"), tokenizer).kwargs["labels"].is_meta
