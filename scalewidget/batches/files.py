"""Local text files, streamed, as editors and spreadsheets save them.

`datasets` reads only clean UTF-8 with commas, takes seconds to import and loads a JSON array
whole, so single files are read here. Only as much is read as the batch needs.
"""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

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
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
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
        if kind == "json":
            yield from table_rows(json_records(stream), column)
        else:
            yield from (
                _lines(stream) if kind == "text" else csv_records(stream, column, kind == "tsv")
            )


def _encoding(head: bytes) -> str:
    """Detection libraries guess from letter frequencies, and get files wrong that these rules read.

    charset-normalizer refuses French in Windows-1252, and UTF-8 that is cut within a character as
    `head` may be. chardet takes logs with colour codes for binary data.
    """
    if head.startswith(_MARKS):
        return json.detect_encoding(head)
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
    """A very long line comes in pieces. Files joined with `cat` have byte-order marks inside."""
    while line := stream.readline(_LINE_CHARS):
        yield line.lstrip("\ufeff").rstrip("\x1a").replace("\0", "").strip()


def _parquet_records(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=64):
            yield from batch.to_pylist()
