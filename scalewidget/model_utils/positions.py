"""Picking positions out of a batch of sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor


def gather_last_tokens(hidden_states: Tensor, input_seq_lens: Tensor | Sequence[int]) -> Tensor:
    """[B, S, H] to [B, H]: the state at position length − 1 of each sequence."""
    lengths = _indices("input_seq_lens", input_seq_lens, hidden_states, ndim=1, first=1)
    return hidden_states[torch.arange(len(lengths), device=lengths.device), lengths]


def reshape_gather(
    inputs: Tensor, masked_lm_positions: Tensor | Sequence[Sequence[int]], do_reshape: bool = True
) -> Tensor:
    """The states of [B, S, H] at positions [B, P]: [B, P, H], or [B·P, H] without `do_reshape`."""
    positions = _indices("masked_lm_positions", masked_lm_positions, inputs, ndim=2, first=0)
    picked = inputs[torch.arange(len(positions), device=positions.device)[:, None], positions]
    return picked if do_reshape else picked.flatten(0, 1)


def _indices(name: str, given: object, states: Tensor, ndim: int, first: int) -> Tensor:
    """Checks positions that count from `first`, and returns them counted from 0."""
    if states.ndim != 3:
        raise ValueError(f"Expected states of shape [B, S, H], not {list(states.shape)}.")
    batch, length, _ = states.shape
    values = torch.as_tensor(given, device=states.device)
    if ndim == 1 and values.shape == (batch, 1):
        values = values[:, 0]
    if values.ndim != ndim or len(values) != batch:
        wanted = f"[{batch}]" if ndim == 1 else f"[{batch}, P]"
        raise ValueError(f"{name} must have shape {wanted}, not {list(values.shape)}.")
    if values.numel() and (values.is_floating_point() or values.dtype == torch.bool):
        raise TypeError(f"{name} must hold integers, not {values.dtype}.")
    indices = values.long() - first
    outside = ((indices < 0) | (indices >= length)).nonzero()
    if len(outside):
        where = outside[0].tolist()
        raise ValueError(
            f"{name}{where} is {int(values[tuple(where)])}, but the sequences have {length} "
            f"positions: it must be from {first} to {length - 1 + first}."
        )
    return indices
