"""`TensorboardWriter`, with the signatures and tags that AllenNLP 1.3 gives it."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.tree import ModelTree, class_name
from ..capture.values import tensors_in
from ..data.choices import whole_number
from ..data.sink import dropped, warn
from ..data.stats import Stats
from ..measure.adapters import encoded, gradients_of
from ..measure.adapters.libraries import learning_rate, unwrap, unwrap_named
from ..measure.distribution import Distribution
from ..sinks.tensorboard import TensorBoard
from ..torch_api import intercept
from ..torch_api.dynamo import never_compile
from ..torch_api.unseen import plain_ops
from .parameters import mean_and_std, norms_of

if TYPE_CHECKING:
    from typing_extensions import Self

BINS = 256
_EPSILON = 1e-13
_MIB = 2**20
_logger = logging.getLogger("scalewidget.tensorboard")


class Binned(NamedTuple):
    """A histogram, with the exact statistics of the values in it."""

    counts: np.ndarray
    edges: np.ndarray
    stats: Stats


class TensorboardWriter:
    """Writes training statistics to `<dir>/log/train` and `<dir>/log/validation`.

    Args:
        serialization_dir: With None, nothing is written.
        summary_interval: Batches between losses, metrics and statistics.
        histogram_interval: Batches between histograms and update ratios. Default: never.
        batch_size_interval: Batches between batch sizes. Default: never.
        should_log_parameter_statistics: Each parameter's and gradient's mean and std.
        should_log_learning_rate: Each parameter's learning rate.
        get_batch_num_total: Gives the number of the batch under way, from 1 and across epochs.
            Default: each `log_batch` call ends a batch.
    """

    def __init__(
        self,
        serialization_dir: str | os.PathLike[str] | None = None,
        summary_interval: int = 100,
        histogram_interval: int | None = None,
        batch_size_interval: int | None = None,
        should_log_parameter_statistics: bool = True,
        should_log_learning_rate: bool = False,
        get_batch_num_total: Callable[[], int] | None = None,
    ) -> None:
        self._summary_interval = whole_number("summary_interval", summary_interval, least=1)
        self._histogram_interval = _interval("histogram_interval", histogram_interval)
        self._batch_size_interval = _interval("batch_size_interval", batch_size_interval)
        self._statistics, self._rates = should_log_parameter_statistics, should_log_learning_rate
        self.get_batch_num_total = get_batch_num_total
        #: Batches that `log_batch` has ended, and the one that values now belong to.
        self._ended, self._counted = 0, 1
        self._epoch_batches = self._epoch_examples = 0
        self._logs: dict[str, TensorBoard] = {}
        self._watched: weakref.WeakKeyDictionary[nn.Module, _Activations]
        self._watched = weakref.WeakKeyDictionary()
        self._open = ExitStack()
        self._finalizer = weakref.finalize(self, self._open.close)
        if serialization_dir is not None:
            for name in ("train", "validation"):
                self._logs[name] = TensorBoard.in_folder(
                    os.path.join(serialization_dir, "log", name)
                )
                self._open.callback(_close, self._logs, name)

    def log_batch(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        batch_grad_norm: float | Tensor | None,
        metrics: Mapping[str, Any],
        batch_group: Iterable[Any],
        param_updates: Mapping[str, Tensor] | None,
    ) -> None:
        """Logs whatever is due. Call it once for every batch, after the optimizer's step."""
        if self.should_log_this_batch():
            self.log_parameter_and_gradient_statistics(model, batch_grad_norm)
            self.log_learning_rates(model, optimizer)
            self._add_scalars({"loss/loss_train": metrics.get("loss")})
            self.log_metrics({f"epoch_metrics/{name}": v for name, v in metrics.items()})
        if self.should_log_histograms_this_batch():
            self.log_histograms(model)
            self.log_gradient_updates(model, param_updates or {})
        if self._batch_size_interval:
            group = [batch_group] if isinstance(batch_group, Mapping | Tensor) else batch_group
            size = sum(next((len(t) for t in tensors_in(batch) if t.ndim), 0) for batch in group)
            self._epoch_batches += 1
            self._epoch_examples += size
            if (self._epoch_batches - 1) % self._batch_size_interval == 0:
                mean = self._epoch_examples / self._epoch_batches
                self._add_scalars({"current_batch_size": size, "mean_batch_size": mean})
        self._ended += 1

    def reset_epoch(self) -> None:
        """Restarts the batch-size counters."""
        self._epoch_batches = self._epoch_examples = 0

    def should_log_this_batch(self) -> bool:
        return self._is_due(self._summary_interval)

    def should_log_histograms_this_batch(self) -> bool:
        return self._is_due(self._histogram_interval)

    def add_train_scalar(self, name: str, value: Any, timestep: int | None = None) -> None:
        self._add_scalars({name: value}, timestep)

    def add_validation_scalar(self, name: str, value: Any, timestep: int | None = None) -> None:
        self._add_scalars({name: value}, timestep, "validation")

    def add_train_histogram(self, name: str, values: Any) -> None:
        """Of the finite values of a tensor or an array. With none, nothing is written."""
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            values = torch.from_numpy(np.array(values, np.float64))
        if self._logs and isinstance(values, Tensor):
            distribution = Distribution([values])
            self._write({name: Binned(*distribution.histogram(BINS), distribution.stats)})

    def log_parameter_and_gradient_statistics(
        self, model: nn.Module, batch_grad_norm: float | Tensor | None = None
    ) -> None:
        """A sparse gradient's statistics are those of the values that it stores."""
        if not (self._statistics and self._logs):
            return
        scalars = {"gradient_norm": batch_grad_norm}
        for name, parameter in _parameters(model):
            (gradient,) = gradients_of([parameter])
            if gradient is not None and gradient.is_sparse:
                with plain_ops():
                    gradient = gradient.coalesce().values()
            for kind, tensor in (("parameter", parameter), ("gradient", gradient)):
                stats = Stats() if tensor is None else Distribution([tensor]).stats
                mean, std = mean_and_std(stats)
                scalars[f"{kind}_mean/{name}"] = mean if stats.numel else None
                scalars[f"{kind}_std/{name}"] = std if stats.numel > 1 else None
        self._add_scalars(scalars)

    def log_learning_rates(self, model: nn.Module, optimizer: Optimizer) -> None:
        """The rate of each parameter that the optimizer holds, or 0 if it is frozen."""
        if self._rates:
            rates = {id(p): learning_rate(g) for g in optimizer.param_groups for p in g["params"]}
            self._add_scalars(
                {
                    f"learning_rate/{name}": rates.get(id(p)) if p.requires_grad else 0
                    for name, p in _parameters(model)
                }
            )

    def log_histograms(self, model: nn.Module) -> None:
        choose = getattr(model, "get_parameters_for_histogram_tensorboard_logging", None)
        chosen = None if choose is None else set(choose())
        for name, parameter in _parameters(model):
            if chosen is None or name in chosen:
                self.add_train_histogram(f"parameter_histogram/{name}", parameter)

    def log_gradient_updates(self, model: nn.Module, param_updates: Mapping[str, Tensor]) -> None:
        """‖Δw‖ / (‖w‖ + ε), for each parameter whose change Δw is given."""
        weights = {name: p for name, p in _parameters(model) if name in param_updates}
        changes, norms = (
            norms_of([param_updates[n] for n in weights]),
            norms_of([*weights.values()]),
        )
        ratios = zip(weights, changes, norms, strict=True)
        self._add_scalars({f"gradient_update/{n}": dw / (w + _EPSILON) for n, dw, w in ratios})

    def log_metrics(
        self,
        train_metrics: Mapping[str, Any],
        val_metrics: Mapping[str, Any] | None = None,
        epoch: int | None = None,
        log_to_console: bool = False,
    ) -> None:
        """The console's table goes to the logger "scalewidget.tensorboard", at level INFO."""
        val_metrics = val_metrics or {}
        self._add_scalars(train_metrics, epoch)
        self._add_scalars(val_metrics, epoch, "validation")
        if log_to_console and (names := list({**train_metrics, **val_metrics})):
            width = max(map(len, names))
            _logger.info("%s | %10s | %10s", " " * width, "Training", "Validation")
            for name in names:
                values = (_number(name, side.get(name)) for side in (train_metrics, val_metrics))
                cells = ("N/A" if value is None else f"{value:.3f}" for value in values)
                _logger.info("%s | %10s | %10s", name.ljust(width), *cells)

    def log_memory_usage(
        self, cpu_memory_usage: Mapping[int, int], gpu_memory_usage: Mapping[int, int]
    ) -> None:
        """Takes bytes by worker and by GPU, and writes MiB."""
        used = {f"worker_{worker}_cpu": size for worker, size in cpu_memory_usage.items()}
        used["cpu"] = sum(cpu_memory_usage.values())
        used |= {f"gpu_{gpu}": size for gpu, size in gpu_memory_usage.items()}
        self._add_scalars({f"memory_usage/{name}": size / _MIB for name, size in used.items()})

    def enable_activation_logging(self, model: nn.Module) -> None:
        """Until `close`, logs the outputs of modules that have `should_log_activations = True`."""
        if self._histogram_interval is None or not self._logs:
            return
        if model not in self._watched:
            watcher = self._watched[model] = _Activations(self, model)
            intercept.watch(watcher)
            self._open.callback(intercept.unwatch, watcher)

    def log_activation_histogram(self, outputs: Any, log_prefix: str) -> None:
        if isinstance(outputs, Mapping | list | tuple):
            for key, item in (
                outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
            ):
                self.log_activation_histogram(item, f"{log_prefix}_{key}")
        else:
            self.add_train_histogram(log_prefix, outputs)

    def close(self) -> None:
        """Flushes the event files, and stops logging. Leaving a `with` block calls it."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _batch(self) -> int:
        return self._counted if self.get_batch_num_total is None else self.get_batch_num_total()

    def _is_due(self, interval: int | None) -> bool:
        """Also moves on to the next batch. Values added before that get the last batch's number."""
        self._counted = self._ended + 1
        return interval is not None and self._batch() % interval == 0

    def _add_scalars(
        self, values: Mapping[str, Any], step: int | None = None, log: str = "train"
    ) -> None:
        numbers = {n: x for n, value in values.items() if (x := _number(n, value)) is not None}
        self._write(numbers, step, log)

    def _write(
        self, values: Mapping[str, Any], step: int | None = None, log: str = "train"
    ) -> None:
        if log not in self._logs or not values:
            return
        step = int(self._batch() if step is None else step)
        try:
            self._logs[log].write(step, {str(tag): value for tag, value in values.items()})
        except Exception as error:
            _close(self._logs, log, error)


class _Activations(intercept.Watcher):
    """Nothing is stored on the model, so it can be saved and copied while this listens."""

    def __init__(self, writer: TensorboardWriter, model: nn.Module) -> None:
        self._writer, self._tree = weakref.ref(writer), ModelTree(model)
        self.listening = self._tree.modules

    @never_compile
    def leave(self, call: intercept.Call, output: Any) -> None:
        module, writer, path = call.module, self._writer(), self._tree.path_of(call.module)
        if writer is None or path is None or not getattr(module, "should_log_activations", False):
            return
        if writer.get_batch_num_total is None and not (module.training or torch.is_grad_enabled()):
            return  # validation, which is no part of the next batch
        if writer.should_log_histograms_this_batch():
            name = path or class_name(module)
            writer.log_activation_histogram(output, f"activation_histogram/{name}")


def _close(logs: dict[str, TensorBoard], name: str, error: Exception | None = None) -> None:
    """Warns once if the log has failed, whether before or as it closes."""
    if (log := logs.pop(name, None)) is None:
        return
    try:
        log.close()
    except Exception as closing:
        error = error or closing
    if error:
        warn(dropped(log, error))


def _parameters(model: nn.Module) -> Iterable[tuple[str, Tensor]]:
    return unwrap_named(dict(model.named_parameters())).items()


def _interval(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value, least=1)


def _number(name: str, value: Any) -> float | None:
    """None where there is no value to write."""
    value = encoded.real(unwrap(value))
    if isinstance(value, Tensor | np.ndarray):
        if 0 in value.shape:
            return None
        if any(size > 1 for size in value.shape):
            raise TypeError(f"{name!r} has shape {list(value.shape)}. Reduce it to one number.")
        value = value.item()
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"{name!r} must be a number, not a {type(value).__name__}.")
    return None if value is None else float(value)
