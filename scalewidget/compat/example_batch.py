"""`example_batch`: a shuffled sample of long texts from a dataset, as token ids."""

import os
import random
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ..batches.build import MAX_TOKENS
from ..batches.huggingface import IGNORED
from ..batches.rows import padded_rows
from ..batches.sources import TextSource, open_texts
from ..batches.tokens import Tokens
from ..data.choices import whole_number
from ..data.progress import progress

DATASET, CONFIGURATION = "wikitext", "wikitext-103-v1"
BUFFER, SEED = 10_000, 1472
_CHARS_PER_TOKEN = 4
_BUNDLED_PASSAGES = 64


def example_batch(
    tokenizer: Any,
    batch_size: int,
    seq_len: int,
    dataset_path: str | os.PathLike[str] = DATASET,
    dataset_name: str | None = CONFIGURATION,
    shuffle_buffer_size: int = BUFFER,
    seed: int = SEED,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(inputs, attn_mask, labels)`, each [batch_size, seq_len], from a dataset's `test` split.

    Labels are the inputs moved on by one token, and −100 at padding. They are for models that
    don't shift labels themselves: give a Hugging Face causal model `labels=inputs`.

    Args:
        dataset_path: A hub dataset, a dataset folder or a text file. If the default can't be
            reached, a warning says so and the bundled text is used.
        dataset_name: The dataset's configuration or, where it has none, the text's column.
    """
    tokens = Tokens(tokenizer)
    texts = example_texts(
        batch_size, seq_len, dataset_path, dataset_name, shuffle_buffer_size, seed
    )
    pad_id = tokens.special_id("pad", "eos", "unk") or 0
    rows = padded_rows(
        tokens, TextSource("the dataset", iter(texts)), batch_size, seq_len + 1, pad_id
    )
    if len(rows.ids) < batch_size:
        warnings.warn(
            f"The dataset's long texts fill only {len(rows.ids)} of {batch_size} rows.",
            stacklevel=2,
        )
    missing = 0, seq_len + 1 - rows.ids.shape[1]
    ids, real = pad(rows.ids, missing, value=pad_id), pad(rows.real, missing)
    return (
        ids[:, :-1].contiguous(),
        real[:, :-1].long(),
        ids[:, 1:].masked_fill(~real[:, 1:], IGNORED),
    )


def example_texts(
    batch_size: int,
    seq_len: int,
    path: str | os.PathLike[str],
    name: str | None,
    buffer: int = BUFFER,
    seed: int = SEED,
) -> list[str]:
    """Up to `batch_size` texts, each of over four characters for every token wanted."""
    size = whole_number("batch_size", batch_size, 1) * whole_number("seq_len", seq_len, 1)
    if size > MAX_TOKENS:
        raise ValueError(f"batch_size × seq_len is {size:,}, and can be at most {MAX_TOKENS:,}.")
    buffer, seed = whole_number("shuffle_buffer_size", buffer, 1), whole_number("seed", seed, 0)
    path, least = os.fspath(path), _CHARS_PER_TOKEN * seq_len
    is_default = path in (DATASET, f"Salesforce/{DATASET}") and not os.path.exists(path)
    try:
        with progress("Loading the example text"):
            shuffled = _shuffled(path, name if is_default else _part(path, name), buffer, seed)
            texts = list(islice((t for t in shuffled if len(t) > least and t.strip()), batch_size))
    except ValueError as error:
        if not (is_default and name == CONFIGURATION):
            raise
        cause = type(error.__cause__ or error).__name__
        warnings.warn(
            f"Could not reach the dataset {path!r} ({cause}), so the bundled text is used.",
            stacklevel=3,
        )
        passages = open_texts(None, None, None, seq_len=seq_len)
        pool = list(islice(passages, max(batch_size, _BUNDLED_PASSAGES)))
        return random.Random(seed).sample(pool, batch_size)
    if not texts:
        raise ValueError(
            f"No text in {path!r} is over {least:,} characters ({_CHARS_PER_TOKEN} × seq_len). "
            "Lower seq_len, or use longer texts."
        )
    return texts


def _part(path: str, name: str | None) -> str | None:
    """The default configuration stands only for a dataset that can have it."""
    if name not in (CONFIGURATION, "default"):
        return name
    card = Path(path).expanduser() / "README.md"
    if os.path.isfile(card):
        return name if name in card.read_text(encoding="utf-8", errors="replace") else None
    on_hub = not os.path.exists(card.parent)
    return name if on_hub and (name == "default" or DATASET in path) else None


def _shuffled(path: str, part: str | None, buffer: int, seed: int) -> Iterator[str]:
    """With the shuffle of `datasets`, so that a seed picks the texts that it picks there."""
    import datasets

    stream = datasets.IterableDataset.from_generator(
        _records, gen_kwargs={"path": path, "part": part}
    )
    return (record["text"] for record in stream.shuffle(seed=seed, buffer_size=buffer))


def _records(path: str, part: str | None) -> Iterator[dict[str, str]]:
    source = open_texts(None, path, part, seq_len=1, splits=("test", "validation", "train"))
    with closing(source):
        yield from ({"text": text} for text in source.texts)
