"""The built front end, and the one widget per kernel that carries it to the browser.

A widget's `_esm` is sent, and saved in the notebook, once for each widget. So dashboards hold only
a tiny loader, and refer to this widget for everything heavy.
"""

from __future__ import annotations

import gzip
from pathlib import Path

import anywidget
import traitlets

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


class Assets(anywidget.AnyWidget):
    """Never displayed: `js/widget/loader.ts` reads its model."""

    _esm = "export default {};"
    files = traitlets.Dict().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(files=packed_files())
        #: ipywidgets cannot serialise a closed widget, and one failure restores no widget at all.
        self.reference = f"IPY_MODEL_{self.model_id}"


_shared: Assets | None = None


def shared_assets() -> Assets:
    """The kernel's asset widget, made anew if it has been closed."""
    global _shared
    if _shared is None or _shared.comm is None:
        _shared = Assets()
    return _shared
