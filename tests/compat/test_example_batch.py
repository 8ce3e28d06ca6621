import datasets
import pytest
import torch

from scalewidget import example_batch, sample_text

from ..batches.conftest import VOCABULARY

CHARACTERS = {index: token for token, index in VOCABULARY.items()}


def decoded(row):
    return "".join(CHARACTERS[i] for i in row.tolist())


@pytest.mark.parametrize(("buffer", "seed"), [(10_000, 1472), (7, 3)])
def test_it_picks_what_the_datasets_shuffle_picks(bare_tokenizer, corpus, buffer, seed):
    stream = datasets.load_dataset(corpus, split="test", streaming=True)
    shuffled = stream.shuffle(seed=seed, buffer_size=buffer)
    texts = [record["text"] for record in shuffled if len(record["text"]) > 4 * 12][:3]
    inputs, mask, labels = example_batch(
        bare_tokenizer, 3, 12, corpus, shuffle_buffer_size=buffer, seed=seed
    )
    assert list(map(decoded, inputs)) == [text[:12] for text in texts]
    assert list(map(decoded, labels)) == [text[1:13] for text in texts]
    assert torch.equal(mask, torch.ones(3, 12, dtype=torch.long))
    assert bare_tokenizer.pad_token is None


def test_padding_is_masked_and_not_scored(tmp_path):
    class Words:
        def encode(self, text):
            return [len(word) for word in text.split()]

    path = tmp_path / "texts.txt"
    path.write_text("internationalisation of it\n")
    with pytest.warns(UserWarning, match="only 1 of 2 rows"):
        inputs, mask, labels = example_batch(Words(), 2, 5, path)
    assert inputs.tolist() == [[20, 2, 2, 0, 0]]
    assert mask.tolist() == [[1, 1, 1, 0, 0]]
    assert labels.tolist() == [[2, 2, -100, -100, -100]]


def test_a_named_configuration(bare_tokenizer, tmp_path):
    card = "".join(
        f"- config_name: {name}\n  data_files:\n  - split: test\n    path: {name}.txt\n"
        for name in ("a", "b")
    )
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{card}---\n")
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name * 50)
    assert decoded(example_batch(bare_tokenizer, 1, 4, tmp_path, "b")[0][0]) == "bbbb"


def test_only_the_default_dataset_falls_back(bare_tokenizer, monkeypatch):
    asked = []

    def unreachable(*args, **kwargs):
        asked.append(args)
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    with pytest.warns(UserWarning, match="bundled text"):
        inputs, _, _ = example_batch(bare_tokenizer, 3, 20)
    assert asked == [("Salesforce/wikitext", "wikitext-103-v1")]
    assert len(set(map(decoded, inputs))) == 3
    assert all(decoded(row) in " ".join(sample_text().split()) for row in inputs)
    for other in [{"dataset_path": "owner/corpus"}, {"dataset_name": "wikitext-2-v1"}]:
        with pytest.raises(ValueError, match=r"Could not load .* no route"):
            example_batch(bare_tokenizer, 3, 20, **other)


def test_bad_input(bare_tokenizer, corpus):
    with pytest.raises(ValueError, match="over 400,000 characters"):
        example_batch(bare_tokenizer, 1, 100_000, corpus)
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        example_batch(bare_tokenizer, 0, 8, corpus)
    with pytest.raises(ValueError, match="at most 4,194,304"):
        example_batch(bare_tokenizer, 10**6, 8, corpus)
    with pytest.raises(FileNotFoundError):
        example_batch(bare_tokenizer, 1, 8, f"{corpus}/absent.txt")
