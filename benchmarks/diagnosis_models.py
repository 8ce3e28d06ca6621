"""Four small architectures for the diagnosis benchmark, each with a task that it can learn."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

VOCABULARY, LENGTH, BATCH, CLASSES = 64, 12, 8, 8


class Subject(NamedTuple):
    model: nn.Module
    #: Draws a batch and returns its loss.
    loss: Callable[[], Tensor]
    #: Paths of linear, convolutional and recurrent layers, and of the last of them.
    layers: list[str]
    head: str
    #: Paths of modules whose output all of the signal passes through.
    trunk: list[str]
    #: Each layer that feeds an activation, and the module in which that activation runs.
    activations: list[tuple[str, str]]


def _tokens() -> Tensor:
    return (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH)) % VOCABULARY


def decoder() -> Subject:
    """GPT-2, which returns its own loss."""
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=32, n_layer=4, n_head=2,
        bos_token_id=0, eos_token_id=0, use_cache=False, tie_word_embeddings=False,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    blocks = [f"transformer.h.{i}" for i in range(4)]
    parts = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")

    def loss() -> Tensor:
        tokens = _tokens()
        return model(tokens, labels=tokens).loss

    layers = [f"{block}.{part}" for block in blocks for part in parts]
    activations = [(f"{block}.mlp.c_fc", f"{block}.mlp.act") for block in blocks]
    return Subject(model, loss, layers, "lm_head", blocks, activations)


def encoder() -> Subject:
    """BERT with padding, and a loss outside the model."""
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=4, num_attention_heads=2,
        intermediate_size=64, max_position_embeddings=LENGTH, num_labels=CLASSES,
        attn_implementation="eager",
    )  # fmt: skip
    model = transformers.BertForSequenceClassification(config)
    blocks = [f"bert.encoder.layer.{i}" for i in range(4)]
    parts = ("attention.self.value", "attention.output.dense", "intermediate.dense", "output.dense")

    def loss() -> Tensor:
        tokens = _tokens()
        mask = torch.arange(LENGTH) < torch.randint(6, LENGTH + 1, (BATCH, 1))
        logits = model(tokens, attention_mask=mask.long()).logits
        return F.cross_entropy(logits.float(), tokens[:, 0] % CLASSES)

    layers = [f"{block}.{part}" for block in blocks for part in parts]
    activations = [
        (f"{block}.intermediate.dense", f"{block}.intermediate.intermediate_act_fn")
        for block in blocks
    ]
    return Subject(model, loss, layers, "classifier", blocks, activations)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in "12")
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.act1, self.act2 = nn.ReLU(inplace=True), nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.act2(x + self.norm2(self.conv2(self.act1(self.norm1(self.conv1(x))))))


class _ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.Sequential(*(_Residual(8) for _ in range(4)))
        self.head = nn.Linear(8, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images.to(self.stem.weight.dtype))).mean((2, 3)))


def cnn() -> Subject:
    """A residual network with BatchNorm and in-place ReLU."""
    model, patterns = _ConvNet(), torch.randn(CLASSES, 3, 1, 1)
    blocks = [f"blocks.{i}" for i in range(4)]

    def loss() -> Tensor:
        labels = torch.randint(CLASSES, (BATCH,))
        return F.cross_entropy(
            model(patterns[labels] + torch.randn(BATCH, 3, 6, 6)).float(), labels
        )

    layers = [f"{block}.conv{n}" for block in blocks for n in "12"]
    activations = [(f"{block}.norm{n}", f"{block}.act{n}") for block in blocks for n in "12"]
    return Subject(model, loss, layers, "head", blocks, activations)


class _Elman(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.read, self.recur = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        states = [torch.zeros_like(x[:, 0])]
        for step in x.unbind(1):
            states.append(torch.tanh(self.read(step) + self.recur(states[-1])))
        return torch.stack(states[1:], 1)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 24)
        self.gru = nn.GRU(24, 24, batch_first=True)
        self.cells = nn.Sequential(*(_Elman(24) for _ in range(3)))
        self.head = nn.Linear(24, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.cells(self.gru(self.embed(tokens))[0]))


def rnn() -> Subject:
    """A fused GRU under three layers that are unrolled in Python."""
    model = _Recurrent()
    cells = [f"cells.{i}" for i in range(3)]

    def loss() -> Tensor:
        tokens = _tokens()[:, :7]
        return F.cross_entropy(model(tokens[:, :-1]).float().transpose(1, 2), tokens[:, 1:])

    layers = [f"{cell}.{part}" for cell in cells for part in ("read", "recur")]
    return Subject(model, loss, layers, "head", cells, [(f"{c}.read", c) for c in cells])


ARCHITECTURES = {build.__name__: build for build in (decoder, encoder, cnn, rnn)}
