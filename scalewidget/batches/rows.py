"""Texts to rows of token ids: one text a row where padding can be masked, else packed."""

from dataclasses import dataclass
from itertools import islice

import torch

from .sources import TextSource
from .tokens import Tokens

# No tokenizer averages more characters a token; longer texts are cut before they are encoded.
CHARS_PER_TOKEN = 32
# How many records of a dataset are looked at, at most, for texts that fill a row.
SEARCH_LIMIT = 1000


@dataclass(frozen=True)
class Rows:
    ids: torch.Tensor
    real: torch.Tensor  # bool: not padding
    text: torch.Tensor  # bool: neither padding nor a special token around the text


def padded_rows(tokens: Tokens, source: TextSource, count: int, seq_len: int, pad_id: int) -> Rows:
    """Up to `count` rows with their special tokens, padded on the right to the longest."""
    before, after = len(tokens.prefix), len(tokens.suffix)
    room = seq_len - before - after
    if room < 1:
        raise ValueError(
            f"seq_len={seq_len} leaves no room for text beside the tokenizer's {before + after} "
            f"special tokens. Use at least {before + after + 1}."
        )
    bodies = _bodies(tokens, source, count, room)
    width = before + max(map(len, bodies)) + after
    rows = [[*tokens.prefix, *body, *tokens.suffix] for body in bodies]
    ids = torch.tensor([row + [pad_id] * (width - len(row)) for row in rows], device="cpu")
    tokens.check_ids(int(ids.max()))
    position = torch.arange(width, device="cpu")
    lengths = torch.tensor([[len(row)] for row in rows], device="cpu")
    return Rows(ids, position < lengths, (position >= before) & (position < lengths - after))


def packed_rows(tokens: Tokens, source: TextSource, count: int, width: int) -> torch.Tensor:
    """Up to `count` full rows cut from the texts laid end to end, so that nothing is padding."""
    stream: list[int] = []
    for text in islice(source, count * width):
        wanted = width if source.endless else count * width - len(stream)
        ids = tokens.encode(text[: wanted * CHARS_PER_TOKEN])
        if ids:
            stream += [*tokens.prefix, *ids, *tokens.suffix][:wanted]
        if len(stream) >= count * width:
            break
    if not stream:
        raise _no_tokens(source)
    width = min(width, len(stream))
    tokens.check_ids(max(stream))
    return torch.tensor(stream[: len(stream) // width * width], device="cpu").view(-1, width)


def size_notices(shape: torch.Size, batch_size: int, seq_len: int) -> list[str]:
    if (shape[0], shape[-1]) == (batch_size, seq_len):
        return []
    return [
        f"The probe ran on {shape[0]} × {shape[-1]} tokens, not {batch_size} × {seq_len}: "
        "the text given fills no more."
    ]


def _bodies(tokens: Tokens, source: TextSource, count: int, room: int) -> list[list[int]]:
    """The first texts, cut to `room` tokens. If they are too few, what was cut off adds rows."""
    encoded: list[list[int]] = []
    full = 0
    for text in islice(source, max(count, SEARCH_LIMIT) if source.pick_long else count):
        rows_open = max(1, count - len(encoded))
        ids = tokens.encode(text[: room * CHARS_PER_TOKEN * rows_open])
        if ids:
            encoded.append(ids)
        full += len(ids) >= room
        if full == count:
            break
    if not encoded:
        raise _no_tokens(source)
    chosen = sorted(sorted(range(len(encoded)), key=lambda i: len(encoded[i]) < room)[:count])
    rests = (
        ids[start : start + room]
        for ids in encoded
        for start in range(room, len(ids) - room + 1, room)
    )
    return [encoded[i][:room] for i in chosen] + list(islice(rests, count - len(chosen)))


def _no_tokens(source: TextSource) -> ValueError:
    return ValueError(f"The tokenizer makes no tokens of {source.name}. Is its vocabulary empty?")
