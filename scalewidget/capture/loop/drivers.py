"""Makes the driver of each library that has a training loop of its own, once it is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import libraries
from ..libraries.library import Driver

if TYPE_CHECKING:
    from .session import Session


class Drivers:
    """A trainer may import such a library only when training starts, so captured passes look."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._made: dict[str, Driver] = {}

    def look(self) -> None:
        for library in libraries.loaded():
            if library.driver is not None:
                if library.package not in self._made:
                    self._made[library.package] = library.driver(self._session)
                self._made[library.package].look()

    def close(self) -> None:
        for driver in self._made.values():
            driver.close()
