"""See the scale of every tensor in a PyTorch model, forward and backward, while it trains."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batches import sample_text
    from .compat.autograd_graph import make_autograd_graph
    from .data.finding import Finding
    from .data.trace import Trace
    from .run import Run
    from .tracker import Tracker
    from .widget import ScaleWidget

__version__ = "0.1.0"

# Each name is imported on first use, so that `import scalewidget` costs next to nothing.
_HOMES = {
    "Finding": ".data.finding",
    "Run": ".run",
    "ScaleWidget": ".widget",
    "Trace": ".data.trace",
    "Tracker": ".tracker",
    "make_autograd_graph": ".compat.autograd_graph",
    "sample_text": ".batches",
}

__all__ = [
    "Finding",
    "Run",
    "ScaleWidget",
    "Trace",
    "Tracker",
    "make_autograd_graph",
    "sample_text",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
