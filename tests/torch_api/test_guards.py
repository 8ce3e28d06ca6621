"""A torch that lacks a private name costs only what needs that name, and the user is told."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from scalewidget import Tracker
from scalewidget.torch_api import autograd, distributed, features, tensors

NO_OPS, NO_PROBE = "ops and activations are not recorded", "there is no probe"


@pytest.fixture(scope="module")
def results():
    command = [sys.executable, "-m", "tests.torch_api.hiding"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.fixture(scope="module")
def tracked(results):
    assert len(results) > 35
    return {name: result for name, result in results.items() if name != "untracked"}


def test_training_is_undisturbed_and_its_norms_are_true(results, tracked):
    truth = results["untracked"]["truth"]
    for name, result in tracked.items():
        assert result["state"] == results["untracked"]["state"], name
        assert "Tracking stopped" not in result["notices"], name
        assert result["grad_norm"] == pytest.approx(truth["grad_norm"], rel=1e-6), name
        assert result["loss"] == pytest.approx(truth["loss"], rel=1e-6), name


def test_rows_are_the_same_unless_a_notice_says_what_is_lost(tracked):
    whole = tracked[""]
    parameters = {row: rms for row, rms in whole["rows"].items() if re.search("weight|bias", row)}
    assert whole["notices"] == ""
    assert whole["probe"]
    assert "attention:softmax#0 bwd" in whole["rows"]
    assert "first.weight bwd" in parameters
    for name, result in tracked.items():
        rows = parameters if NO_OPS in result["notices"] else whole["rows"]
        probe = {} if NO_PROBE in result["notices"] else whole["probe"]
        assert result["rows"] == pytest.approx(rows, rel=1e-6), name
        assert result["probe"] == pytest.approx(probe, rel=1e-6), name


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("torch._C._pop_torch_function_stack", NO_OPS),
        ("torch._C._EnableTorchFunction", NO_PROBE),
        ("torch.nn.Module._buffers", NO_PROBE),
        ("torch.nn.Module._call_impl", "compiled again"),
        ("torch._C._are_functorch_transforms_active", "vmap"),
    ],
)
def test_the_notice_names_the_version_the_name_and_the_loss(tracked, name, lost):
    notice = tracked[name]["notices"]
    assert notice.startswith(f"This torch ({torch.__version__}) has no {name}, so ")
    assert lost in notice
    assert (NO_OPS in notice) == (lost == NO_OPS)


def test_a_name_with_a_public_stand_in_costs_nothing(tracked):
    for name in ("_C._current_graph_task_id", "_C._set_grad_enabled", "nn.Module._parameters"):
        assert tracked[f"torch.{name}"]["notices"] == ""


def test_a_name_that_is_missed_during_training_is_told_once(monkeypatch):
    monkeypatch.setattr(features, "_missing", {})
    tracker = Tracker(_model := torch.nn.Linear(2, 2))
    assert features.need("no_such_name", features.Loss.PIPELINE, "instead") == "instead"
    with pytest.warns(RuntimeWarning, match="has no torch.no_such_name, so a pipeline") as told:
        tracker.run.history(), tracker.detach()
    assert list(tracker.run._data.notices.values()) == [str(each.message) for each in told]


def test_addresses_without_const_data_ptr():
    x = torch.ones(6, dtype=torch.float64)
    for tensor in (x, x[2:], x[6:], torch.ones(3, device="meta")[1:]):
        expected = 0 if tensor.is_meta else tensor.data_ptr()
        assert tensors._address_in_storage(tensor) == expected
    shared = torch._lazy_clone(x)
    assert tensors._address_in_storage(shared[1:]) == tensors._address_in_storage(x) + 8
    assert torch._C._is_cow_tensor(shared)


def test_norms_without_the_foreach_kernel(monkeypatch):
    monkeypatch.setattr(tensors, "_foreach_norm", None)
    found = tensors.norms_in_float64([torch.full((4,), 2.0**100), torch.tensor([[3.0], [4.0]])])
    assert found.tolist() == [2.0**101, 5]


def test_saved_tensors_that_torch_does_not_show_are_not_unpacked(monkeypatch):
    monkeypatch.setattr(autograd, "_shows_saved", False)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: pytest.fail("unpacked")):
        y = torch.ones(2, requires_grad=True).exp()
    assert list(autograd.saved_by(y.grad_fn)) == [("result", autograd.Unseen.HIDDEN)]


def test_each_layout_of_fsdps_state(monkeypatch):
    layer, shard = torch.nn.Linear(2, 2), torch.ones(1)
    place = SimpleNamespace(module=layer, param_name="bias")
    group = SimpleNamespace(fsdp_params=[SimpleNamespace(_module_info=place, sharded_param=shard)])
    monkeypatch.setitem(sys.modules, "torch.distributed.fsdp", SimpleNamespace(FSDPModule=object))
    monkeypatch.setattr(distributed, "in_process_group", lambda: True)
    monkeypatch.setattr(features, "_missing", {})

    def shards(**state):
        module = SimpleNamespace(_get_fsdp_state=lambda: SimpleNamespace(**state))
        return distributed.shards_behind([module])

    assert shards(_fsdp_param_groups=[group]) == {id(layer.bias): shard}
    assert shards(_fsdp_param_group=group) == {id(layer.bias): shard}
    assert shards(_fsdp_param_group=None) == {}
    assert features.notices() == []
    assert shards(renamed=[group]) == {}
    assert "FSDP has gathered" in features.notices()[0]
