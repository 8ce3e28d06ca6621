"""`Observer`, with the signatures that ls_mlkit gives it."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..data.choices import one_of, whole_number
from ..measure.distribution import Bins, Distribution
from . import parameters
from .sinks import Destination
from .tensorboard_writer import Binned

Names = Iterable[str] | None

TOTAL = "total_model"
MAX_BINS = 10_000
_STRATEGIES = {"all": ("all",), "block": ("block",), "both": ("all", "block")}
#: The same tensors where they are, so that statistics need no copy of the model.
_IN_PLACE: dict[Callable, Callable[[nn.Module], list[Tensor]]] = {
    parameters.weights_fn: parameters.trainable,
    parameters.gradients_fn: parameters.gradients_of,
}


class Observer:
    """Reads and logs a model's weights and gradients when asked. It installs no hooks.

    The strategy "all" gives the one key "total_model". "block" gives the path of each module with
    trainable parameters that has no children or whose class is in `no_split_classes`, and the name
    of each parameter that any other module holds directly. Logging calls also take "both", and
    return what they logged.

    Args:
        model: The model to read.
        optimizer, scheduler, dataset: Only kept, as attributes.
        target_modules: Parts of paths. The outermost modules that match replace either strategy.
        no_split_classes: Names of the classes that "block" keeps whole.
        sink: A `ScaleWidget`, a `Tracker`, a `TensorboardWriter`, or anything with `log(dict)`.
            Default: the active wandb run, if there is one. A sink that fails is dropped, with one
            warning.
    """

    function_mapping: ClassVar[dict[str, Callable[[nn.Module], Any]]] = {
        "weight_norm": parameters.weight_norm_fn,
        "gradient_norm": parameters.gradient_norm_fn,
        "weights": parameters.weights_fn,
        "gradients": parameters.gradients_fn,
    }

    def __init__(
        self,
        model: nn.Module | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
        dataset: Any = None,
        target_modules: Names = None,
        no_split_classes: Names = None,
        *,
        sink: Any = None,
    ) -> None:
        self.model, self.sink, self._destination = model, sink, Destination(sink)
        self.optimizer, self.scheduler, self.dataset = optimizer, scheduler, dataset
        self.target_modules = _names(target_modules)
        self.no_split_classes = _names(no_split_classes)

    def get_something(
        self, name: str, strategy: str = "all", no_split_classes: Names = None
    ) -> dict[str, Any]:
        """Applies `function_mapping[name]` to each part of the model."""
        one_of("strategy", strategy, ("all", "block"))
        return self._apply(self._function(name), strategy, no_split_classes)

    def get_something_from_targets(self, function: Callable[[nn.Module], Any]) -> dict[str, Any]:
        """Applies a function to each module that `target_modules` picks."""
        if self.target_modules is None:
            raise ValueError("This Observer has no targets. Give it target_modules=.")
        return self._apply(function, "block", None)

    def get_weight_norm(
        self, strategy: str = "all", no_split_classes: Names = None
    ) -> dict[str, Tensor]:
        return self.get_something("weight_norm", strategy, no_split_classes)

    def get_gradient_norm(
        self, strategy: str = "all", no_split_classes: Names = None
    ) -> dict[str, Tensor]:
        return self.get_something("gradient_norm", strategy, no_split_classes)

    def get_weights(
        self, strategy: str = "all", no_split_classes: Names = None
    ) -> dict[str, list[Tensor]]:
        return self.get_something("weights", strategy, no_split_classes)

    def get_gradients(
        self, strategy: str = "all", no_split_classes: Names = None
    ) -> dict[str, list[Tensor]]:
        return self.get_something("gradients", strategy, no_split_classes)

    def get_statistics(
        self, name: str, strategy: str = "all", no_split_classes: Names = None
    ) -> dict[str, dict[str, Tensor]]:
        """`mean`, `std`, `median` and `variance` of "weights" or "gradients".

        All are NaN for a part that has no values, or has any that is not finite.
        """
        one_of("strategy", strategy, ("all", "block"))
        parts = self._tensors(name, strategy, no_split_classes)
        return {key: _statistics(tensors) for key, tensors in parts.items()}

    def log_weight_norm(
        self,
        section: str = "observer/",
        strategy: str = "both",
        desc: str = "",
        no_split_classes: Names = None,
    ) -> dict[str, Tensor]:
        prefix = f"{section}weight_norm/{desc}"
        return self._log_norms("weight_norm", prefix, strategy, no_split_classes)

    def log_gradient_norm(
        self,
        section: str = "observer/",
        strategy: str = "both",
        no_split_classes: Names = None,
        desc: str = "gradient_norm/",
    ) -> dict[str, Tensor]:
        return self._log_norms("gradient_norm", section + desc, strategy, no_split_classes)

    def log_statistics(
        self, strategy: str = "both", no_split_classes: Names = None, section: str = "statistics/"
    ) -> dict[str, Tensor]:
        """Parts with no gradients get no gradient keys."""
        scalars = {
            f"{section}{kind}/{key}/{statistic}": value
            for kind in ("weight", "gradient")
            for key, tensors in self._tensors(f"{kind}s", strategy, no_split_classes).items()
            if any(tensor.numel() for tensor in tensors)
            for statistic, value in _statistics(tensors).items()
            if statistic != "variance"
        }
        return self._send(scalars, {})

    def log_distribution(
        self,
        name: str,
        bins: int = 16,
        section: str = "observer/",
        strategy: str = "all",
        no_split_classes: Names = None,
        desc: str = "",
    ) -> dict[str, Bins]:
        """Histograms, as `(counts, edges)`, of the finite values of each part that has any."""
        parts = self._tensors(name, strategy, no_split_classes)
        return self._log_histograms(f"{section}{name}/{desc}", parts, bins)

    def log_weights_distribution(
        self,
        bins: int = 16,
        section: str = "observer/",
        strategy: str = "both",
        no_split_classes: Names = None,
        desc: str = "",
    ) -> dict[str, Bins]:
        return self.log_distribution("weights", bins, section, strategy, no_split_classes, desc)

    def log_gradients_distribution(
        self,
        bins: int = 16,
        section: str = "observer/",
        strategy: str = "both",
        no_split_classes: Names = None,
        desc: str = "",
    ) -> dict[str, Bins]:
        return self.log_distribution("gradients", bins, section, strategy, no_split_classes, desc)

    def log_histograms(
        self, bins: int = 16, section: str = "histogram/", prefix: str = ""
    ) -> dict[str, Bins]:
        """`weights/<name>` and `gradients/<name>`, for each trainable parameter."""
        parts = {
            f"{kind}/{name}": read(nn.ParameterList([parameter]))
            for name, parameter in self._model().named_parameters()
            for kind, read in zip(("weights", "gradients"), _IN_PLACE.values(), strict=True)
        }
        return self._log_histograms(section + prefix, parts, bins)

    def _send(self, scalars: dict[str, Tensor], histograms: dict[str, Binned]) -> dict:
        if self._destination.sink is not self.sink:  # the attribute has been assigned to
            self._destination = Destination(self.sink)
        return self._destination.send(scalars, histograms)

    def _model(self) -> nn.Module:
        if not isinstance(self.model, nn.Module):
            raise TypeError(
                f"The Observer's model must be a torch.nn.Module, not {type(self.model).__name__}."
            )
        return self.model

    def _function(self, name: str) -> Callable[[nn.Module], Any]:
        return self.function_mapping[one_of("name", name, self.function_mapping)]

    def _apply(self, function: Callable, strategy: str, whole: Names) -> dict[str, Any]:
        model, strategies = self._model(), _STRATEGIES[one_of("strategy", strategy, _STRATEGIES)]
        parts: dict[str, nn.Module] = {}
        if (targets := _names(self.target_modules)) is not None:
            parts.update(_targets(model, "", targets))
            if targets and not parts:
                raise ValueError(
                    f"No module's path contains any of target_modules={targets!r:.200}. "
                    "See model.named_modules()."
                )
        else:
            if "all" in strategies:
                parts[TOTAL] = model
            if "block" in strategies:
                classes = _names(self.no_split_classes if whole is None else whole)
                parts.update(_blocks(model, "", classes or []))
        with torch.no_grad():
            return {key: function(module) for key, module in parts.items()}

    def _tensors(self, name: str, strategy: str, whole: Names) -> dict[str, list[Tensor]]:
        function = self._function(name)
        found = self._apply(_IN_PLACE.get(function, function), strategy, whole)
        return {key: [v] if isinstance(v, Tensor) else list(v) for key, v in found.items()}

    def _log_norms(self, name: str, prefix: str, strategy: str, whole: Names) -> dict[str, Tensor]:
        norms = self._apply(self._function(name), strategy, whole)
        return self._send({prefix + key: norm for key, norm in norms.items()}, {})

    def _log_histograms(
        self, prefix: str, parts: dict[str, list[Tensor]], bins: int
    ) -> dict[str, Bins]:
        if whole_number("bins", bins, least=1) > MAX_BINS:
            raise ValueError(f"bins must be at most {MAX_BINS:,}, not {bins:,}.")
        histograms = {
            prefix + key: Binned(*values.histogram(bins), values.stats)
            for key, tensors in parts.items()
            if (values := Distribution(tensors)).stats.finite
        }
        return self._send({}, histograms)


def _names(given: Names) -> list[str] | None:
    if given is None:
        return None
    listed = [given] if isinstance(given, str | type) else given
    return [getattr(item, "__name__", item) for item in listed]


def _children(module: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    return [(f"{path}.{name}" if path else name, child) for name, child in module.named_children()]


def _targets(module: nn.Module, path: str, targets: list[str]) -> Iterator[tuple[str, nn.Module]]:
    if any(target in path for target in targets):
        yield path, module
    else:
        for inner, child in _children(module, path):
            yield from _targets(child, inner, targets)


def _blocks(module: nn.Module, path: str, whole: list[str]) -> Iterator[tuple[str, nn.Module]]:
    children = _children(module, path)
    if not children or type(module).__name__ in whole:
        if any(parameter.requires_grad for parameter in module.parameters()):
            yield path, module
        return
    for name, parameter in module.named_parameters(path, recurse=False):
        if parameter.requires_grad:
            yield name, nn.ParameterList([parameter])
    for inner, child in children:
        yield from _blocks(child, inner, whole)


def _statistics(tensors: list[Tensor]) -> dict[str, Tensor]:
    values = Distribution(tensors)
    mean, std = parameters.mean_and_std(values.stats)
    median = math.nan if math.isnan(mean) else values.median()
    found = {"mean": mean, "std": std, "median": median, "variance": std * std}
    return {name: parameters.as_scalar(value, tensors) for name, value in found.items()}
