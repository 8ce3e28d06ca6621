"""The text that ships in the package, so that a probe downloads nothing."""

import re
from collections.abc import Iterator
from importlib.resources import files
from itertools import cycle


def sample_text() -> str:
    """A few pages of English prose, in paragraphs separated by blank lines."""
    return files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")


def sample_passages(length: int) -> Iterator[str]:
    """Endless passages of `length` characters, starting at each paragraph, then each sentence."""
    text = " ".join(sample_text().split()) + " "
    paragraphs = [text.index(" ".join(p.split())) for p in sample_text().split("\n\n")]
    sentences = [m.end() for m in re.finditer(r"[.?] (?=.)", text) if m.end() not in paragraphs]
    looped = text * (length // len(text) + 2)
    return (looped[start : start + length] for start in cycle(paragraphs + sentences))
