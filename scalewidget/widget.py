"""`ScaleWidget`: a `Tracker` joined to the dashboard."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor, nn

from .data.finding import Finding
from .data.records import ModelInfo, Status
from .data.run_data import RunData
from .data.words import suggestion
from .options import Keywords, lists_keywords
from .run import Run
from .storage.folder import as_path
from .tracker import Tracker
from .views.dashboard import Dashboard
from .views.feed import Feed, Feeds
from .views.pair import pair_summary
from .views.publisher import Publisher

if TYPE_CHECKING:
    import bqplot
    from typing_extensions import Self, Unpack

    from .storage.follow import Follower
    from .views.norm_chart import NormChart

    RunLike: TypeAlias = "Run | Tracker | ScaleWidget | str | os.PathLike[str]"

_TRAITS = ("selected", "expanded", "metric", "view", "layout")


class ScaleWidget(Dashboard):
    """Shows the scale of every tensor in a model, and follows it through training.

    It takes the arguments of `Tracker`, and first values for the two-way traits `selected`,
    `expanded`, `metric` and `view`.
    """

    _tracker: Tracker | None = None
    _follower: Follower | None = None
    _publisher: Publisher | None = None
    _shell: Any = None
    #: The run that `run` is compared with.
    _other: Run | None = None

    @lists_keywords
    def __init__(self, model: nn.Module, tokenizer: Any = None, **keywords: Unpack[Keywords]):
        options: dict[str, Any] = dict(keywords)
        traits = {name: options.pop(name) for name in _TRAITS if name in options}
        tracker = Tracker(model, tokenizer, **options)
        try:
            self._show(tracker.run, **traits)
        except BaseException:
            tracker.detach()
            raise
        self._tracker = tracker

    @classmethod
    def from_tensor(
        cls, loss: Tensor, params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None
    ) -> Self:
        """Explores the autograd graph behind a tensor. `params` gives tensors their names."""
        from .capture.trace.bare_graph import trace_of_tensor
        from .measure.adapters import unwrap

        if not isinstance(unwrap(loss), Tensor):
            raise TypeError(f"from_tensor takes a tensor, not a {type(loss).__name__}.")
        data = RunData()
        data.add(trace_of_tensor(loss, dict(params or {})), ModelInfo("Tensor"), Status("detached"))
        widget = cls.__new__(cls)
        widget._show(Run._of(data), view="graph")
        return widget

    @classmethod
    def load(cls, path: str | os.PathLike[str], follow: bool = False, **traits: Any) -> Self:
        """Shows a run folder. With `follow`, it keeps up with a job that is still writing there."""
        from .storage.follow import Follower
        from .storage.stored import StoredRun

        _check_traits("load", traits, "follow")
        stored = StoredRun(as_path(path), following=follow)
        widget = cls.__new__(cls)
        widget._show(Run._of(stored.data, stored=stored), **traits)
        if follow:
            widget._follower = Follower(stored)
        return widget

    @classmethod
    def compare(cls, run_a: RunLike, run_b: RunLike, **traits: Any) -> Self:
        """Shows two runs on the same rows and charts, and points at where they part.

        Each is a `Run`, a tracker, a widget or a run folder's path. Live runs stay live.
        """
        _check_traits("compare", traits)
        first, second = _as_run(run_a, "run_a"), _as_run(run_b, "run_b")
        widget = cls.__new__(cls)
        widget._other = second
        widget._show(first, **traits)
        return widget

    @property
    def run(self) -> Run:
        """All that has been measured. It is live: it grows as training goes on."""
        return self._run

    def detach(self) -> None:
        """Stops tracking or following, and keeps the picture."""
        if self._tracker is not None:
            self._tracker.detach()
        if self._follower is not None:
            self._follower.stop()
        if self._publisher is not None:
            self._publisher.flush()

    def close(self) -> None:
        """Stops tracking, and removes the view."""
        if self._publisher is not None:
            self._publisher.close()
            self.detach()
            self._publisher = None
            self._stop_following_cells()
        super().close()

    def record(
        self, values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **scalars: Any
    ) -> None:
        """As `Tracker.record`."""
        self._live("record").record(values, step=step, **scalars)

    def step(self) -> None:
        """As `Tracker.step`."""
        self._live("step").step()

    def capture(self) -> AbstractContextManager[None]:
        """As `Tracker.capture`."""
        return self._live("capture").capture()

    def norm_chart(self, metric: str, names: str | Iterable[str] | None = None) -> bqplot.Figure:
        """A live bqplot figure of one metric. With no names, it follows the selection."""
        from .views.norm_chart import norm_chart

        self._run._settle()
        chosen = [names] if isinstance(names, str) else None if names is None else list(names)
        chart = norm_chart(self._data, metric, chosen, lambda: self.selected)
        self._charts.append(chart)
        return chart.figure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def _show(self, run: Run, **traits: Any) -> None:
        self._run = run
        self._charts: list[NormChart] = []
        super().__init__(run._data, **traits)
        other = self._other
        feed = (
            Feeds([Feed(run._data), Feed(other._data)])
            if other
            else Feed(run._data, run._diagnosis.findings)
        )
        self._publisher = Publisher(feed, self._deliver, self._charge)
        self._publisher.snapshot()
        for shown in filter(None, (run, other)):
            shown._data.sinks.append(self._publisher)
        self.on_msg(self._resync)
        self.observe(self._refresh_charts, "selected")
        self._shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if self._shell is not None:
            self._shell.events.register("post_run_cell", self._after_cell)

    def _findings(self) -> list[Finding]:
        return self._run.findings()

    def _live(self, method: str) -> Tracker:
        if self._tracker is None:
            raise TypeError(f"This widget tracks no model, so it has no {method}().")
        return self._tracker

    def _deliver(self, is_snapshot: bool, update: dict) -> None:
        setattr(self, "_snapshot" if is_snapshot else "_increment", update)
        self._refresh_charts()

    def _refresh_charts(self, _change: object = None) -> None:
        for chart in self._charts:
            chart.refresh()

    def _charge(self, seconds: float) -> None:
        if self._tracker is not None:
            self._tracker._charge(seconds)

    def _resync(self, _widget: object, message: object, _buffers: object) -> None:
        if message == {"type": "resync"} and self._publisher is not None:
            self._publisher.snapshot()

    def _after_cell(self, _result: object = None) -> None:
        if self._publisher is not None:
            self._publisher.flush()

    def _stop_following_cells(self) -> None:
        if self._shell is not None:
            self._shell.events.unregister("post_run_cell", self._after_cell)
            self._shell = None

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict, dict] | None:
        for shown in filter(None, (self._run, self._other)):
            shown._settle()
        self._after_cell()
        bundle = super()._repr_mimebundle_(**kwargs)
        if bundle is not None and self._other is not None:
            bundle[0].update(pair_summary(self._data, self._other._data))
        return bundle


def _check_traits(method: str, traits: Mapping[str, Any], *others: str) -> None:
    for name in traits.keys() - _TRAITS:
        hint = suggestion(name, [*others, *_TRAITS])
        raise TypeError(f"{method}() has no argument {name!r}.{hint}")


def _as_run(given: object, argument: str) -> Run:
    if isinstance(given, str | os.PathLike):
        return Run.load(as_path(given, argument))
    run = given.run if isinstance(given, Tracker | ScaleWidget) else given
    if not isinstance(run, Run):
        hint = " Track it first: Tracker(model, ...)." if isinstance(given, nn.Module) else ""
        raise TypeError(
            f"{argument} must be a Run, a Tracker, a ScaleWidget or a run folder's path, not a "
            f"{type(given).__name__}.{hint}"
        )
    run._settle()
    return run
