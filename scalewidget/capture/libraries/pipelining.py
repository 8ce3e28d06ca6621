"""Pipeline parallelism, by `torch.distributed.pipelining`.

A schedule runs backward from each micro-batch's loss as it is, and only afterwards divides the
gradients by the number of micro-batches. So what it minimises is the mean of those losses. It also
runs several forward passes ahead of their backward passes, so only it knows which belong together.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...measure import Pending
from ...torch_api import intercept, pipelining
from ...torch_api.undo import Undo
from ..loop.step import Backward, Pass
from ..values import tensors_in
from .library import Driver, Library, callers

if TYPE_CHECKING:
    from ..loop.session import Session


class _Stages(Driver):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._own: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        #: How often each stage has run each micro-batch, as a step may call the schedule again.
        self._rounds: Counter[tuple[int, int]] = Counter()
        #: While a stage runs: the round and number of its micro-batch, or its kind of backward.
        self._part: tuple[int, int] | None = None
        self._kind = ""
        self.patches, self._reduces = pipelining.wrap_stages(
            self._forward, self._backward, self._reduce, self._rehearse
        )

    def _follows(self, stage: Any) -> bool:
        if stage not in self._own:
            self._own[stage] = self.tree.shares_parameters(stage.submod)
            if self._own[stage]:
                self.tree.stage = stage.group_rank
                self.join()
        return self._own[stage]

    def _rehearse(self, prepare: Callable, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with Undo() as undo:
            intercept.hide(self.session, undo)
            return prepare(*args, **kwargs)

    def _forward(
        self, forward: Callable, stage: Any, number: int, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        try:
            if self.session.guarded(self._follows, stage):
                self._rounds[key := (stage.stage_index, number)] += 1
                self._part = self._rounds[key], number
            return forward(stage, number, *args, **kwargs)
        finally:
            self._part = None

    def amend_pass(self, pass_: Pass) -> None:
        pass_.part = self._part

    def _backward(
        self, backward: Callable, stage: Any, kind: str, given: dict, *args: Any, **kwargs: Any
    ) -> Any:
        """A zero-bubble schedule splits it in two calls of `autograd.grad`, of which torch tells
        nothing. The first, for the inputs, goes through every activation."""
        __tracebackhide__ = True
        session = self.session
        if kind == "weight" or not session.guarded(self._follows, stage):
            return backward(stage, kind, given, *args, **kwargs)
        call = intercept.Call(tensors_in(given["stage_output"]), {})
        try:
            self._kind = kind
            session.pause()
            session.begin_backward(call)
            result = backward(stage, kind, given, *args, **kwargs)
            session.end_backward(call)
            return result
        except BaseException:
            session.failed(call)
            raise
        finally:
            self._kind = ""

    def amend_backward(self, backward: Backward) -> None:
        if not self._kind:
            return
        backward.known_to_reach = True
        backward.deferred = self._reduces or self._kind != "full"
        schedule = next(callers(pipelining.schedule_class()), None)
        if (divisor := pipelining.divisor_of(schedule)) != 1:
            backward.scale, backward.averaged = Pending(float(divisor)), True

    def _reduce(self, reduce: Callable, stage: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = reduce(stage, *args, **kwargs)
        self.session.guarded(self._reduced, stage)
        return result

    def _reduced(self, stage: Any) -> None:
        if stage.has_backward and self._follows(stage):
            self.session.machine.send("reduced", [p.grad for p in self.tree.parameters()], None)


class Pipelining(Library):
    package = pipelining.PACKAGE
    driver = _Stages
