"""Streams a delimited file's rows, after finding its separator and header from the first lines.

`csv.Sniffer` is misled by prose, which is full of commas and quotes. So each separator is tried:
the right one gives a header that names the text column, or else rows of one width.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from .columns import normal_name

_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 200
_TITLE_ROWS = 20
_MAX_CELL_CHARS = 2**26
# Up to four words, the first not a number, and no end of a sentence.
_NAME = re.compile(r"(?![-+]?[\d.,]+$)\S{1,30}( \S{1,30}){0,3}(?<![.!?。])")


@dataclass(frozen=True)
class _Layout:
    separator: str
    names: list[str]
    skipped_lines: int


def csv_records(stream: IO[str], column: str | None) -> Iterator[dict[str, str]]:
    head = list(islice(stream, _SAMPLE_LINES))
    separators = _SEPARATORS
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Excel's hint
        separators, head[0] = declared[1], "\n"
    layout = _find_layout(head, separators, normal_name(column or "text"))
    width = len(layout.names)
    for line, cells in _rows(chain(head, stream), layout.separator, trim=width > 1):
        if line <= layout.skipped_lines or list(map(normal_name, cells)) == layout.names:
            continue
        if width == 1:
            cells = [layout.separator.join(cells).rstrip(layout.separator)]
        elif any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"line {line} has {len(cells)} cells, not {width}. Put quotes around text that "
                f"contains {layout.separator!r}"
            )
        yield {name: cell.strip() for name, cell in zip(layout.names, cells, strict=False)}


def _rows(
    lines: Iterable[str], separator: str, trim: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Non-blank rows, each with the number of its last line."""
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from (line.replace("\0", "") for line in lines)  # fixed-width exports pad with it
        ended = True

    reader = csv.reader(watched(), delimiter=separator, skipinitialspace=trim)
    while True:
        start = reader.line_num + 1
        limit = csv.field_size_limit(_MAX_CELL_CHARS)  # a global, so only lent
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"line {start} is not valid CSV ({error})") from None
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if ended:
            raise ValueError(f"a quote opened on line {start} is never closed")
        if any(cell.strip() for cell in cells):
            yield reader.line_num, cells


def _find_layout(head: list[str], separators: str, wanted: str) -> _Layout:
    tables: dict[str, list[tuple[int, list[str]]]] = {separator: [] for separator in separators}
    for separator, rows in tables.items():
        with suppress(ValueError):  # the sample may end inside a quoted cell
            for row in _rows(head, separator):
                rows.append(row)

    named = [
        _Layout(separator, _names(cells), line)
        for separator, rows in tables.items()
        for line, cells in rows[:_TITLE_ROWS]
        if wanted in map(normal_name, cells) and _is_header(cells)
    ]
    if named:
        # A lone name fits every separator, and a comma is the one that its cells are quoted for.
        return min(named, key=lambda o: (o.skipped_lines, -len(o.names), o.separator != ","))

    for separator, rows in tables.items():
        widths = Counter(len(cells) for _, cells in rows)
        width = max(widths, key=lambda w: (widths[w], w), default=1)
        if width == 1:
            continue
        start = next(i for i, (_, cells) in enumerate(rows) if len(cells) == width)
        # Spreadsheets pad a title with empty cells.
        body = [row for row in rows[start:] if sum(bool(c.strip()) for c in row[1]) > 1]
        if len(body) > 2 and [_is_header(cells) for _, cells in body[:3]] == [True, True, False]:
            del body[0]  # group headings above the columns' own
        if body and _is_header(body[0][1]) and not _splits_prose(head, separator, body[0][0]):
            return _Layout(separator, _names(body[0][1]), body[0][0])
        if len(widths) == 1 and not _splits_prose(head, separator, rows[0][0]):
            return _Layout(separator, _names([""] * width), 0)

    separator = "," if "," in separators else separators
    rows = tables[separator]
    if len(rows) > 1 and len(rows[0][1]) == 1 and _is_header(rows[0][1]):
        return _Layout(separator, _names(rows[0][1]), rows[0][0])
    return _Layout(separator, _names([""]), 0)


def _splits_prose(head: list[str], separator: str, line: int) -> bool:
    """Whether the separator is only punctuation in a sentence: spaced, and beside a long phrase."""
    text = head[line - 1]
    spaced = text.count(f"{separator} ") == text.count(separator)
    return spaced and '"' not in text and not _is_header(text.split(separator))


def _is_header(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in cells if cell.strip())


def _names(cells: list[str]) -> list[str]:
    """A column with no name, or a name already taken, goes by its number."""
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = normal_name(cell)
        names.append(name if name and name not in names else f"column {number}")
    return names
