"""The files of the built front end. Reading them needs no widget library."""

from __future__ import annotations

import gzip
from pathlib import Path

STATIC = Path(__file__).parent.parent / "static"
SHARED_FILES = ("app.js", "app.css", "graph-worker.js")


def read_static(name: str) -> bytes:
    try:
        return (STATIC / name).read_bytes()
    except FileNotFoundError:
        raise FileNotFoundError(
            f"scalewidget's front end is not built: {STATIC / name} is missing. Reinstall the "
            "package, or in a checkout run `npm ci && npm run build`."
        ) from None


def packed_files() -> dict[str, bytes]:
    """The app, its styles and its worker, gzipped, by file name."""
    return {name: gzip.compress(read_static(name), 6, mtime=0) for name in SHARED_FILES}
