"""The one widget per kernel that carries the built front end to the browser.

A widget's `_esm` is sent, and saved in the notebook, once for each widget. So dashboards hold only
a tiny loader, and refer to this widget for everything heavy.
"""

from __future__ import annotations

import anywidget
import traitlets

from .bundle import packed_files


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
