"""Whatever the user named as text, opened as one lazy stream of non-blank strings."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .columns import texts_of
from .files import file_format, read_file
from .hub import pick_split, read_dataset
from .json_tables import table_rows
from .sample import sample_passages

# Passages of the bundled text get this many characters for each token asked for.
_SAMPLE_CHARS_PER_TOKEN = 12


@dataclass
class TextSource:
    """Iterate it once, then close it. Reading may raise ValueError and may add to `notices`."""

    name: str
    texts: Iterator[str]
    pick_long: bool = False  # prefer long texts: datasets hold headings and stubs as well
    endless: bool = False  # the bundled text, which repeats in passages that overlap
    notices: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[str]:
        empty = True
        for text in self.texts:
            if text.strip():
                empty = False
                yield text
        if empty:
            raise ValueError(f"There is no text in {self.name}. Give at least one non-blank text.")

    def close(self) -> None:
        if isinstance(self.texts, Generator):
            self.texts.close()


def open_texts(
    texts: Any,
    dataset_path: Any,
    dataset_name: str | None,
    *,
    seq_len: int,
    splits: Sequence[str] = ("train", "validation", "test"),
) -> TextSource:
    """`dataset_name` is a hub dataset's configuration, or elsewhere the column that holds the text.

    Of several splits, the first of `splits` that exists is read.
    """
    if texts is not None and dataset_path is not None:
        raise ValueError("Give texts or dataset_path, not both.")
    if dataset_name is not None and not isinstance(dataset_name, str):
        raise TypeError(f"dataset_name must be a string, not {type(dataset_name).__name__}.")
    given = dataset_path if texts is None else texts
    if given is None:
        if dataset_name is not None:
            raise ValueError(
                f"dataset_name={dataset_name!r} picks a part of a dataset. Name the dataset itself "
                "with dataset_path=."
            )
        passages = sample_passages(seq_len * _SAMPLE_CHARS_PER_TOKEN)
        return TextSource("the bundled text", passages, endless=True)
    if isinstance(given, os.PathLike) or (
        isinstance(given, str) and (texts is None or _names_a_file(given))
    ):
        return _open_path(os.fspath(given), dataset_name, splits)
    return _open_object(given, dataset_name, splits)


def _names_a_file(text: str) -> bool:
    return file_format(Path(text)) is not None and (" " not in text or os.path.isfile(text))


def _open_path(location: str, part: str | None, splits: Sequence[str]) -> TextSource:
    if not location.strip():
        raise ValueError("dataset_path is empty. Give a file, a folder or a hub dataset's name.")
    path, name = Path(os.path.expanduser(location)), repr(location)
    notices: list[str] = []
    if os.path.isfile(path):
        texts = read_file(path, part, notices)
    elif os.path.isdir(path) or _could_be_on_hub(location):
        texts = read_dataset(str(path) if os.path.isdir(path) else location, part, splits)
    else:
        raise FileNotFoundError(
            f"There is no file or folder {name} (the working directory is {os.getcwd()})."
        )
    return TextSource(name, texts, pick_long=True, notices=notices)


def _could_be_on_hub(location: str) -> bool:
    """Hub names are `name` or `owner/name`; a mistyped path should not go to the network."""
    return (
        file_format(Path(location)) is None
        and location[0].isalnum()
        and location.count("/") <= 1
        and not set(location) & set("\\: ")
    )


def _open_object(given: Any, column: str | None, splits: Sequence[str]) -> TextSource:
    is_dataset = any(cls.__module__.startswith("datasets.") for cls in type(given).__mro__)
    if isinstance(given, str):
        given = [given]
    elif isinstance(given, Mapping) and is_dataset:
        given = pick_split(given, splits)
    elif isinstance(given, Mapping):
        given = table_rows([given], column)
    elif hasattr(given, "itertuples"):  # a DataFrame, which would iterate over its column names
        names = list(given.columns)
        given = (dict(zip(names, row, strict=True)) for row in given.itertuples(index=False))
    elif isinstance(given, set | frozenset):  # whose order differs from run to run
        given = sorted(given, key=str)
    if isinstance(given, bytes) or not (
        isinstance(given, Iterable) or hasattr(given, "__getitem__")
    ):
        raise TypeError(
            f"texts must be strings, a dataset or a file's path, not {type(given).__name__}."
        )
    name = "the dataset" if is_dataset else "texts"
    return TextSource(name, texts_of(given, column, name), pick_long=is_dataset)
