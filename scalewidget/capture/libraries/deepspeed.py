"""DeepSpeed's engine, at ZeRO stages 0 to 3.

Its optimizer never sees the model's parameters. It steps flat master copies of them, in which each
rank holds a run of elements, here called a piece, of some or all of the parameters. Gradients
leave `.grad` as soon as they are reduced. So each rank measures its own pieces where DeepSpeed
keeps them, and says that they are shards. Nothing here starts a collective.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...data.records import Notice, Shard
from ...measure import Pending, Unmeasured
from ...measure.adapters import stored
from ...torch_api.distributed import in_process_group
from ...torch_api.patches import around
from ...torch_api.unseen import plain_ops
from ..loop.step import Backward, Scaled, Update
from .library import Driver, Library, WholeOp, callers

if TYPE_CHECKING:
    from ..loop.session import Session

_ENGINE = "deepspeed.runtime.engine"
_SWAPPED = Unmeasured("DeepSpeed keeps it on disk, or on other ranks.")
MODEL_PARALLEL = Notice(
    "deepspeed/model_parallel",
    "DeepSpeed's own pipeline, tensor and expert parallelism are not followed. Weights that have "
    "the same name on several ranks are taken for copies, so their norms may cover only a part.",
)
UNKNOWN_OPTIMIZER = (
    "DeepSpeed's {} keeps gradients where they could not be found, so there are no gradient norms "
    "or update ratios."
)


class _Partitioned(stored.Storage):
    """A parameter, as this rank's piece of it."""

    def values(self, parameter: Any) -> Tensor | Unmeasured:
        if hasattr(parameter, "ds_tensor"):  # stage 3
            held, size = parameter.ds_tensor, _unpadded(parameter)
            return _SWAPPED if held is None or held.numel() < size else held.detach()[:size]
        return parameter.detach().reshape(-1)[_runs(parameter)[0]]

    def shape(self, parameter: Any) -> tuple[int, ...]:
        return tuple(getattr(parameter, "ds_shape", parameter.shape))

    def shard(self, parameter: Any) -> Shard:
        if not in_process_group():  # training is over
            return super().shard(parameter)
        group = parameter.ds_process_group if hasattr(parameter, "ds_id") else parameter._dp_group
        return Shard(torch.distributed.get_rank(group), torch.distributed.get_world_size(group))


def _is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_tensor") or hasattr(parameter, "_hp_mapping")


def _unpadded(parameter: Any) -> int:
    """At stage 3 all pieces have one size, so the last ones end in padding."""
    piece, pieces = _Partitioned().shard(parameter)[:2]
    size = -(-parameter.ds_numel // pieces)
    return max(min(size, parameter.ds_numel - piece * size), 0)


def _runs(parameter: Tensor) -> tuple[slice, slice, int]:
    """At stages 1 and 2: where this rank's piece lies in the parameter and in the master copy, and
    the size of that copy.

    A group's parameters are views of one buffer, which is split evenly. DeepSpeed's own record of
    this, `_hp_mapping`, is wrong with `round_robin_gradients`.
    """
    piece, pieces = _Partitioned().shard(parameter)[:2]
    size = parameter.untyped_storage().nbytes() // parameter.element_size() // pieces
    offset = int(parameter.storage_offset()) - piece * size
    start, stop = (min(max(at, 0), size) for at in (offset, offset + parameter.numel()))
    return slice(start - offset, stop - offset), slice(start, stop), size


class _Piece(NamedTuple):
    parameter: Tensor
    #: The index of its group in the inner optimizer.
    group: int
    #: The master copy that holds it, and where.
    master: Tensor
    run: slice
    #: Reduced over the ranks, and neither unscaled nor clipped yet.
    gradient: Tensor | None


def _cut(flat: Tensor | None, run: slice) -> Tensor | None:
    """None if the flat tensor is not there, or has been swapped out."""
    return None if flat is None or flat.numel() < run.stop else flat.detach().view(-1)[run]


def _stage_3(wrapper: Any) -> Iterator[_Piece]:
    for at, parameters in enumerate(wrapper.fp16_groups):
        master, start = wrapper.fp32_partitioned_groups_flat[at], 0
        for place, parameter in enumerate(parameters):
            size = _unpadded(parameter)
            run = slice(start, start + size)
            if wrapper.offload_optimizer:
                gradient = _cut(master.grad, run)
            else:
                gradient = _cut(wrapper.averaged_gradients[at][place], slice(0, size))
            yield _Piece(parameter, wrapper.sub_group_to_group_id[at], master, run, gradient)
            start += parameter.partition_numel()


def _stages_1_and_2(wrapper: Any) -> Iterator[_Piece]:
    for at, parameters in enumerate(wrapper.bit16_groups):
        master = wrapper.single_partition_of_fp32_groups[at]
        if wrapper.cpu_offload:
            getattr(wrapper, "_wait_for_offload_copies", int)()  # as its `step` is about to
            yield from _mapped(parameters, at, master, master.grad)
            continue
        parts = [g for g in wrapper.averaged_gradients[at] if not hasattr(g, "_zero_padding")]
        own = dict(zip(map(id, wrapper.params_in_partition[at]), parts, strict=False))
        for piece in _mapped(parameters, at, master, None):
            yield piece._replace(gradient=own.get(id(piece.parameter), master.detach()[:0]))


def _bfloat16(wrapper: Any) -> Iterator[_Piece]:
    """Stage 1 with bfloat16 weights, whose gradients add up in float32."""
    for at, parameters in enumerate(wrapper.bf16_groups):
        gradients = wrapper.fp32_groups_gradient_flat_partition[at]
        yield from _mapped(parameters, at, wrapper.fp32_groups_flat_partition[at], gradients)


def _mapped(parameters: Any, at: int, master: Tensor, gradients: Any) -> Iterator[_Piece]:
    for parameter in parameters:
        _, run, size = _runs(parameter)
        if size != master.numel():
            raise LookupError("The weights are not laid out as their master copy is.")
        yield _Piece(parameter, at, master, run, _cut(gradients, run))


def _fused(wrapper: Any) -> Iterator[_Piece]:
    """Stage 0 with 16-bit weights: every rank has whole master copies."""
    for at, parameters in enumerate(wrapper.fp16_groups):
        start = 0
        for parameter in parameters:
            run = slice(start, start := start + parameter.numel())
            yield _Piece(parameter, at, wrapper.fp32_groups_flat[at], run, parameter.grad)


def _unfused(wrapper: Any) -> Iterator[_Piece]:
    for at, parameters in enumerate(wrapper.fp16_groups):
        for parameter, master in zip(parameters, wrapper.fp32_groups[at], strict=True):
            yield _Piece(parameter, at, master, slice(0, master.numel()), parameter.grad)


#: By the class that DeepSpeed wraps around the inner optimizer.
_PIECES: dict[str, Callable[[Any], Iterator[_Piece]]] = {
    "DeepSpeedZeroOptimizer_Stage3": _stage_3,
    "DeepSpeedZeroOptimizer": _stages_1_and_2,
    "BF16_Optimizer": _bfloat16,
    "FP16_Optimizer": _fused,
    "FP16_UnfusedOptimizer": _unfused,
}


def _pieces(wrapper: Any) -> list[_Piece]:
    """Empty if the wrapper is of a kind, or of a release, that isn't known."""
    readers = (_PIECES.get(kind.__name__) for kind in type(wrapper).__mro__)
    try:
        with plain_ops():
            return list(next(filter(None, readers), lambda _: ())(wrapper))
    except (AttributeError, LookupError, TypeError):
        return []


def _loss_scale(engine: Any) -> float | None:
    if not engine.fp16_enabled():
        return None
    wrapper = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
    return float(wrapper.loss_scale if hasattr(wrapper, "loss_scale") else wrapper.cur_scale)


@dataclass
class _Stepping:
    """One update. The inner optimizer is called once for each master copy, or group of them."""

    update: Update
    #: By the id of each master copy whose turn is still to come: its pieces, by layout index.
    waiting: dict[int, dict[int, _Piece]] = field(default_factory=dict)
    begun: bool = False


class _Engine(Driver):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._kind = sys.modules[_ENGINE].DeepSpeedEngine
        self._engine: Callable[[], Any] = lambda: None
        #: While `engine.backward` runs: the loss that it was given, and what it divides that by.
        self._loss: tuple[Any, int] | None = None
        self.patches.append(around(self._kind, "backward", self._backward))
        if hasattr(self._kind, "_take_model_step"):
            self.patches.append(around(self._kind, "_take_model_step", self._step))

    def look(self) -> None:
        any(map(self._follows, callers(self._kind)))

    def _follows(self, engine: Any) -> bool:
        if engine is self._engine():
            return True
        if not self.tree.shares_parameters(engine.module):
            return False
        self._engine = weakref.ref(engine)
        self.join()
        self.tree.look_again()
        if engine.pipeline_parallelism or engine.has_moe_layers or engine.mp_world_size > 1:
            self.session.context.add(MODEL_PARALLEL)
        return True

    def _backward(
        self, backward: Callable, engine: Any, loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        try:
            if self.session.guarded(self._follows, engine):
                self.session.pause()  # its rescaling of the loss is not the model's
                divides = kwargs.get("scale_wrt_gas", True)
                self._loss = loss, engine.gradient_accumulation_steps() if divides else 1
            return backward(engine, loss, *args, **kwargs)
        finally:
            self._loss = None

    def amend_backward(self, backward: Backward) -> None:
        if (engine := self._engine()) is None:
            return
        backward.deferred = True
        if (scale := _loss_scale(engine)) is not None:
            backward.scale = Pending(scale)
        if self._loss is not None:  # scaled up in float16, the root may be infinite
            backward.known_to_reach = True
            backward.losses = [self._loss[0]], Pending(float(self._loss[1]))
        else:  # `loss.backward()`, after which the engine divides the model's gradients
            divisor = (scale or 1.0) * engine.gradient_accumulation_steps()
            backward.losses = backward.roots, Pending(divisor)

    def _step(self, step: Callable, engine: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        session = self.session
        if (stepping := session.guarded(self._prepare, engine)) is None:
            return step(engine, *args, **kwargs)
        try:
            with register_optimizer_step_pre_hook(partial(session.guarded, self._turn, stepping)):
                result = step(engine, *args, **kwargs)
        except BaseException:
            session.reset()
            raise
        session.guarded(self._finish, stepping, engine)
        return result

    def _prepare(self, engine: Any) -> _Stepping | None:
        """None if there is nothing to add to what torch's own optimizer hooks will tell."""
        if not self._follows(engine):
            return None
        parameters, machine = self.tree.parameters(), self.session.machine
        inner, scale = engine.basic_optimizer, machine.coming.scale
        if engine.optimizer is inner:  # stage 0 in float32
            machine.send("reduced", [parameter.grad for parameter in parameters], scale)
            return None
        if not (pieces := _pieces(engine.optimizer)):
            text = UNKNOWN_OPTIMIZER.format(type(engine.optimizer).__name__)
            self.session.context.add(Notice("deepspeed/optimizer", text))
        index = {id(parameter): at for at, parameter in enumerate(parameters)}
        groups: list[tuple[list[int], dict]] = [([], group) for group in inner.param_groups]
        stepping = _Stepping(Update(self.tree.layout, parameters, inner, groups, received=[]))
        gradients: list[Tensor | None] = [None] * len(parameters)
        for piece in pieces:
            if (at := index.get(id(piece.parameter))) is not None:
                groups[piece.group][0].append(at)
                stepping.waiting.setdefault(id(piece.master), {})[at] = piece
                gradients[at], master = piece.gradient, _cut(piece.master, piece.run)
                parameters[at] = parameters[at] if master is None else master
        # A piece that has no gradient while its parameter has none either has been swapped out.
        if pieces and all(p.gradient is not None or not _is_partitioned(p[0]) for p in pieces):
            machine.send("reduced", gradients, scale)
        for held in stepping.waiting.values():  # DeepSpeed frees each as soon as it has a copy
            held.update({at: piece._replace(gradient=None) for at, piece in held.items()})
        return stepping

    def _turn(self, stepping: _Stepping, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        """The inner optimizer is about to step some master copies, whose gradients are final."""
        update, meter = stepping.update, self.session.context.meter
        masters = [master for group in optimizer.param_groups for master in group["params"]]
        turns = [stepping.waiting.pop(id(master), {}) for master in masters]
        if not any(turns):
            return
        gradients: list[Tensor | None] = [None] * len(update.parameters)
        for at, piece in (item for turn in turns for item in turn.items()):
            gradients[at] = _cut(piece.master.grad, piece.run)
        factor = kwargs.get("grad_scale")  # DeepSpeed's CPU Adam unscales and clips by itself
        scale = Pending(1 / factor) if factor else None
        assert update.received is not None
        update.received.append(Scaled(meter.norms(gradients), scale))
        if not stepping.begun:
            stepping.begun = True
            self.session.machine.send("update", update)

    def _finish(self, stepping: _Stepping, engine: Any) -> None:
        update, machine = stepping.update, self.session.machine
        if stepping.waiting and update.received:  # a total without them would pass for the whole
            update.received.clear()
        if not stepping.begun:
            update.skipped = bool(stepping.waiting or getattr(engine.optimizer, "overflow", False))
            machine.send("update", update)
        self.session.end_update()


class DeepSpeed(Library):
    package = _ENGINE
    movers = (
        "deepspeed.runtime.zero.param",
        "deepspeed.runtime.zero.partition",
        "deepspeed.runtime.zero.utils",
        "deepspeed.comm",
        "deepspeed.utils.nvtx",
    )
    driver = _Engine

    def adopt(self, modules: Sequence[nn.Module]) -> bool:
        found = [p for m in modules for p in m.parameters(recurse=False) if _is_partitioned(p)]
        for parameter in found:
            stored.declare(parameter, _Partitioned())
        return bool(found or self.whole_ops())

    def whole_ops(self) -> Sequence[WholeOp]:
        """Stage 3 may replace `linear` with an autograd function of its own."""
        if getattr(F.linear, "__name__", "") != "zero3_linear_wrap":
            return ()
        return [WholeOp(F, "linear", "linear", lambda *args, **kwargs: (*args, *kwargs.values()))]

    def unwrapped(self, model: nn.Module) -> nn.Module:
        is_engine = isinstance(model, sys.modules[_ENGINE].DeepSpeedEngine)
        return model.get_submodule("module") if is_engine else model

    def collective_in(self, module: nn.Module) -> str:
        sharded = any(map(_is_partitioned, module.parameters(recurse=False)))
        return "it is sharded by DeepSpeed" * sharded
