"""The whole list. A model that fails stays on it."""

from scalewidget.capture.trace.recompute import UNFOLLOWED

from . import media_models, other_models, text_models

ZOO = {e.name: e for part in (text_models, media_models, other_models) for e in part.ENTRIES}
FAMILIES = {
    family: [name for name, entry in ZOO.items() if entry.family == family]
    for family in dict.fromkeys(entry.family for entry in ZOO.values())
}
#: The models that fail, and what the widget must say about each.
KNOWN_GAPS = {"ReformerModelWithLMHead": UNFOLLOWED}
