"""Real DeepSpeed on one rank and on two, against what it says itself of an untracked twin."""

import json

import numpy as np
import pytest
import torch

from scalewidget import Run

from ..capture.truth import assert_row, close, rows_of, series
from ..runs.launch import run_ranks
from . import deepspeed_job as job

pytestmark = pytest.mark.heavy
ON_ONE_RANK = ["1", "2", "3", "2-fp16", "3-init"]
CASES = [(2, name) for name in job.SETTINGS] + [(1, name) for name in ON_ONE_RANK]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {}
    for ranks, names in {1: ON_ONE_RANK, 2: [*job.SETTINGS, "fault", "trainer"]}.items():
        found[ranks] = tmp_path_factory.mktemp("deepspeed")
        run_ranks(job, ranks, found[ranks], *names, timeout=900)
    return found


class Case:
    def __init__(self, folder, ranks, name):
        self.name, self.ranks, self.run = name, ranks, Run.load(folder / name)
        by_rank = [json.loads((folder / f"{r}.json").read_text())[name] for r in range(ranks)]
        self.twins, self.tracked = zip(*by_rank, strict=True)
        self.steps = dict(enumerate(self.twins[0]["steps"], 1))
        self.applied = {step: said for step, said in self.steps.items() if not said["skipped"]}
        self.half = "16" in name

    def unclipped(self, step):
        said = self.steps[step]
        return {name: np.array(g) / said["scale"] for name, g in said["gradients"].items()}

    def assert_norms(self, metric, step, tensors, rel=1e-5):
        for name, values in tensors.items():
            got = series(self.run, metric, name)[step]
            assert got == pytest.approx(np.linalg.norm(values), rel=rel), (metric, name, step)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[1]} on {case[0]}")
def case(request, folders):
    return Case(folders[request.param[0]], *request.param)


def test_training_is_bit_identical_with_no_collective_of_ours(case):
    for twin, tracked in zip(case.twins, case.tracked, strict=True):
        for said, again in zip(twin["steps"], tracked["steps"], strict=True):
            assert again == {key: said[key] for key in again}
        assert tracked["collectives"] == twin["collectives"]
        assert twin["collectives"] or case.ranks == 1


def test_loss_is_the_mean_over_micro_batches_and_ranks(case):
    losses = np.array([[said["losses"] for said in twin["steps"]] for twin in case.twins])
    assert series(case.run, "loss") == close(losses.mean((0, 2)))
    assert series(case.run, "system/batch_size")[2] == 6 * job.ACCUMULATE * case.ranks


def test_gradient_norms_are_deepspeeds(case):
    unclipped, clipped = (series(case.run, m) for m in ("grad_norm_unclipped", "grad_norm"))
    assert clipped.keys() == case.applied.keys() != set()
    for step, said in case.applied.items():
        gradients = case.unclipped(step)
        total = np.linalg.norm(np.concatenate(list(gradients.values())))
        assert total > job.CLIP
        assert unclipped[step] == pytest.approx(total, rel=1e-5)
        if case.name != "0":  # where it keeps no norm
            assert unclipped[step] == pytest.approx(said["norm"], rel=1e-5)
        assert clipped[step] == pytest.approx(job.CLIP, rel=1e-4)
        case.assert_norms("grad_norm_unclipped", step, gradients)
        used = {name: g * job.CLIP / total for name, g in gradients.items()}
        case.assert_norms("grad_norm", step, used, rel=1e-4)


def test_weights_and_updates_are_the_master_copies(case):
    rel = 1e-2 if case.name in ("0-fp16", "0-bf16") else 1e-5  # the twin gave its 16-bit weights
    for step, said in case.steps.items():
        case.assert_norms("weight_norm", step, said["weights"], rel)
    assert series(case.run, "weight_norm", "block.2.bias").keys() == case.steps.keys()
    assert series(case.run, "lr", "head.weight") == close([job.RATES[1]] * job.STEPS)
    said = case.applied[4]
    for name, after in said["weights"].items() if rel < 1e-2 else ():
        ratio = np.linalg.norm(np.subtract(after, said["before"][name])) / np.linalg.norm(after)
        assert series(case.run, "update_ratio", name)[4] == pytest.approx(ratio, rel=1e-4)


def test_overflows_are_skipped_steps_and_no_findings(case):
    if "fp16" in case.name:
        assert case.steps[1]["skipped"] or case.name == "0-fp16"
        assert series(case.run, "skipped") == {s: d["skipped"] for s, d in case.steps.items()}
        assert series(case.run, "loss_scale") == {s: d["scale"] for s, d in case.steps.items()}
    else:
        assert series(case.run, "loss_scale") == {}
    assert not case.run.findings()
    assert not any(tracked["findings"] for tracked in case.tracked)
    assert not case.run._data.notices


def test_rows_are_those_of_the_plain_model(case):
    rows, model = rows_of(case.run, 4), job.fresh_net()
    assert case.run._data.info.parameters == sum(p.numel() for p in model.parameters())
    layers = ["block.0:linear#0", "block.1:tanh#0", "block.2:linear#0", "block.3:relu#0"]
    nodes = [node for node in case.run._trace(4).nodes if node.module.startswith(("block", "head"))]
    assert [node.id for node in nodes if node.kind != "parameter"] == [*layers, "head:linear#0"]
    for name, parameter in model.named_parameters():
        assert tuple(rows.loc[name, "fwd"]["shape"]) == parameter.shape
        assert rows.loc[name, "fwd"].numel == parameter.numel()
    for name, gradient in case.unclipped(4).items():
        assert_row(rows, name, "bwd", torch.tensor(gradient), exact=False)
    for name, values in case.steps[4]["before"].items():
        model.get_parameter(name).data.view(-1).copy_(torch.tensor(values))
    if case.name == "3-init":  # which starts the frozen weight otherwise
        layers = layers[:2]
    model.double().block[3].inplace = False
    seen = {id_: [] for id_ in layers}
    for at in np.ndindex(job.ACCUMULATE, case.ranks):
        x = job.batch(4, *at).double()
        for id_, layer in zip([*layers, "", ""], model.block, strict=False):
            (x := layer(x)).retain_grad()
            seen.get(id_, []).append(x)
        (job.loss_of(model.head(x)) / job.ACCUMULATE).backward()
    for id_, values in seen.items():
        for direction, tensors in {"fwd": values, "bwd": [v.grad for v in values]}.items():
            if case.half:
                rms = torch.cat(tensors).square().mean().sqrt().item()
                assert rows.loc[id_, direction].rms == pytest.approx(rms, rel=0.05)
            elif direction == "fwd" or case.name != "3-init":
                assert_row(rows, id_, direction, *tensors, exact=False)


def test_a_probe_is_refused_where_it_could_start_a_collective(case):
    if not case.name.startswith("0"):
        assert "sharded by DeepSpeed" in case.tracked[0]["refusal"]


def test_the_trainer_logs_what_we_chart(folders):
    run = Run.load(folders[2] / "trainer")
    logged = json.loads((folders[2] / "0.json").read_text())["trainer"]
    assert series(run, "loss") == close([row["loss"] for row in logged])
    assert series(run, "grad_norm_unclipped") == close([row["grad_norm"] for row in logged])
    assert series(run, "lr") == close([row["learning_rate"] for row in logged])
    rows = rows_of(run, 1)
    assert rows.loc["transformer.h.0.mlp.c_fc:addmm#0", "bwd"].numel == 2 * 2 * 2 * 8 * 32
    assert rows.loc["transformer.wte.weight", "bwd"].numel == 31 * 8
    assert not run.findings()


def test_a_resumed_job_has_no_findings_until_one_rank_goes_wrong(folders):
    for rank in range(2):  # each holds nothing at all of some weights
        assert json.loads((folders[2] / f"{rank}.json").read_text())["fault"] == []
    run = Run.load(folders[2] / "fault")
    assert list(series(run, "loss")) == list(range(101, 116))
    [finding] = run.findings()
    assert (finding.step, finding.rank, finding.op) == (115, 1, "sqrt")
