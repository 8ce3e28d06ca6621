"""The models from timm, PEFT and torch.nn."""

import importlib
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from .entry import Entry
from .tiny import tiny

TIMM = Path(sys.prefix, "timm-1.0.32")  # installed there by the Makefile, with no dependencies


@cache
def _import_timm():
    """timm imports torchvision, whose build must match torch's, for parts that no model here has.

    So mocks stand in for torchvision, and timm is on the path, during this import only.
    """
    names = ("", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    stand_ins = {f"torchvision{name}": mock.MagicMock() for name in names}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TIMM)
        for name, stand_in in stand_ins.items():
            patch.setitem(sys.modules, name, stand_in)
        return importlib.import_module("timm")


def timm(name, size=32, **settings):
    def build():
        return _import_timm().create_model(name, num_classes=4, **settings)

    return Entry("timm", f"timm-{name}", build, lambda model: (torch.randn(2, 3, size, size),))


def lora(name, base, task, targets, **settings):
    def build():
        import peft

        # B starts at zero by default, which would make every gradient of A zero too.
        config = peft.LoraConfig(
            task_type=task, r=2, target_modules=targets, init_lora_weights=False, **settings
        )
        return peft.get_peft_model(tiny(base), config)

    return Entry("PEFT", name, build)


def layer(name, build, *shapes):
    return Entry("torch.nn", name, build, lambda model: tuple(torch.randn(s) for s in shapes))


def _packed(model):
    return (nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 8), [5, 3, 2]),)


_SEQUENCE = (5, 3, 8)
_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2}

ENTRIES = [
    timm("resnet18", channels=(8, 8, 16, 16)),
    timm("test_efficientnet"),
    timm("test_nfnet"),
    timm("test_byobnet"),
    timm("mobilenetv3_small_050", 64),
    timm("regnety_002", 64),
    timm("densenet121", growth_rate=4, block_config=(2, 2)),
    timm("convnextv2_atto", dims=(8, 8, 16, 16), depths=(1, 1, 1, 1), drop_path_rate=0.1),
    timm("vit_tiny_patch16_224", **_VIT),
    timm("eva02_tiny_patch14_224", **_VIT),
    timm("cait_xxs24_224", **_VIT),
    timm("xcit_nano_12_p8_224", img_size=32, embed_dim=32, depth=2),
    timm("swin_tiny_patch4_window7_224", img_size=32, embed_dim=12, depths=(2, 2), window_size=4),
    timm("mixer_s16_224", img_size=32),
    lora("lora-llama", "LlamaForCausalLM", "CAUSAL_LM", "all-linear", lora_dropout=0.1),
    lora("lora-gpt2", "GPT2LMHeadModel", "CAUSAL_LM", ["c_attn"], fan_in_fan_out=True),
    lora("lora-bert", "BertForSequenceClassification", "SEQ_CLS", ["query", "word_embeddings"]),
    lora("lora-t5", "T5ForConditionalGeneration", "SEQ_2_SEQ_LM", ["q", "v"]),
    lora("dora-qwen3", "Qwen3ForCausalLM", "CAUSAL_LM", ["q_proj", "v_proj"], use_dora=True),
    layer("RNN", partial(nn.RNN, 8, 8, 2), _SEQUENCE),
    layer("GRU", partial(nn.GRU, 8, 8, 2, dropout=0.1), _SEQUENCE),
    layer("LSTM", partial(nn.LSTM, 8, 8, 2, bidirectional=True), _SEQUENCE),
    layer("LSTM-projected", partial(nn.LSTM, 8, 8, proj_size=4), _SEQUENCE),
    Entry("torch.nn", "LSTM-packed", partial(nn.LSTM, 8, 8), _packed),
    layer("RNNCell", partial(nn.RNNCell, 8, 8), (3, 8)),
    layer("GRUCell", partial(nn.GRUCell, 8, 8), (3, 8)),
    layer("LSTMCell", partial(nn.LSTMCell, 8, 8), (3, 8)),
    layer("MultiheadAttention", partial(nn.MultiheadAttention, 8, 2), *[_SEQUENCE] * 3),
    layer("TransformerEncoderLayer", partial(nn.TransformerEncoderLayer, 8, 2, 16), _SEQUENCE),
    layer(
        "TransformerDecoderLayer",
        partial(nn.TransformerDecoderLayer, 8, 2, 16, norm_first=True),
        *[_SEQUENCE] * 2,
    ),
    layer(
        "Transformer", partial(nn.Transformer, 8, 2, 2, 2, 16, batch_first=True), *[_SEQUENCE] * 2
    ),
]
