"""One file for each library that trains a model, or stores its weights, in a way of its own.

No other code knows of these libraries, and none of them is ever imported from here.
"""

from __future__ import annotations

import sys
from types import FrameType

from .accelerate import Accelerate
from .bitsandbytes import BitsAndBytes
from .deepspeed import DeepSpeed
from .library import Library
from .pipelining import Pipelining

LIBRARIES: list[Library] = [Accelerate(), BitsAndBytes(), DeepSpeed(), Pipelining()]


def loaded() -> list[Library]:
    return [library for library in LIBRARIES if library.package in sys.modules]


_PACKAGES = frozenset(library.package.partition(".")[0] for library in LIBRARIES)


def runs(frame: FrameType) -> bool:
    """Whether the frame is one of these libraries', and so no line of the user's."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _PACKAGES
