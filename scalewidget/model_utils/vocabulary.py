"""The size of a vocabulary file."""

import os


def get_vocab_size(vocab_file: str | os.PathLike[str], vocab_size: int | None = None) -> int:
    """The number of lines in a file of one token a line, checked against `vocab_size` if given.

    Blank lines count, and so does a last line with no newline.
    """
    with open(os.fspath(vocab_file), "rb") as file:  # as bytes: a token may hold any other break
        lines = sum(1 for _ in file)
    if vocab_size is not None and vocab_size != lines:
        raise ValueError(
            f"vocab_size is {vocab_size!r}, but {os.fspath(vocab_file)!r} has {lines} lines. "
            "Correct it, or leave it out."
        )
    return lines
