"""Two real ranks over gloo, against one process in float64 on the combined batch."""

import json
import shutil

import pytest
import torch

from scalewidget import Run

from . import job
from .launch import run_ranks
from .samples import series

WAYS = ["ddp", "fsdp", "hsdp-sharded", "hsdp-replicated", "sharded-later"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return run_ranks(job, 2, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def truth():
    """Values by (metric, name, step), and the last captured step's tensors by (id, direction)."""
    model, values, tensors, outputs = job.fresh_net().double(), {}, {}, []
    model.block.register_forward_hook(lambda _, __, output: outputs.append(output.detach()))
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    groups = {name: [p] for name, p in model.named_parameters()}
    groups |= {path: held for path, m in model.named_modules() if (held := list(m.parameters()))}

    def norms(read):
        return {
            n: torch.cat([read(p).flatten() for p in ps]).norm().item() for n, ps in groups.items()
        }

    def note(metric, found):
        values.update({(metric, name, step): value for name, value in found.items()})

    for step in range(1, job.STEPS + 1):
        optimizer.zero_grad()
        outputs.clear()
        loss = model(torch.cat([job.batch(step, i) for i in range(2)]).double()).square().mean()
        loss.backward()
        note("loss", {"": loss.item()})
        note("grad_norm_unclipped", norms(lambda p: p.grad))
        if step == 4:
            tensors["block.2:linear#0", "fwd"] = outputs[0]
            for name, p in model.named_parameters():
                tensors[name, "fwd"], tensors[name, "bwd"] = p.detach().clone(), p.grad.clone()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), job.CLIP) > job.CLIP
        note("grad_norm", norms(lambda p: p.grad))
        before = {p: p.detach().clone() for p in model.parameters()}
        optimizer.step()
        note("weight_norm", weights := norms(lambda p: p))
        if step in (1, 2, 4):
            moved = norms(lambda p, before=before: p - before[p])
            note("update_ratio", {name: moved[name] / weights[name] for name in moved})
            note("activation_rms", {"block": outputs[0].square().mean().sqrt().item()})
    return values, tensors


@pytest.mark.parametrize("way", WAYS)
def test_history_matches_one_process(folder, truth, way):
    run = Run.load(folder / way)
    table = run.history(metrics={metric for metric, _, _ in truth[0]})
    table = table[(table["metric"] != "activation_rms") | (table["name"] == "block")]
    found = {(row.metric, row.name, row.step): row.value for row in table.itertuples()}
    assert found == pytest.approx(truth[0], rel=1e-5)
    assert run._data.history.series("grad_norm")[1].tolist() == [*series(run, "grad_norm").values()]
    assert series(run, "system/batch_size")[1] == job.ROWS * job.MICRO_BATCHES
    assert run._data.notices == {}
    assert (run._data.info.name, run._data.info.parameters) == ("Net", 133)


@pytest.mark.parametrize("way", WAYS)
def test_tensors_match_one_process(folder, truth, way):
    run = Run.load(folder / way)
    assert run.captured_steps == [1, 2, 4]
    rows = run.scales(4).set_index(["id", "direction"])
    for key, tensor in truth[1].items():
        row = rows.loc[key]
        assert row["numel"] == tensor.numel(), key
        size = tensor.abs().numpy()
        expected = [(size**2).mean() ** 0.5, size.mean(), size.max()]
        assert [*row[["rms", "mean_abs", "abs_max"]]] == pytest.approx(expected, rel=1e-5), key
    assert rows.index.equals(
        Run.load(folder / "ddp").scales(4).set_index(["id", "direction"]).index
    )
    trace = run._trace(4)
    (linear,) = (node for node in trace.nodes if node.id == "block.2:linear#0")
    assert {trace.nodes[i].id for i in linear.producers} >= {"block.2.weight", "block.2.bias"}
    assert trace.modules["block"] == "Sequential"


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("every", [3, 100], ids=["captured", "between captures"])
def test_a_nan_is_reported_on_its_rank(folder, way, every):
    errors = [
        f for f in Run.load(folder / f"{way}-nan-{every}").findings() if f.severity == "error"
    ]
    assert [(f.step, f.rank) for f in errors] == [(3, 1)]


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("rank", [0, 1])
def test_no_collective_is_added_and_no_weight_changed(folder, way, rank):
    facts = json.loads((folder / f"facts-{rank}.json").read_text())
    assert facts[f"{way} tracked"] == facts[f"{way} untracked"]
    assert facts[f"{way} tracked"][0] >= job.STEPS
    assert "collective" in facts[f"{way} probe"]


def test_ranks_restart_together_and_capture_by_step_number(folder):
    run = Run.load(folder / "restarted")
    assert (run.steps, run.captured_steps) == (list(range(1, 11)), [1, 6])
    assert series(run, "rank") == {5: 0.5, 10: 0.5}
    assert (run._data.restarts, list(run._data.notices)) == ([5], ["continued"])


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_missing_rank_is_shown_as_missing(folder, truth, way, tmp_path):
    shutil.copytree(folder / way, tmp_path / "run", ignore=shutil.ignore_patterns("rank-0*"))
    run = Run.load(tmp_path / "run")
    assert "rank 0 wrote nothing" in run._data.notices["missing"]
    assert "Missing from this captured step: rank 0." in run._trace(4).notices
    note = run.scales(4).set_index("id")["note"]["embed.weight"].iloc[0]
    if way == "ddp":
        assert series(run, "weight_norm")[5] == pytest.approx(truth[0]["weight_norm", "", 5])
    else:
        assert (series(run, "weight_norm"), note) == ({}, "Covers only 1 of its 2 shards.")
