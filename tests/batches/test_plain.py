from types import SimpleNamespace

import pytest
import torch
from torch import nn

from scalewidget.batches import text_batch

from ..marks import needs_torchscript
from .models import VOCAB, Bigram, ids_of, run


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        torch.compile,
        pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript),
    ],
)
def test_labels_are_the_inputs_moved_on_and_nothing_is_padded(wrap, bare_tokenizer):
    batch = text_batch(wrap(Bigram()), bare_tokenizer, texts=["abcde", "f", "ghij"], seq_len=3)
    inputs, labels = batch.args
    assert inputs.tolist() == [ids_of("abc"), ids_of("efg")]
    assert labels.tolist() == [ids_of("bcd"), ids_of("fgh")]
    assert "2 × 3 tokens, not 4 × 3" in batch.notices[0]


def test_bundled_text_fills_the_batch(bare_tokenizer):
    model = Bigram()
    batch = text_batch(model, bare_tokenizer)
    assert run(model, batch)[0].shape == (4, 64, VOCAB)
    assert batch.notices == ()


def test_model_without_labels_gets_only_ids(bare_tokenizer):
    model = nn.Sequential(nn.Embedding(VOCAB, 4), nn.Linear(4, 2))
    assert run(model, text_batch(model, bare_tokenizer)).shape == (4, 64, 2)


def test_optional_arguments_are_filled_by_name(bare_tokenizer):
    class Model(Bigram):
        def forward(self, idx, temperature=1.0, attention_mask=None, targets=None): ...

    batch = text_batch(Model(), bare_tokenizer, texts="abc")
    assert [value.tolist() for value in batch.args] == [[ids_of("ab")]]
    given = {name: value.tolist() for name, value in batch.kwargs.items()}
    assert given == {"targets": [ids_of("bc")], "attention_mask": [[1, 1]]}


@pytest.mark.parametrize(
    ("name", "value", "length"),
    [
        ("wpe", nn.Embedding(200, 4), 200),
        ("pos_embed", nn.Parameter(torch.zeros(1, 12, 4)), 12),
        ("config", SimpleNamespace(block_size=9), 9),
        ("post_norm", nn.Linear(4, 4), 300),
    ],
)
def test_position_limit_is_found_by_its_usual_names(name, value, length, bare_tokenizer):
    model = Bigram()
    setattr(model, name, value)
    assert text_batch(model, bare_tokenizer, seq_len=300).args[0].shape == (4, length)


def test_argument_that_text_cannot_fill_is_named(bare_tokenizer):
    class Model(Bigram):
        def forward(self, inputs, labels, image): ...

    with pytest.raises(TypeError, match=r"Model.forward needs image.*inputs="):
        text_batch(Model(), bare_tokenizer)


def test_any_encode_method_is_a_tokenizer():
    as_bytes = SimpleNamespace(encode=lambda text: list(text.encode()))
    assert text_batch(Bigram(256), as_bytes, texts="abc").args[1].tolist() == [[98, 99]]


def test_raw_rust_tokenizer_keeps_its_truncation(bare_tokenizer):
    raw = bare_tokenizer.backend_tokenizer
    raw.enable_truncation(2)
    assert text_batch(Bigram(), raw, texts="abcd").args[0].tolist() == [ids_of("abc")]
    assert raw.truncation["max_length"] == 2
