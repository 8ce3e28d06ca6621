"""What an adapter makes of a tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..chunks import distinct, flattened, split
from ..results import Unmeasured

FREED = Unmeasured("Its memory has been freed, or the file that it maps was cut short.")


class Elements(NamedTuple):
    """A tensor's values, in no particular order."""

    parts: list[Tensor]
    implicit_zeros: int = 0

    def chunks(self) -> Iterator[tuple[Tensor, int]]:
        """Flat chunks, each with the number of times that its values occur."""
        for part in self.parts:
            view, repeat = distinct(part)
            for chunk in split(view):
                yield flattened(chunk), repeat
