"""One interface to all tokenizers: Hugging Face's, or anything whose `encode` gives ids.

Truncation, padding and special tokens are applied by us, on plain lists, so the tokenizer's own
settings (no pad token, left padding, a maximum length) neither matter nor need changing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

_FIX = (
    "Use the tokenizer the model was built for, or grow the embeddings "
    "(model.resize_token_embeddings(len(tokenizer)))."
)


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        if isinstance(tokenizer, str):
            raise TypeError(
                "tokenizer is a string. Load it first: "
                f"transformers.AutoTokenizer.from_pretrained({tokenizer[:80]!r})."
            )
        if not hasattr(tokenizer, "encode"):
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal processor
        if isinstance(tokenizer, type) or not callable(getattr(tokenizer, "encode", None)):
            raise TypeError(
                f"Expected a tokenizer (an object with an encode method), not "
                f"{type(tokenizer).__name__}. To probe with your own batch, pass inputs=."
            )
        self._tokenizer = tokenizer
        self._embeddings: int | None = None
        self.prefix, self.suffix = self._special_ends()

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        tokenizer = self._tokenizer
        if hasattr(tokenizer, "all_special_ids"):  # transformers
            with _settings_kept(getattr(tokenizer, "backend_tokenizer", None)):
                ids = tokenizer.encode(text, add_special_tokens=special, verbose=False)
        elif hasattr(tokenizer, "no_truncation"):  # tokenizers
            with _settings_kept(tokenizer):
                ids = tokenizer.encode(text, add_special_tokens=special).ids
        else:
            ids = tokenizer.encode(text)
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | bytes) or not all(
            isinstance(i, Integral) for i in ids
        ):
            raise TypeError(
                f"{type(tokenizer).__name__}.encode(text) must return a flat list of token ids."
            )
        return [int(i) for i in ids]

    def special_id(self, *roles: str) -> int | None:
        """The id of the first of these roles ("pad", "eos", "mask", …) that the tokenizer has."""
        ids = (getattr(self._tokenizer, f"{role}_token_id", None) for role in roles)
        return next((i for i in ids if isinstance(i, int)), None)

    def check_fit(self, embeddings: int) -> list[str]:
        """Refuse a vocabulary larger than the embedding table; return notices for lesser doubts.

        Some released tokenizers have added tokens that their model lacks, so those are an error
        only once `check_ids` meets one in the batch.
        """
        self._embeddings = embeddings
        base = self._count("vocab_size", "n_vocab", "get_vocab_size")
        total = self._count("__len__") or base
        sizes = (
            f"The tokenizer has {total or 0:,} tokens but the model has {embeddings:,} embeddings"
        )
        if base is not None and base > embeddings:
            raise ValueError(f"{sizes}. {_FIX}")
        if total is not None and total > embeddings:
            return [f"{sizes}: text that holds one of its added tokens will fail."]
        if total is not None and total < 0.7 * embeddings:
            return [f"{sizes}: check that they belong together."]
        return []

    def check_ids(self, largest: int) -> None:
        if self._embeddings is not None and largest >= self._embeddings:
            raise ValueError(
                f"The tokenizer gave token id {largest:,} but the model has only "
                f"{self._embeddings:,} embeddings. {_FIX}"
            )

    def _count(self, *names: str) -> int | None:
        for name in names:
            value = getattr(self._tokenizer, name, None)
            value = value() if callable(value) else value
            if isinstance(value, int):
                return value
        return None

    def _special_ends(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text, such as [CLS] and [SEP]."""
        bare, full = self.encode("the"), self.encode("the", special=True)
        for start in range(len(full) - len(bare) + 1):
            if bare and full[start : start + len(bare)] == bare:
                return full[:start], full[start + len(bare) :]
        return [], []


@contextmanager
def _settings_kept(backend: Any) -> Iterator[None]:
    """Turn off a Rust tokenizer's truncation and padding, then put them back.

    They are state on the backend: transformers overwrites them on every call, and they are saved
    with the tokenizer.
    """
    if not hasattr(backend, "no_truncation"):
        yield
        return
    truncation, padding = backend.truncation, backend.padding
    backend.no_truncation()
    backend.no_padding()
    try:
        yield
    finally:
        if truncation is not None:
            backend.enable_truncation(**truncation)
        if padding is not None:
            backend.enable_padding(**padding)
