"""Local text files, streamed, as editors and spreadsheets save them.

`datasets` reads only clean UTF-8 with commas, takes seconds to import and loads a JSON array
whole, so single files are read here. Only as much is read as the batch needs.
"""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from .columns import NoTextColumn, texts_of
from .csv_records import csv_records
from .json_records import json_records
from .json_tables import table_rows

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
#: Other code pages are left out, since a few accented letters fit many of them equally well.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
#: Backspaces, DOS's end-of-file mark and colour codes would count as signs of binary data.
_CONTROLS_TO_SPACES = bytes.maketrans(b"\b\x1a\x1b", b"   ")
#: Neither a later byte of a UTF-8 character, nor the second half of a UTF-16 surrogate pair.
_CHARACTER_START = re.compile(rb"[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf]")
_HEAD_BYTES = 2**20
_LINE_CHARS = 2**20


def file_format(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    return _FORMATS.get(Path(name).suffix) if name else None


def read_file(path: Path, column: str | None, notices: list[str]) -> Iterator[str]:
    where = repr(path.name)
    try:
        yield from texts_of(_records(path, column, notices), column, where)
    except NoTextColumn:
        raise
    except UnicodeError as error:
        raise ValueError(
            f"Could not read {where}: its encoding is unclear. Save it as UTF-8."
        ) from error
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"Could not read {where}: {str(error).rstrip('.')}.") from error


def _records(path: Path, column: str | None, notices: list[str]) -> Iterator[Any]:
    kind = file_format(path) or ("text" if not path.suffix else None)
    if kind is None:
        raise ValueError("it is not a .txt, .csv, .tsv, .json, .jsonl or .parquet file")
    if kind == "parquet":
        yield from _parquet_records(path)
        return
    binary: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with binary(path, "rb") as raw:
        encoding = _encoding(_head(raw))
        if encoding == "cp1252":
            notices.append(f"{path.name!r} is not UTF-8, so it was read as Windows-1252.")
        raw.seek(0)
        stream = io.TextIOWrapper(raw, encoding)
        if kind == "json":
            yield from table_rows(json_records(stream), column)
        else:
            yield from (
                _lines(stream) if kind == "text" else csv_records(stream, column, kind == "tsv")
            )


def _encoding(head: bytes) -> str:
    """By default charset-normalizer refuses text with many accents or symbols, so it is lenient.

    chardet needs version 7 to do as well, which would replace Colab's and make `requests` warn.
    """
    matches = charset_normalizer.from_bytes(
        head.translate(_CONTROLS_TO_SPACES),
        cp_isolation=_ENCODINGS,
        threshold=3,  # the most mess allowed; UTF-16 that is read as UTF-8 scores 4
        preemptive_behaviour=False,  # a text may quote a web page's `charset=`
        enable_fallback=False,
    )
    if not matches:
        raise ValueError("it holds binary data, not text. Save it as UTF-8 text")
    # It may rank valid UTF-8 second, if that is full of symbols such as those that draw boxes.
    found = [match.encoding for match in matches]
    return "utf-8-sig" if "utf_8" in found else found[0]


def _head(raw: IO[bytes]) -> bytes:
    """The file's first bytes, not cut inside a character, which would rule its encoding out."""
    head = raw.read(_HEAD_BYTES + 2)
    ends = (end for end in range(_HEAD_BYTES, 0, -4) if _CHARACTER_START.match(head, end))
    return head[: next(ends, None)] if len(head) == _HEAD_BYTES + 2 else head


def _lines(stream: IO[str]) -> Iterator[str]:
    """A very long line comes in pieces. Files joined with `cat` have byte-order marks inside."""
    while line := stream.readline(_LINE_CHARS):
        yield line.lstrip("\ufeff").rstrip("\x1a").replace("\0", "").strip()


def _parquet_records(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=64):
            yield from batch.to_pylist()
