"""The record that the probe runs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Batch:
    """Arguments for `model(*args, **kwargs)`, and what the user should know about them."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
