"""Local text files, streamed, as editors and spreadsheets save them.

`datasets` reads only clean UTF-8 with commas, takes seconds to import and loads a JSON array
whole, so single files are read here. Only as much is read as the batch needs.
"""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .columns import NoTextColumn, texts_of
from .csv_records import csv_records
from .json_records import json_records

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    ".parquet": "parquet",
}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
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
        encoding = _encoding(raw.read(_HEAD_BYTES))
        if encoding == "cp1252":
            notices.append(f"{path.name!r} is not UTF-8, so it was read as Windows-1252.")
        raw.seek(0)
        stream = io.TextIOWrapper(raw, encoding)
        if kind == "csv":
            yield from csv_records(stream, column)
        else:
            yield from json_records(stream) if kind == "json" else _lines(stream)


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > max(1, len(head) / 1000):
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 50:
            return "utf-16-be" if even > odd else "utf-16-le"
        raise ValueError("it holds binary data, not text. Save it as UTF-8 text")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head, final=len(head) < _HEAD_BYTES)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _lines(stream: IO[str]) -> Iterator[str]:
    """A corpus on one endless line comes in pieces. Joined files have byte-order marks inside."""
    while line := stream.readline(_LINE_CHARS):
        yield line.lstrip("\ufeff").rstrip("\x1a").replace("\0", "").strip()


def _parquet_records(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=64):
            yield from batch.to_pylist()
