"""Tiny models with random weights, sized for the character tokenizers."""

import torch
import transformers
from torch import nn

from .conftest import VOCABULARY

VOCAB = len(VOCABULARY)
_ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
_SIZES = {
    "T5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
    "Bart": {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "pad_token_id": 0,
    },
    "XLNet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16},
}


def tiny(name, **settings):
    cls = getattr(transformers, name)
    sizes = _SIZES.get(cls.config_class.__name__.removesuffix("Config"), _ENCODER)
    defaults = {"vocab_size": VOCAB, "bos_token_id": 2, "eos_token_id": 3, **sizes}
    return cls(cls.config_class(**defaults | settings)).eval()


def run(model, batch):
    return model(*batch.args, **batch.kwargs)


def ids_of(text):
    return [VOCABULARY[character] for character in text]


class Bigram(nn.Module):
    def __init__(self, vocab=VOCAB):
        super().__init__()
        self.table = nn.Embedding(vocab, vocab)

    def forward(self, inputs, labels):
        logits = self.table(inputs)
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), labels.view(-1))


def next_token_loss(model, texts):
    """The mean over all tokens, from each text run alone with no padding, mask or labels."""
    losses = []
    for text in texts:
        ids = torch.tensor(ids_of(text))
        logits = model(input_ids=ids[None], use_cache=False).logits[0].double()
        losses.append(nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none"))
    return torch.cat(losses).mean().item()
