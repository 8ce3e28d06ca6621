"""The size of a vocabulary file."""

from __future__ import annotations

import os


def get_vocab_size(vocab_file: str | os.PathLike[str], vocab_size: int | None = None) -> int:
    """The number of lines in a file of one token a line, checked against `vocab_size` if given.

    Blank lines count, and so does a last line with no newline.
    """
    lines, last = 0, b"\n"
    with open(os.fspath(vocab_file), "rb") as file:  # as bytes: a token may hold any other break
        while block := file.read(1 << 20):
            lines, last = lines + block.count(b"\n"), block[-1:]
    lines += last != b"\n"
    if vocab_size is not None and vocab_size != lines:
        raise ValueError(
            f"vocab_size is {vocab_size!r}, but {os.fspath(vocab_file)!r} has {lines} lines. "
            "Correct it, or leave it out."
        )
    return lines
