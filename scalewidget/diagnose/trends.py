"""Runs the rules that read the history over the steps they have not seen, and keeps the results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..data.finding import Finding
from ..data.trace import Trace
from . import bad_steps, spike, update_ratio
from .flow import Flow
from .series import Reader


class Trends:
    def __init__(self, history: Reader) -> None:
        self._history = history
        #: By metric, the step from which to look again. The newest step may still be amended.
        self._next: dict[str, int] = {}
        #: By metric, the step at which the window of the next look begins.
        self._window: dict[str, int] = {}
        self._spikes: dict[spike.Jump, Finding] = {}
        self._updates: dict[str, Finding] = {}
        self.bad_loss: Finding | None = None
        self.skipping_since: int | None = None

    def warnings(self) -> Iterator[tuple[str, Finding]]:
        yield from self._updates.items()
        yield from ((spike.KIND, finding) for finding in self._spikes.values())

    def look_for_spikes(self, gradients: str) -> None:
        for metric in (gradients, "loss"):
            series = self._history.model(metric, self._window.get(metric, 0))
            steps = series[0]
            if not len(steps):
                continue
            if metric == "loss" and self.bad_loss is None:
                self.bad_loss = bad_steps.first_bad_loss(series)
            for jump in spike.jumps(series, self._next.get(metric, 0), metric != "loss"):
                self._add_spike(jump, gradients)
            self._next[metric] = int(steps[-1])
            self._window[metric] = int(steps[-spike.WINDOW - 1 :][0])

    def _add_spike(self, jump: spike.Jump, gradients: str) -> None:
        if jump.in_gradient:  # it says more than the same step's jump in a loss recorded earlier
            same = [j for j in self._spikes if j.step == jump.step and not j.in_gradient]
            for other in same:
                del self._spikes[other]
        if spike.is_news(jump, list(self._spikes)):
            layers = self._history.layers(gradients, jump.step - spike.WINDOW)
            self._spikes[jump] = spike.finding(jump, layers)

    def look_for_skips(self) -> None:
        if self.skipping_since is None:
            series = self._history.model("skipped", self._window.get("skipped", 0))
            self.skipping_since = bad_steps.endless_skips(series)
            if len(series[0]):
                self._window["skipped"] = int(series[0][-bad_steps.SKIPS_IN_A_ROW :][0])

    def look_at_updates(self, traces: Mapping[int, Trace], from_zero: set[str]) -> None:
        """Updates are measured on captured steps, whose traces tell the shapes and dtypes."""
        since = self._next.get("update_ratio", 0)
        steps = [step for step in traces if step >= since]
        if not steps or len(self._updates) == 2:
            return
        table = self._history.layers("update_ratio", steps[0])
        for step in steps:
            if not (ratios := table.at(step)):
                continue
            self._next["update_ratio"] = step + 1
            flow = Flow(traces[step])
            if large := update_ratio.too_large(step, ratios, flow, from_zero):
                self._updates.setdefault("large_update", large)
            if "small_update" not in self._updates and not self._judge_small(step, ratios, flow):
                self._next["update_ratio"] = step

    def _judge_small(self, step: int, ratios: Mapping[str, float], flow: Flow) -> bool:
        """False if that must wait for the next step, which tells whether this is a warm-up."""
        if not update_ratio.too_small(step, ratios, flow, {}):
            return True
        rates = self._history.model("lr")
        if len(rates[0]) and rates[0][-1] <= step:
            return False
        own_rates = self._history.layers("lr", step).at(step)
        received = self._history.layers("grad_norm", step).at(step)
        stepped = {name: ratio for name, ratio in ratios.items() if received.get(name)}
        small = update_ratio.too_small(step, stepped, flow, own_rates)
        if small and update_ratio.at_full_rate(step, rates):
            self._updates["small_update"] = small
        return True
