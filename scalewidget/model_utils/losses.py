"""Normalising a summed loss."""

import torch
from torch import Tensor

from ..data.choices import one_of

_SCALE_TYPES = ("num_masked", "num_cls", "batch_size", None)


def scale_loss_value(
    loss: Tensor,
    label_weights: Tensor | None,
    scale_type: str | None,
    batch_size: int | None,
    output_type: torch.dtype | None = torch.float32,
) -> Tensor:
    """Divides a loss, and casts it to `output_type` unless that is None.

    The divisor is the sum of `label_weights` plus 1e-5 for the scale types "num_masked" and
    "num_cls", `batch_size` for "batch_size", and 1 for None.
    """
    one_of("scale_type", scale_type, _SCALE_TYPES)
    loss = torch.as_tensor(loss)
    wide = torch.promote_types(loss.dtype, torch.float32)  # a float16 count overflows at 65,504
    divisor: Tensor | int = 1
    if scale_type == "batch_size":
        if batch_size is None or not batch_size > 0:
            raise ValueError(f"batch_size must be above 0 for this scale_type, not {batch_size}.")
        divisor = batch_size
    elif scale_type is not None:
        if label_weights is None:
            raise ValueError(f"scale_type={scale_type!r} needs label_weights.")
        divisor = torch.as_tensor(label_weights, device=loss.device).sum(dtype=wide) + 1e-5
    unchanged = loss.dtype if loss.is_floating_point() else wide
    return (loss.to(wide) / divisor).to(output_type or unchanged)
