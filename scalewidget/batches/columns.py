"""Finds the text in records: strings as they are, or the one column of a table that holds prose."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

_SAMPLE = 100
_USUAL_NAMES = ("content", "sentence", "document", "body", "article", "review")
# Three words, or a run of a script that is written without spaces.
_PROSE = re.compile(r"[^\W\d]\S*\s+\S+\s+\S*[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{6}")
_WORD = re.compile(r"[^\W\d_]{2}")


class NoTextColumn(ValueError):
    """The records were read, but which part of them is the text is unclear."""


def normal_name(name: object) -> str:
    return str(name).strip().casefold()


def texts_of(
    records: Iterable[Any], column: str | None, where: str, can_name: bool = True
) -> Iterator[str]:
    """`can_name` says whether `dataset_name` is free to name a column, for the error's advice."""
    stream = (record for record in records if not _is_missing(record))
    first = list(islice(stream, 1))
    if not first or not isinstance(first[0], Mapping):
        if first and column is not None:
            raise NoTextColumn(f"dataset_name={column!r} names a column, but {where} has none.")
        for record in chain(first, stream):
            yield _as_text(record, where)
        return
    rows = (_flat(record, where) for record in chain(first, stream))
    sample = list(islice(rows, _SAMPLE))
    chosen = _choose(sample, column, where, can_name)
    for row in chain(sample, rows):
        value = row.get(chosen)
        yield from (
            v for v in (value if isinstance(value, list) else [value]) if isinstance(v, str)
        )


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _as_text(record: Any, where: str) -> str:
    if not isinstance(record, str):
        raise NoTextColumn(
            f"Expected strings in {where}, but found {type(record).__name__}. For token ids or "
            "tensors, pass inputs=."
        )
    return record


def _flat(record: Any, where: str, prefix: str = "") -> dict[str, Any]:
    """Nested fields get dotted names; a list of records (a chat) gives a list for each field."""
    if not isinstance(record, Mapping):
        raise NoTextColumn(f"{where} mixes records with {type(record).__name__} values.")
    flat: dict[str, Any] = {}
    for key, value in record.items():
        name = prefix + normal_name(key)
        if isinstance(value, Mapping):
            flat |= _flat(value, where, f"{name}.")
        elif isinstance(value, list) and value and all(isinstance(v, Mapping) for v in value):
            for item in value:
                for inner, part in _flat(item, where, f"{name}.").items():
                    flat.setdefault(inner, []).extend(part if isinstance(part, list) else [part])
        else:
            flat[name] = value
    return flat


def _choose(sample: list[dict[str, Any]], column: str | None, where: str, can_name: bool) -> str:
    strings: dict[str, list[str]] = {}
    for row in sample:
        for name, value in row.items():
            values = value if isinstance(value, list) else [value]
            strings.setdefault(name, []).extend(v for v in values if isinstance(v, str) and v)
    if column is not None:
        if normal_name(column) not in strings:
            raise NoTextColumn(f"{where} has no column {column!r}. It has {_listed(strings)}.")
        return normal_name(column)
    if "text" in strings:
        return "text"

    worded = [name for name, values in strings.items() if any(map(_WORD.search, values))]
    if not worded:
        raise NoTextColumn(f"No column of {where} holds text. It has {_listed(strings)}.")
    prose = [name for name in worded if _mostly_prose(strings[name])]
    named = [name for name in worded if name.rpartition(".")[2] == "text"]
    usual = [name for name in prose or worded if name.rpartition(".")[2] in _USUAL_NAMES]
    # Beside other columns, one of single words is more likely a label than the text.
    phrases = [n for n in worded if len(strings) == 1 or any(" " in v for v in strings[n])]
    for candidates in (named, prose, usual, phrases):
        if len(candidates) == 1:
            return candidates[0]
    options = prose or worded
    fix = "dataset_name={!r}" if can_name else "texts=datasets.load_dataset(…, split=…)[{!r}]"
    raise NoTextColumn(
        f"It is unclear which column of {where} is the text: {_listed(options)}. Choose one, as "
        f"in {fix.format(options[0])}."
    )


def _mostly_prose(values: list[str]) -> bool:
    return 2 * sum(bool(_PROSE.search(value[:200])) for value in values) >= len(values)


def _listed(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in islice(names, 13)]
    return ", ".join(shown[:12]) + (", …" if len(shown) > 12 else "") or "no columns"
