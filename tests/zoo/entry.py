"""One model of the zoo."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .tiny import tiny


class Entry(NamedTuple):
    family: str
    name: str
    build: Callable
    #: From the model to its `inputs=`. None: the probe makes its own batch from a tokenizer.
    inputs: Callable | None = None


def hugging_face(family, names, inputs=None, **settings):
    return [Entry(family, n, partial(tiny, n, **settings), inputs) for n in names.split()]
