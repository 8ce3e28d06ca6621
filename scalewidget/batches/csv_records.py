"""Streams a delimited file's rows with the `csv` module, once its separator and header are known.

No library finds those in files of prose. `csv.Sniffer` and CleverCSV both take the commas and
quotes of sentences for the file's own, above all under a title row, and neither finds a header
that is not the first row. So each separator is tried on the first lines: the right one gives a
header that names the text column, or else rows of one width.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import IO, Any, NamedTuple

from .columns import normal_name

_SAMPLE_LINES, _TITLE_ROWS = 200, 20
#: Stray quotes are looked for in this many characters after the sample, too.
_QUOTE_CHARS = 2**19
_MAX_CELL_CHARS = 2**26
#: A column's name: up to four words, not a number, and not ending as a sentence does.
_NAME = re.compile(r"(?![-+]?[\d.,]+$)\S{1,30}( \S{1,30}){0,3}(?<![.!?。])")


class _Table(NamedTuple):
    """The first lines, as one separator splits them."""

    separator: str
    quoted: bool
    #: Each with the number of its last line.
    rows: list[tuple[int, list[str]]]
    #: The commonest number of cells in a row, and the number of rows that have another.
    width: int
    misfits: int
    #: Most rows have that width, and the separator is no punctuation, as in "a, b" or "1,000 b".
    plausible: bool


def csv_records(stream: IO[str], column: str | None, tsv: bool) -> Iterator[dict[str, str]]:
    head = [*islice(stream, _SAMPLE_LINES), *stream.readlines(_QUOTE_CHARS)]
    separators = "\t;,|"
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Excel's hint
        separators, head[0] = declared[1], "\n"
    tables = {separator: _table(head, separator, tsv) for separator in separators}
    own = tables.get("\t" if tsv else ",", tables[separators[0]])
    table, header, skipped = _layout(
        head, list(tables.values()), own, normal_name(column or "text")
    )
    names, separator = _names(header), table.separator
    for line, cells in _rows(chain(head, stream), separator, table.quoted, trim=len(names) > 1):
        if line <= skipped or list(map(normal_name, cells)) == names:
            continue
        if len(names) == 1:
            cells = [separator.join(cells).rstrip(separator)]
        elif any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(
                f"line {line} has {len(cells)} cells, not {len(names)}. Put quotes around text "
                f"that contains {separator!r}"
            )
        yield {name: cell.strip() for name, cell in zip(names, cells, strict=False)}


def _rows(
    lines: Iterable[str], separator: str, quoted: bool, trim: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Non-blank rows, each with the number of its last line."""
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from (line.replace("\0", "") for line in lines)  # fixed-width exports pad with it
        ended = True

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(watched(), delimiter=separator, quoting=quoting, skipinitialspace=trim)
    while True:
        start = reader.line_num + 1
        limit = csv.field_size_limit(_MAX_CELL_CHARS)  # a global setting, so it is put back
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"line {start} is not valid CSV ({error})") from None
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if ended:
            raise ValueError(
                f"a quote opened on line {start} is never closed. If it is part of the text, "
                "write it twice and put quotes around its cell"
            )
        if any(cell.strip() for cell in cells):
            yield reader.line_num, cells


def _table(head: list[str], separator: str, tsv: bool) -> _Table:
    quoted = separator not in "\t|" or not _quotes_are_text(head, separator, tsv)
    rows: list[tuple[int, list[str]]] = []
    with suppress(ValueError):  # the sample may end inside a quoted cell
        rows += _rows(head[:_SAMPLE_LINES], separator, quoted)
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda w: (widths[w], w), default=1)
    punctuation = re.compile(rf"{re.escape(separator)}( |\d{{3}} )")
    lines = (re.sub('"[^"]*"', "", head[line - 1]) for line, cells in rows if len(cells) == width)
    clean = sum(separator in line and not punctuation.search(line) for line in lines)
    return _Table(separator, quoted, rows, width, len(rows) - widths[width], 2 * clean > len(rows))


def _quotes_are_text(head: list[str], separator: str, tsv: bool) -> bool:
    """Files with tabs or bars often quote nothing. Then the lines below any title are equally wide,
    few cells are in quotes, and some quote stands where a writer that quotes would put none.
    """
    counts = [line.count(separator) for line in head if line.strip()]
    widths = set(dropwhile(lambda count: not count, counts))
    # In a .tsv file, quotes around several whole rows are two stray quotes, not one long cell.
    inside = '[^"\n]' if tsv and widths else '[^"]'
    text = f"[^{separator}\n]"
    quoted_cell = f'(?<!{text}) *("{inside}*")+[ \0]*(?!{text})'
    rest, quoted = re.subn(quoted_cell, "", "".join(head))
    return len(widths) <= 1 and '"' in rest and 2 * quoted < len(counts)


def _layout(
    head: list[str], tables: list[_Table], own: _Table, wanted: str
) -> tuple[_Table, list[str], int]:
    """The table to read, its header's cells, and the number of lines before its data.

    `own` has the separator that the file's extension stands for.
    """
    named = [
        (table, cells, line)
        for table in tables
        for line, cells in table.rows[:_TITLE_ROWS]
        if wanted in map(normal_name, cells) and _is_header(cells)
    ]
    if named:  # a header of one name fits every separator
        return min(named, key=lambda found: (found[2], -len(found[1]), found[0] is not own))

    tab, *others = tables
    if tab is not own and any(t.plausible and t.misfits <= tab.misfits for t in others):
        tables = others  # a .csv file, whose tabs are inside its cells
    for table in (table for table in tables if table.width > 1):
        separator, _, rows, width, misfits, _ = table
        rows = rows[[len(cells) for _, cells in rows].index(width) :]
        # Spreadsheets pad a title with empty cells.
        body = [row for row in rows if sum(bool(cell.strip()) for cell in row[1]) > 1]
        if len(body) > 2 and [_is_header(cells) for _, cells in body[:3]] == [True, True, False]:
            del body[0]  # headings of groups of columns, above the columns' own
        if body and _is_header(body[0][1]) and not _splits_prose(head[body[0][0] - 1], separator):
            return table, body[0][1], body[0][0]
        if not misfits and not _splits_prose(head[rows[0][0] - 1], separator):
            return table, [""] * width, 0

    rows = own.rows
    lone_name = len(rows) > 1 and len(rows[0][1]) == 1 and _is_header(rows[0][1])
    if lone_name and not (own.plausible and " " in rows[0][1][0]):
        return own, rows[0][1], rows[0][0]
    if own.plausible:  # no header, but a title or a row of another width
        return own, [""] * own.width, next(n for n, cells in rows if len(cells) >= own.width) - 1
    return own, [""], 0


def _splits_prose(line: str, separator: str) -> bool:
    """Whether the separator is only punctuation in a sentence: spaced, and beside a long phrase."""
    spaced = line.count(f"{separator} ") == line.count(separator)
    return spaced and '"' not in line and not _is_header(line.split(separator))


def _is_header(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in cells if cell.strip())


def _names(cells: list[str]) -> list[str]:
    """A column with no name, or with a name already taken, goes by its number."""
    names: list[str] = []
    for number, name in enumerate(map(normal_name, cells), 1):
        names.append(name if name and name not in names else f"column {number}")
    return names
