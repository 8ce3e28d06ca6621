"""Weight initializers by name. Each is a distribution with a centre and a width."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..data.choices import one_of, whole_number

_SETTINGS: dict[str, dict[str, Any]] = {
    "constant": {"value": 0.0},
    "uniform": {"minval": -0.05, "maxval": 0.05},
    "normal": {"mean": 0.0, "stddev": 0.05},
    "truncated_normal": {"mean": 0.0, "stddev": 0.05},
    "glorot_uniform": {},
    "glorot_normal": {},
    "variance_scaling": {"scale": 1.0, "mode": "fan_in", "distribution": "truncated_normal"},
}
_GLOROT = {"glorot_uniform": "uniform", "glorot_normal": "truncated_normal"}
#: Of each distribution at width 1: uniform on ±1, a unit normal cut at ±2, and one left whole.
_STANDARD_DEVIATIONS = {
    "truncated_normal": 0.87962566103423978,
    "untruncated_normal": 1.0,
    "uniform": 1 / math.sqrt(3),
}
_CHOICES = {"mode": ("fan_in", "fan_out", "fan_avg"), "distribution": tuple(_STANDARD_DEVIATIONS)}


def create_initializer(
    spec: str | Mapping[str, Any], seed: int | None = None
) -> Callable[[Tensor], Tensor]:
    """A function that fills a tensor in place and returns it.

    Args:
        spec: A name, or a dict of `name` and settings: `constant` (value), `uniform` (minval,
            maxval), `normal` and `truncated_normal` (mean, stddev), `glorot_uniform`,
            `glorot_normal`, or `variance_scaling` (scale, mode, distribution).
        seed: Starts a private random stream, which successive tensors continue. Default: torch's
            global generator.
    """
    name, settings = _parsed(spec)
    generator = None
    if seed is not None:
        generator = torch.Generator().manual_seed(whole_number("seed", seed, least=0))

    @torch.no_grad()
    def initialize(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"An initializer fills a tensor, not a {type(tensor).__name__}.")
        if name == "constant":
            return tensor.fill_(settings["value"])
        if not tensor.is_floating_point():
            raise TypeError(f"The {name} initializer fills floats, not {tensor.dtype}.")
        distribution, centre, width = _shape_of(name, settings, tensor.shape)
        return tensor.copy_(_draw(distribution, tensor, generator).mul_(width).add_(centre))

    return initialize


def _parsed(spec: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(spec, str | Mapping):
        raise TypeError(f"spec must be a name or a dict with 'name', not {type(spec).__name__}.")
    given: dict[str, Any] = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = one_of("initializer", given.pop("name", None), _SETTINGS)
    for key, value in given.items():
        one_of(f"{name} setting", key, ["name", *_SETTINGS[name]])
        if key in _CHOICES:
            one_of(key, value, _CHOICES[key])
        elif not isinstance(value, numbers.Real):
            raise TypeError(f"{key} must be a number, not {value!r:.60}.")
        elif name != "constant" and not math.isfinite(value):
            raise ValueError(f"{key} must be finite, not {value}.")
    settings = _SETTINGS[name] | given
    if settings.get("stddev", 0) < 0:
        raise ValueError(f"stddev must be at least 0, not {settings['stddev']}.")
    if settings.get("scale", 1) <= 0:
        raise ValueError(f"scale must be above 0, not {settings['scale']}.")
    if settings.get("minval", 0) > settings.get("maxval", 0):
        raise ValueError(f"minval ({settings['minval']}) is above maxval ({settings['maxval']}).")
    if name in _GLOROT:
        return name, {"scale": 1.0, "mode": "fan_avg", "distribution": _GLOROT[name]}
    return name, settings


def _shape_of(name: str, settings: dict[str, Any], size: torch.Size) -> tuple[str, float, float]:
    """The distribution, its centre and its width."""
    if name == "uniform":
        low, high = settings["minval"], settings["maxval"]
        return name, (low + high) / 2, (high - low) / 2
    if "stddev" in settings:
        return name, settings["mean"], settings["stddev"]
    deviation = math.sqrt(settings["scale"] / max(_fan(size, settings["mode"]), 1))
    return settings["distribution"], 0.0, deviation / _STANDARD_DEVIATIONS[settings["distribution"]]


def _fan(size: torch.Size, mode: str) -> float:
    """Weights are [out, in, *kernel]. Both fans of a vector are its length."""
    if len(size) < 2:
        return size.numel()
    fan_out, fan_in = (side * size[2:].numel() for side in size[:2])
    return {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]


def _draw(distribution: str, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Seeded values are drawn on the CPU, so they are the same for every device."""
    values = torch.empty(
        like.shape,
        dtype=torch.float64 if like.dtype == torch.float64 else torch.float32,
        device=like.device if generator is None else "cpu",
    )
    if distribution == "uniform":
        return values.uniform_(-1, 1, generator=generator)
    if distribution == "truncated_normal":
        return torch.nn.init.trunc_normal_(values, a=-2, b=2, generator=generator)
    return values.normal_(generator=generator)
