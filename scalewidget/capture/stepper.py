"""Turns the passes gathered so far into a step when an optimizer acts, and reports it.

The first optimizer to act makes the coming step the current one. Further optimizers share it,
until the next backward pass.
"""

from __future__ import annotations

import threading
import time

from torch import Tensor
from torch.optim import Optimizer

from ..data.records import Status
from ..data.run_data import RunData
from ..measure import Meter, Pending, lns
from .budget import Budget
from .distributed import placement
from .incidents import Incidents
from .passes import Passes
from .preserve import accelerators
from .recorder import Recorder
from .replay import HeldPass
from .reporter import Reporter
from .steps import Scaled, Step, trace_records
from .tree import ModelTree
from .updates import Groups, Updates, groups_of

PARTIAL = (
    "The weights are too large to copy at once, so each captured step gives update ratios for "
    "some of them, in rotation."
)
MISSED = (
    "Steps go uncaptured: many passes with gradients on lead to no update, and a step can't be "
    "replayed because {}. Run those passes under torch.no_grad(), or use `with capture():`."
)
#: Until an optimizer shows up, a model this small has its weights copied in case none does.
_SMALL_MODEL = 4_000_000
_STATUS_SECONDS = 0.2
#: Stands for an optimizer's id in a step that none of them ended.
_NO_OPTIMIZER = 0


class Stepper:
    def __init__(
        self,
        tree: ModelTree,
        data: RunData,
        meter: Meter,
        budget: Budget,
        optimizers: list[Optimizer] | None,
    ) -> None:
        self._tree, self._data, self._meter, self._budget = tree, data, meter, budget
        self._only = None if optimizers is None else {id(o) for o in optimizers}
        self.reporter = Reporter(data, meter)
        self.incidents = Incidents(tree, data)
        self._updates = Updates(meter)
        self.coming = Passes((data.last_step or 0) + 1, tree, meter, budget)
        #: The step of the latest training pass, which recorded scalars belong to.
        self.latest = data.last_step or 0
        #: The thread that trains the model. Others may be training other models.
        self.thread: int | None = None
        self._current: Step | None = None
        #: The optimizers under way: the parameters, and what each holds of them.
        self._acting: dict[int, tuple[list[Tensor], Groups]] = {}
        self._manual = False
        self._status_due = 0.0
        self._ended_at = time.perf_counter()
        self.look_at_model()

    @property
    def due(self) -> bool:
        """Whether the coming step is to be captured."""
        return self.incidents.capture_next or self._budget.due(self.coming.step.number)

    @property
    def has_stepped(self) -> bool:
        return self._current is not None

    def look_at_model(self) -> None:
        """For captured steps, and when the parameters have changed."""
        self.devices = accelerators(self._tree.parameters())
        self._layout = self._tree.layout
        if (info := self._tree.info()) != self._data.info:
            self._data.add(info)
        if (
            self._data.placement.ranks > 1
            and (now := placement(self._tree)) != self._data.placement
        ):
            self._data.add(now)  # the model was sharded after the tracker was attached

    def restart(self) -> None:
        """Forgets the passes of the coming step."""
        self.coming.drop_recorder()
        self.coming = Passes(self.coming.step.number, self._tree, self._meter, self._budget)
        self._acting.clear()
        self._updates.close()

    def settle(self) -> None:
        self._report_interrupted()
        self.reporter.resolve()
        if self._current is not None:
            self._report_status()

    def show(self, recorder: Recorder, step: int) -> None:
        """Adds a trace of a step that is not over."""
        recorder.add_parameters()
        self.reporter.resolve()
        self._data.add(*trace_records(recorder.trace(step)))

    def after_backward(self) -> None:
        passes = self.coming
        assert passes.parameters is not None
        self.latest = passes.step.number
        if self._layout is not self._tree.layout:
            self.look_at_model()
        if passes.step.gradients:  # optimizers acted in gradient hooks, and cleared the gradients
            passes.step.unclipped = None
            passes.holder.give_up("the optimizer steps during backward")
            self._end(self._begin(), passes.parameters, _NO_OPTIMIZER)
        elif not self._updates.saw_optimizer:
            # A loop with no optimizer changes the weights before it tells us of the step.
            if passes.recorder and (self._manual or self._data.info.trainable <= _SMALL_MODEL):
                self._updates.copy_weights(list(range(len(passes.parameters))), passes.parameters)
            if self._manual and passes.recorder is None and passes.step.ready:
                self.incidents.check(passes.step, passes.finish(), passes.holder.obstacle)

    def holdings(self, optimizer: Optimizer) -> tuple[list[Tensor], Groups]:
        if self._only is not None and id(optimizer) not in self._only:
            return [], []
        parameters = self.coming.parameters or self._tree.parameters()
        return parameters, groups_of(optimizer, parameters, self._tree.untracked)

    def before_update(self, optimizer: Optimizer, in_backward: bool, skipped: bool = False) -> None:
        parameters, groups = self.holdings(optimizer)
        if not groups:
            return
        step = self._current
        if (
            step is None
            or in_backward
            or self.coming.backwards
            or id(optimizer) in step.optimizers
            or step.layout is not self._tree.layout
        ):
            step = self.coming.step
        self._updates.receive(step, optimizer, groups, parameters)
        if in_backward:
            return
        self._acting[id(optimizer)], self.thread = (parameters, groups), threading.get_ident()
        if step.scale is not None and "found_inf" not in vars(optimizer):
            step.skips.append(Pending(float(skipped)))
        if step is self.coming.step:
            self._begin()
        self._updates.close()  # any copies taken in case there was no optimizer
        if step.captured and not skipped:
            self._updates.copy_weights([i for indices, _ in groups for i in indices], parameters)

    def after_update(self, optimizer: Optimizer) -> None:
        step, acting = self._current, self._acting.pop(id(optimizer), None)
        if step is None or acting is None:
            return
        parameters, groups = acting
        if step.captured or self._updates.is_new(optimizer):
            self._updates.learn(step, optimizer, groups)
            self._data.add(self._updates.info(step, parameters))
        self._end(step, parameters, id(optimizer))

    def manual_step(self) -> None:
        passes = self.coming
        idle = not passes.backwards and not passes.step.started
        if idle and self._current and self._current.optimizers - {_NO_OPTIMIZER}:
            return  # an optimizer has already ended this step
        self._manual = True
        parameters = passes.parameters or self._tree.parameters()
        gradients = lns.gradients_of(parameters, [parameter.grad for parameter in parameters])
        received = Scaled(self._meter.norms(gradients), None)
        cleared = all(g is None for g in gradients) or (received.ready and not received.norms.max())
        if chosen := passes.step.unclipped if cleared else received:
            passes.step.gradients.append(chosen)
        passes.holder.give_up("the weights had already changed when step() was called")
        self._end(self._begin(), parameters, _NO_OPTIMIZER)

    def _report_interrupted(self) -> None:
        """An optimizer that raised never told us that it was done."""
        if self._current is not None and not self._current.optimizers:
            self.reporter.step(self._current)

    def _begin(self) -> Step:
        """Closes the passes, while the weights are still those that they saw."""
        self._report_interrupted()
        passes, recorder = self.coming, self.coming.recorder
        missed = passes.exhausted and self.due
        step = self._current = passes.step
        step.layout, step.started = self._tree.layout, step.started or self._ended_at
        self.coming = Passes(step.number + 1, self._tree, self._meter, self._budget)
        self.latest = max(self.latest, step.number)
        done = passes.finish()
        if recorder is not None:
            recorder.add_parameters()
            passes.drop_recorder()
        self._budget.stop()  # this is mostly a wait for the user's own kernels
        self._meter.resolve()
        self._budget.start()
        if recorder is None:
            if not step.finite:
                self.reporter.flush()
                self.incidents.check(step, done, passes.holder.obstacle)
            elif missed:
                self._capture_by_replay(step, done, passes.holder.obstacle)
        else:
            self.reporter.flush()
            step.captured = True
            trace = recorder.trace(step.number)
            self.reporter.check_scaling(trace)
            self.incidents.check_captured(step, trace)
        return step

    def _capture_by_replay(self, step: Step, passes: list[HeldPass], obstacle: str) -> None:
        trace = self.incidents.replayed(step, passes, obstacle)
        if isinstance(trace, str):
            self.reporter.notice("missed", MISSED.format(trace))
        else:
            step.captured = True
            self.incidents.check_captured(step, trace)

    def _end(self, step: Step, parameters: list[Tensor], optimizer: int) -> None:
        self._updates.measure_weights(step, parameters)
        self.reporter.step(step)
        first, self._ended_at = not step.optimizers, time.perf_counter()
        step.optimizers.add(optimizer)
        if not first:
            return
        budget, elapsed = self._budget, self._ended_at - step.started
        seconds = budget.end_step(step.number, elapsed, step.recorded, self.reporter.asynchronous)
        if step.captured:
            budget.note_skipped(step.skipped)
            self.reporter.system(step, seconds, self.devices)
            if self._updates.partial:
                self.reporter.notice("partial", PARTIAL)
        if step.captured or self._ended_at > self._status_due:
            self._report_status()

    def _report_status(self) -> None:
        self._status_due = self._ended_at + _STATUS_SECONDS
        status = Status("tracking", self._budget.overhead, self._budget.interval)
        if status != self._data.status:
            self._data.add(status)
