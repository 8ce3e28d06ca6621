"""The widget that carries the built front end to the browser, as a rule once for each kernel.

A widget's `_esm` is sent, and saved in the notebook, once for each widget. So dashboards hold only
a tiny loader, and refer to this widget for everything heavy.
"""

from __future__ import annotations

import hashlib

import anywidget
import traitlets

from .. import hosts
from .bundle import packed_files


class Assets(anywidget.AnyWidget):
    """Never displayed: `js/widget/loader.ts` reads its model."""

    _esm = "export default {};"
    files = traitlets.Dict().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(files=packed_files())
        #: ipywidgets cannot serialise a closed widget, and one failure restores no widget at all.
        self.reference = f"IPY_MODEL_{self.model_id}"
        #: A page starts the same files only once, whichever widget brings them.
        self.digest = hashlib.sha256(b"".join(self.files.values())).hexdigest()[:16]


_shared: Assets | None = None


def open_assets() -> Assets:
    """The kernel's asset widget, made anew if it has been closed, or one for a single dashboard.

    marimo closes a widget when the cell that made it runs again, and serves many pages from one
    process. A reopened VS Code notebook never hears of the widgets that its kernel already has.
    """
    global _shared
    if hosts.in_marimo() or hosts.in_vs_code():
        return Assets()
    if _shared is None or _shared.comm is None:
        _shared = Assets()
    return _shared


def release(assets: Assets) -> None:
    """Closes an asset widget that served a single dashboard."""
    if assets is not _shared:
        assets.close()
