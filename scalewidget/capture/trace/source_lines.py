"""The line of the user's code at which an op ran."""

from __future__ import annotations

import linecache
import re
import sys
from types import CodeType

from ...data.trace import Source


def source_at(code: CodeType, line: int) -> Source:
    file = code.co_filename
    return Source(_cell_name(file) or file, line, linecache.getline(file, line).strip()[:200])


def _cell_name(file: str) -> str | None:
    """`<cell 7>` for the file name that IPython made up for the cell that it ran as `In[7]`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    # Tracebacks name cells through this method, which IPython 7 lacks.
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    number = re.search(r"In\[(\d+)\]", str(name_of(file))) if name_of else None
    return number and f"<cell {number[1]}>"
