"""See the scale of every tensor in a PyTorch model, forward and backward, while it trains."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batches import sample_text
    from .compat.autograd_graph import make_autograd_graph
    from .compat.example_batch import example_batch
    from .compat.observer import Observer
    from .compat.parameters import gradient_norm_fn, gradients_fn, weight_norm_fn, weights_fn
    from .compat.scale_graphs import (
        graph_to_dataframe,
        prune_non_float_tensors,
        prune_same_scale_tensors,
        prune_selected_nodes,
    )
    from .compat.scale_plots import plot, visualiser
    from .compat.tensorboard_writer import TensorboardWriter
    from .compat.track_scales import track_scales
    from .data.finding import Finding
    from .data.trace import Trace
    from .run import Run
    from .tracker import Tracker
    from .widget import ScaleWidget

__version__ = "0.1.0"

# Each name is imported on first use, so that `import scalewidget` costs next to nothing.
_HOMES = {
    "Finding": ".data.finding",
    "Observer": ".compat.observer",
    "Run": ".run",
    "ScaleWidget": ".widget",
    "TensorboardWriter": ".compat.tensorboard_writer",
    "Trace": ".data.trace",
    "Tracker": ".tracker",
    "example_batch": ".compat.example_batch",
    "gradient_norm_fn": ".compat.parameters",
    "gradients_fn": ".compat.parameters",
    "graph_to_dataframe": ".compat.scale_graphs",
    "make_autograd_graph": ".compat.autograd_graph",
    "plot": ".compat.scale_plots",
    "prune_non_float_tensors": ".compat.scale_graphs",
    "prune_same_scale_tensors": ".compat.scale_graphs",
    "prune_selected_nodes": ".compat.scale_graphs",
    "sample_text": ".batches",
    "track_scales": ".compat.track_scales",
    "visualiser": ".compat.scale_plots",
    "weight_norm_fn": ".compat.parameters",
    "weights_fn": ".compat.parameters",
}

__all__ = [
    "Finding",
    "Observer",
    "Run",
    "ScaleWidget",
    "TensorboardWriter",
    "Trace",
    "Tracker",
    "example_batch",
    "gradient_norm_fn",
    "gradients_fn",
    "graph_to_dataframe",
    "make_autograd_graph",
    "plot",
    "prune_non_float_tensors",
    "prune_same_scale_tensors",
    "prune_selected_nodes",
    "sample_text",
    "track_scales",
    "visualiser",
    "weight_norm_fn",
    "weights_fn",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    except Exception as error:
        if sys.modules.get("torch"):
            import_module(".torch_api", __name__)  # which refuses a torch that is too old
        if not isinstance(error, AttributeError):
            raise
        # Python would take it to mean that this module lacks the name, and drop the message.
        raise ImportError(f"scalewidget.{name} could not be imported: {error}") from error
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
