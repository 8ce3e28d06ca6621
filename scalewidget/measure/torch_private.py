"""Every use of torch's private API, each with its reason, so that an upgrade breaks here only."""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

#: Hides calls from function modes and from `__torch_function__`. That is all it takes to read a
#: tensor's metadata unseen, which never reaches the dispatcher. No public switch exists.
no_torch_function = torch._C.DisableTorchFunction
#: Undoes it, for a replay, which starts inside one of our handlers and must see every op.
with_torch_function = torch._C._EnableTorchFunction


class unobserved:
    """Hides torch calls from function modes and dispatch modes, on this thread.

    It also turns off `__torch_dispatch__`, so ops on wrapper subclasses need `subclass_ops`.
    """

    __slots__ = ("_dispatch", "_function")

    def __enter__(self) -> None:
        self._function = no_torch_function()
        self._function.__enter__()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._dispatch.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._dispatch.__exit__(*error)
        self._function.__exit__(*error)


@contextmanager
def _literal() -> Iterator[None]:
    # torch.autocast(enabled=False) covers one device type and can warn. Inside a torch.func
    # transform, even ops on plain tensors would return wrappers.
    with torch._C._DisableAutocast(), torch._C._DisableFuncTorch(), torch.no_grad():
        yield


@contextmanager
def plain_ops() -> Iterator[None]:
    """Runs ops on plain tensors as written: no modes, autograd, autocast or transforms."""
    with unobserved(), _literal():
        yield


@contextmanager
def subclass_ops() -> Iterator[None]:
    """Like `plain_ops` but slower: subclasses keep their own `__torch_dispatch__`."""
    with no_torch_function(), _disable_current_modes(), _python_dispatch(), _literal():
        yield


def _python_dispatch() -> AbstractContextManager[Any]:
    # Undoes an enclosing `unobserved`.
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False)


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass defines what ops on it mean, so that its storage may mean nothing."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def is_fake_tensor(tensor: Tensor) -> bool:
    """Fake tensors claim a real device, and only this tells them apart."""
    return bool(is_fake(tensor))


def is_transformed(tensor: Tensor) -> bool:
    """Whether this is a wrapper made by vmap, grad, jvp or functionalize. They pass for Tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(
        tensor
    )


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Autograd has all-zero tensors with no memory behind them."""
    return tensor._is_zerotensor()


def local_shard(tensor: Tensor) -> Tensor | None:
    """A DTensor's own part, else None. `to_local()` would add a node to the autograd graph."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is not None and isinstance(tensor, getattr(module, "DTensor", ())):
        return tensor._local_tensor  # type: ignore[attr-defined]
    return None


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_fully_sharded(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def norms_in_float64(tensors: list[Tensor]) -> Tensor:
    """L2 norms in one kernel launch. The public `get_total_norm` gives only their total."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))


def native_library_path() -> str:
    """torch's compiled module, through which the OpenMP runtime that it uses can be found."""
    return torch._C.__file__


# Modules. The public iterators build a name for everything, which is too slow for every step.


def members(module: nn.Module) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    """A module's own parameters and its children, with those it holds twice listed twice."""
    parameters = [(name, p) for name, p in module._parameters.items() if p is not None]
    return parameters, [(name, m) for name, m in module._modules.items() if m is not None]


def scan_modules(root: nn.Module) -> tuple[list[Any], list[object], bool]:
    """Every parameter slot, a value that changes whenever a name or a tie does, and whether
    `compile()` was called on any module."""
    modules: list[Any] = [root]
    slots: list[Any] = []
    shape: list[object] = []
    seen, compiled = {id(root), id(None)}, False
    for module in modules:
        compiled = compiled or module._compiled_call_impl is not None
        if parameters := module._parameters:
            shape += parameters.keys()
            slots += parameters.values()
        if children := module._modules:
            for name, child in children.items():
                shape += (name, key := id(child))
                if key not in seen:
                    seen.add(key)
                    modules.append(child)
    if shards := shards_behind(modules):
        slots = [shards.get(id(slot), slot) for slot in slots]
    shape += map(id, slots)
    return slots, shape, compiled


def shards_behind(modules: Iterable[Any]) -> dict[int, Tensor]:
    """FSDP's true parameters, by the id of the gathered copy that stands in while a module runs.

    Only they have the gradients, and the optimizer knows no others.
    """
    if "torch.distributed.fsdp" not in sys.modules or not in_process_group():
        return {}
    return {
        id(held._module_info.module._parameters[held._module_info.param_name]): held.sharded_param
        for module in filter(is_fully_sharded, modules)
        for group in module._get_fsdp_state()._fsdp_param_groups
        for held in group.fsdp_params
    }


def own_buffers(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """Assigning through the module would run the user's registration hooks."""
    return module._buffers


def forward_hook_tables(module: nn.Module) -> list[dict]:
    """Nothing public lists a module's hooks, or removes one without its handle."""
    return [table for name, table in vars(module).items() if name in _FORWARD_HOOK_TABLES]


_FORWARD_HOOK_TABLES = frozenset(
    {"_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"}
    | {"_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"}
)


# torch.compile.

#: The method that runs a module with its hooks. Dynamo puts no guard on it, so replacing it,
#: unlike `__call__`, causes no recompilation.
MODULE_CALL = "_call_impl"

_F = TypeVar("_F", bound=Callable[..., Any])


def module_call_changed() -> None:
    """Dynamo takes a slower route through modules unless it recognises `MODULE_CALL`."""
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if name in sys.modules:
            vars(sys.modules[name])["unpatched_nn_module_call_impl"] = nn.Module._call_impl


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper. Asking `isinstance` would import Dynamo."""
    return module.__dict__["_modules"]["_orig_mod"] if "dynamo_ctx" in module.__dict__ else module


def in_compiled_region() -> bool:
    """Whether Dynamo would compile the next frame. `is_compiling` is true only while it traces."""
    return eval_frame.get_eval_frame_callback() is not None


def never_compile(function: _F, recursive: bool = True) -> _F:
    """Keeps Dynamo from compiling a function's frames, and if `recursive` those that it calls.

    `torch.compiler.disable` imports Dynamo, which takes over a second, and adds a wrapper.
    """
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if recursive else action.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


# These run between Dynamo's own frames.
never_compile(uncompiled)
never_compile(in_compiled_region, recursive=False)


def eager(function: _F) -> _F:
    """As `never_compile`, and Dynamo won't inline it either: it must really run each time."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compile(function)


@contextmanager
def compilation_off(model: nn.Module) -> Iterator[None]:
    """Runs compiled modules as written. The caller restores the modules' attributes."""
    for module in model.modules():
        vars(module).pop("_compiled_call_impl", None)
        if (inner := uncompiled(module)) is not module:
            vars(module)["_call_impl"] = inner
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield


# The function mode stack. `with mode:` can only push and pop at the top.


def place_mode(mode: torch.overrides.TorchFunctionMode, present: bool) -> None:
    """Puts a mode at the bottom of this thread's stack, or takes it out from wherever it is."""
    size = torch._C._len_torch_function_stack()
    stack = [torch._C._pop_torch_function_stack() for _ in range(size)][::-1]
    stack = [other for other in stack if other is not mode]
    if present:  # the mode of `set_default_device`, which has `old_device`, insists on the bottom
        stack.insert(bool(stack) and hasattr(stack[0], "old_device"), mode)
    for other in stack:
        torch._C._push_on_torch_function_stack(other)


# Autograd.

#: The sequence number of the next autograd node, which ties each node to the op that made it.
next_sequence: Callable[[], int] = torch._C._autograd._get_sequence_nr


def in_backward() -> bool:
    """Whether autograd's engine is running this thread's code, whoever started it."""
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether gradients are off only because an `autograd.Function`, such as a re-entrant
    checkpoint, is running its forward: that turns forward-mode gradients off as well."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Whether vmap, jacrev or the like is running, where tensors can be neither read nor held."""
    return torch._C._are_functorch_transforms_active()


def sequence_of(node: Any) -> int:
    return node._sequence_nr()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that a view was made from, as autograd sees it."""
    return tensor._base


def version_of(tensor: Tensor) -> int | None:
    """Counts in-place writes. Inference tensors don't."""
    return None if tensor.is_inference() else tensor._version


def grad_fn_of(tensor: Tensor) -> Any:
    """None also for a view that autograd refuses to update after a write to its base."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """A storage's identity and size, or zeros. `data_ptr` would copy a copy-on-write tensor."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return 0, 0
    if is_transformed(tensor):
        return 0, 0
    storage = tensor.untyped_storage()
    return storage._cdata, storage.nbytes()


def output_shape(node: Any, output: int) -> tuple[int, ...] | None:
    """The shape of what a node's op returned, which autograd keeps to check gradients by."""
    try:
        return tuple(node._input_metadata[output].shape)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return None


def is_checkpoint(node: Any) -> bool:
    """A re-entrant checkpoint's node, torch's or a copy of it, holds the function to rerun."""
    return hasattr(node, "run_function")


class Unseen(enum.Enum):
    FREED = "freed by backward"
    PACKED = "held by a hook, such as a checkpoint's"


@functools.cache
def _saved_attributes(node_type: Any) -> list[tuple[str, str]]:
    names = dir(node_type)
    raw = [(n.removeprefix("_raw_saved_"), n) for n in names if n.startswith("_raw_saved_")]
    rest = [(n.removeprefix("_saved_"), n) for n in names if n.startswith("_saved_")]
    return sorted({**dict(rest), **dict(raw)}.items())


def saved_by(node: Any) -> Iterator[tuple[str, Any]]:
    """What a node saved, without unpacking it: that would make a checkpoint recompute."""
    for name, attribute in _saved_attributes(node.__class__):
        try:
            value = getattr(node, attribute)
        except RuntimeError:
            yield name, Unseen.FREED
            continue
        if not attribute.startswith("_raw"):
            yield name, value
            continue
        several = isinstance(value, tuple)
        for i, saved in enumerate(value if several else [value]):
            label = f"{name}[{i}]" if several else name
            if getattr(saved, "unpack_hook", True) is not None:
                yield label, Unseen.PACKED
            elif saved.data is not None:
                yield label, saved.data
            else:
                try:
                    saved.unpack()  # gives None for a tensor that was never needed
                except RuntimeError:
                    yield label, Unseen.FREED


@contextmanager
def accumulation_hooks_off(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Such a hook may step an optimizer, and its handle is not ours to remove."""
    tables = {id(t): t for leaf in leaves if (t := leaf._post_accumulate_grad_hooks)}
    before = [(table, dict(table)) for table in tables.values()]
    try:
        for table, _ in before:
            table.clear()
        yield
    finally:
        for table, hooks in before:
            table.update(hooks)


def current_scale(scaler: Any) -> Tensor | float:
    """A scaler's factor. The public `get_scale` waits for the device."""
    scale = getattr(scaler, "_scale", None)
    return scale if isinstance(scale, Tensor) else scaler.get_scale()
