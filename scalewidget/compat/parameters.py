"""What `Observer` and `TensorboardWriter` read off parameters.

They log to reveal faults, so unlike `Stats`, their numbers don't pass over NaN and infinity.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..data.stats import Stats
from ..measure import Meter, adapters
from ..measure.adapters import encoded, is_readable, unwrap
from ..torch_api.unseen import no_torch_function


def weight_norm_fn(module: nn.Module) -> Tensor:
    """The L2 norm of a module's trainable parameters, as a 0-d tensor."""
    return _norm(trainable(module))


def gradient_norm_fn(module: nn.Module) -> Tensor:
    """The L2 norm of a module's gradients, as a 0-d tensor. With none, it is 0."""
    return _norm(gradients_of(module))


def weights_fn(module: nn.Module) -> list[Tensor]:
    """A module's trainable parameters, detached and on the CPU."""
    return _on_cpu(trainable(module))


def gradients_fn(module: nn.Module) -> list[Tensor]:
    """The gradients that a module's trainable parameters have, detached, dense and on the CPU."""
    return _on_cpu(gradients_of(module))


def trainable(module: nn.Module) -> list[Tensor]:
    held = map(unwrap, module.parameters())
    return [p for p in held if p.requires_grad and not nn.parameter.is_lazy(p)]


def gradients_of(module: nn.Module) -> list[Tensor]:
    weights = trainable(module)
    return [g for g in adapters.gradients_of(weights) if g is not None]


def norms_of(tensors: Sequence[Tensor]) -> list[float]:
    """What can't be measured counts as 0."""
    meter = Meter()
    norms = meter.norms(tensors)
    meter.resolve()
    return norms.value.values.tolist()


def mean_and_std(stats: Stats) -> tuple[float, float]:
    return (stats.mean, stats.std) if stats.finite == stats.numel else (math.nan, math.nan)


def as_scalar(value: float, sources: Sequence[Tensor]) -> Tensor:
    """float32, unless the value came from float64 or doesn't fit."""
    narrow = torch.finfo(torch.float32)
    wide = any(t.dtype in (torch.float64, torch.complex128) for t in sources) or (
        narrow.max < abs(value) < math.inf or 0 < abs(value) < narrow.tiny
    )
    return torch.tensor(value, dtype=torch.float64 if wide else torch.float32, device="cpu")


def _norm(tensors: list[Tensor]) -> Tensor:
    norms = norms_of(tensors)
    # hypot would let an infinity hide a NaN.
    return as_scalar(math.nan if math.isnan(sum(norms)) else math.hypot(*norms), tensors)


def _on_cpu(tensors: list[Tensor]) -> list[Tensor]:
    with no_torch_function():
        held = (t for t in tensors if not t.is_meta and is_readable(t))
        return [encoded.real(t).detach().cpu().to_dense() for t in held]
