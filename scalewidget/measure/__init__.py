"""Turns tensors into `Stats` and norms, without leaving a trace on them or on torch. Private."""

from .adapters import describe, is_measurable
from .copies import WeightCopies
from .meter import Meter
from .results import Pending, Unmeasured
from .torch_private import unobserved

__all__ = [
    "Meter",
    "Pending",
    "Unmeasured",
    "WeightCopies",
    "describe",
    "is_measurable",
    "unobserved",
]
