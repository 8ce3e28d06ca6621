"""Streams the records of a JSON array, of JSON lines, or of values written one after another.

`json` and pandas load an array whole, and pyarrow reads only JSON lines. ijson, json-stream and
DuckDB each refuse files that people save: with Python's NaN, a raw tab, half an emoji or a comma
after the last record. So `json` decodes one record at a time.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

MAX_RECORD_CHARS = 2**26
_CHUNK = 2**16
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")


def json_records(stream: IO[str]) -> Iterator[Any]:
    decoder = json.JSONDecoder(strict=False)  # strings may hold raw tabs and newlines
    buffer, at, lines_dropped, in_array = "", 0, 0, False
    while True:
        at = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
        if buffer[at : at + 1] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        try:
            record, at = decoder.raw_decode(buffer, at)
        except RecursionError:
            raise ValueError("its JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            # A record cut off by the end of the buffer fails there, or in an unclosed string.
            cut_off = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if len(buffer) - at > MAX_RECORD_CHARS:
                raise ValueError(
                    f"one record is longer than {MAX_RECORD_CHARS:,} characters. Save it as JSON "
                    "lines, a record on each"
                ) from None
            more = stream.read(max(_CHUNK, len(buffer) - at)) if cut_off else ""
            if more:
                lines_dropped += buffer.count("\n", 0, at)
                buffer, at = buffer[at:] + more, 0
            elif at == len(buffer) and not in_array:
                return
            else:
                line = lines_dropped + error.lineno
                raise ValueError(f"line {line} is not valid JSON ({error.msg})") from None
        else:
            yield record
