import subprocess
import sys
import time
from types import SimpleNamespace

import datasets
import pytest
import torch

from scalewidget.batches import sample_text, text_batch
from scalewidget.data import progress

from .models import VOCAB, Bigram, ids_of, tiny


def rows(tokenizer, **arguments):
    return text_batch(tiny("GPT2Model"), tokenizer, **arguments).kwargs["input_ids"].tolist()


def test_rows_are_the_first_texts_with_special_tokens_kept(tokenizer):
    texts = ["ab", " ", "cdefgh", "never read"]
    expected = [[2, *ids_of("ab"), 3, 0], [2, *ids_of("cde"), 3]]
    assert rows(tokenizer, texts=texts, batch_size=2, seq_len=5) == expected


def test_one_long_text_fills_several_rows(bare_tokenizer):
    assert rows(bare_tokenizer, texts="abcdefg", seq_len=3) == [ids_of("abc"), ids_of("def")]


def test_datasets_give_their_full_rows_before_their_stubs(bare_tokenizer):
    dataset = datasets.Dataset.from_dict({"text": ["=A=", "long one", "=B=", "long two"]})
    found = rows(bare_tokenizer, texts=dataset, batch_size=2, seq_len=6)
    assert found == [ids_of("long o"), ids_of("long t")]


def test_bundled_text_gives_distinct_full_rows(bare_tokenizer):
    found = rows(bare_tokenizer, batch_size=40, seq_len=1000)
    assert len({tuple(row) for row in found}) == 40
    assert found[0][:30] == ids_of(sample_text()[:30])
    assert 3 not in torch.tensor(found)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "torch.nn.Module, not str"),
        ({"tokenizer": "gpt2"}, TypeError, r"from_pretrained\('gpt2'\)"),
        ({"tokenizer": torch.ones(2)}, TypeError, "not Tensor.*inputs="),
        ({"tokenizer": SimpleNamespace(encode=str.split)}, TypeError, "list of token ids"),
        ({"tokenizer": SimpleNamespace(encode=lambda text: [])}, ValueError, "no tokens"),
        ({"tokenizer": SimpleNamespace(encode=lambda text: [999])}, ValueError, "id 999"),
        ({"model": Bigram(50)}, ValueError, f"{VOCAB} tokens but the model has 50 embeddings"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"seq_len": 6.5}, TypeError, "seq_len must be a whole number"),
        ({"batch_size": True}, TypeError, "batch_size must be a whole number"),
        ({"batch_size": 10**9}, ValueError, "at most 4,194,304"),
        ({"texts": []}, ValueError, "no text in texts"),
        ({"texts": ["", " \n"]}, ValueError, "no text in texts"),
        ({"texts": [[1, 2]]}, ValueError, "found list.*inputs="),
        ({"texts": 3}, TypeError, "not int"),
        ({"texts": "a", "dataset_path": "b"}, ValueError, "not both"),
        ({"dataset_name": "en"}, ValueError, "dataset_path="),
    ],
)
def test_bad_input_names_its_cause(arguments, error, message, tokenizer):
    with pytest.raises(error, match=message):
        text_batch(**{"model": Bigram(), "tokenizer": tokenizer} | arguments)


def test_too_few_tokens_are_refused(tokenizer, bare_tokenizer):
    with pytest.raises(ValueError, match="Use at least 3"):
        rows(tokenizer, seq_len=2)
    with pytest.raises(ValueError, match="at least 2 tokens"):
        text_batch(tiny("GPT2LMHeadModel"), bare_tokenizer, texts="a")
    with pytest.raises(ValueError, match="no next one"):
        text_batch(Bigram(), bare_tokenizer, texts="a")


def test_added_token_beyond_the_embeddings_fails_only_when_used(bare_tokenizer):
    bare_tokenizer.add_special_tokens({"pad_token": "<new>"})
    model = tiny("GPT2LMHeadModel")
    assert "added tokens" in text_batch(model, bare_tokenizer).notices[0]
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        text_batch(model, bare_tokenizer, texts=["padded", "to this length"])


def test_much_smaller_vocabulary_is_noticed(tokenizer):
    assert "belong together" in text_batch(Bigram(500), tokenizer).notices[0]


def test_only_slow_loading_shows_progress(tokenizer, monkeypatch, capsys):
    def slowly():
        time.sleep(0.3)
        yield "At last."

    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 60)
    text_batch(Bigram(), tokenizer)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0.01)
    text_batch(Bigram(), tokenizer, texts=slowly())
    assert "Loading the probe's text" in capsys.readouterr().err


def test_progress_leaves_no_thread_and_no_start_method_behind():
    code = """
import multiprocessing, threading
from scalewidget.data.progress import progress
with progress("Loading"):
    pass
assert threading.active_count() == 1
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
