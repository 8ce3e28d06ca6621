import string

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = {token: i for i, token in enumerate([*SPECIALS, *string.printable])}


def _characters():
    backend = Tokenizer(models.WordLevel(VOCABULARY, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return backend


@pytest.fixture
def tokenizer():
    """A token for each character, between [CLS] and [SEP]."""
    backend = _characters()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    roles = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, **dict(zip(roles, SPECIALS, strict=True))
    )


@pytest.fixture
def bare_tokenizer():
    """Like GPT-2's: no pad token, and nothing added around a text."""
    return PreTrainedTokenizerFast(tokenizer_object=_characters(), eos_token="[SEP]")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
