"""Measuring leaves no trace on the tensor, on torch, or on whoever else is watching."""

import gc
import random
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from scalewidget.measure import WeightCopies, describe, is_measurable, unobserved

from .truth import as_float64, assert_stats, close_to, true_norm

pytestmark = pytest.mark.filterwarnings("error")


class Functions(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Ops(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def samples():
    x = torch.randn(30, 20, requires_grad=True) * 2
    return [x, x[:, 1:], x.bfloat16(), x.to_sparse(), x.sum(), x.sum().half()]


def use_everything(meter, tensors):
    copies = WeightCopies(meter)
    copies.take(tensors)
    pending = [meter.stats(tensor) for tensor in tensors]
    pending += [meter.norms(tensors), copies.distances(tensors), meter.scalar(tensors[-1])]
    assert all(is_measurable(tensor) and describe(tensor) for tensor in tensors)
    return pending


@pytest.mark.parametrize("mode", [Functions, Ops])
def test_modes_see_nothing(measure, mode):
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    tensors, seen = [jagged, *samples()], []
    with mode(seen):
        use_everything(measure.meter, tensors)
        measure.meter.resolve()
        with unobserved(), unobserved():
            tensors[1].neg()
        assert seen == []
        tensors[1].neg()
    assert len(seen) == 1


def test_unobserved_ends_with_an_error():
    seen = []
    with Functions(seen), Ops(seen):
        with pytest.raises(KeyboardInterrupt), unobserved():
            raise KeyboardInterrupt
        torch.ones(1)
    assert len(seen) == 2


def refuse(tensor):
    raise AssertionError("a tensor was saved for backward")


@pytest.mark.parametrize(
    "context",
    [
        nullcontext,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: torch.autograd.graph.saved_tensors_hooks(refuse, refuse),
    ],
)
def test_any_context_gives_the_same_and_keeps_its_state(measure, context):
    tensors = samples()

    def state():
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return modes, torch.get_rng_state().tolist(), random.getstate(), tensors[0]._version

    with context():
        before = state()
        pending = use_everything(measure.meter, tensors)
        assert state() == before
    for tensor, result in zip(tensors, pending, strict=False):
        assert_stats(measure.value(result), as_float64(tensor.to_dense()))


def test_an_inference_tensor_outside_inference_mode(measure):
    with torch.inference_mode():
        x = torch.randn(9, 9)
    assert_stats(measure.stats(x[:, 1:]), as_float64(x[:, 1:]))


def test_values_are_unchanged_and_storage_stays_resizable(measure):
    x = torch.tensor([1.5, torch.nan, -torch.inf, 0.0])
    before = x.view(torch.int32).tolist()
    use_everything(measure.meter, [x, x[::2], x[0]])
    measure.meter.resolve()
    assert x.view(torch.int32).tolist() == before
    assert x.untyped_storage().resizable()


def test_a_copy_on_write_tensor_stays_shared(measure):
    x = torch._lazy_clone(torch.ones(100))
    use_everything(measure.meter, [x, x[0]])
    assert torch._C._is_cow_tensor(x)


def test_nothing_is_kept_alive_while_results_are_pending(measure):
    x = torch.randn(100)
    tensor, storage = weakref.ref(x), StorageWeakRef(x.untyped_storage())
    expected = true_norm(as_float64(x))
    gc.disable()
    try:
        pending = use_everything(measure.meter, [x, x[::2], x[0]])
        del x
        assert tensor() is None
        assert storage.expired()
    finally:
        gc.enable()
    assert measure.value(pending[3])[0] == close_to(expected)


def test_threads_share_a_meter(measure):
    results = []

    def work(value):
        for _ in range(50):
            results.append((value, measure.meter.stats(torch.full((5000,), value))))
            measure.meter.resolve()

    threads = [threading.Thread(target=work, args=(float(i),)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 200
    assert all(pending.value.mean == value for value, pending in results)
