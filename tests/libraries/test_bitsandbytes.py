"""Real bitsandbytes layers, against plain ones that hold the values which they stand for."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from scalewidget import Run, Tracker

from ..capture.truth import (
    Fn,
    assert_identical,
    assert_row,
    close,
    expected,
    norm,
    rows_of,
    series,
    state_of,
    train,
)

pytestmark = pytest.mark.heavy
KINDS = {
    "nf4": {"quant_type": "nf4", "compress_statistics": False},
    "nf4, twice quantised": {"quant_type": "nf4", "compress_statistics": True},
    "fp4": {"quant_type": "fp4"},
    "nf4, stored as bfloat16": {"quant_type": "nf4", "quant_storage": torch.bfloat16},
    "int8": {"has_fp16_weights": False},
    "int8, with outliers": {"has_fp16_weights": False, "threshold": 0.5},
}


@pytest.fixture(scope="module")
def bnb():
    return importlib.import_module("bitsandbytes")


def _model(bnb, kind, quantise=True):
    torch.manual_seed(0)
    layer = bnb.nn.Linear8bitLt if "int8" in kind else bnb.nn.Linear4bit
    model = nn.Sequential(nn.Linear(8, 64), layer(64, 32, **KINDS[kind]), nn.Linear(32, 4))
    return model.to("cpu") if quantise else model


def _values(layer):
    """The weight as the layer itself computes with it, read off by an identity matrix."""
    layer = copy.deepcopy(layer)
    layer.bias = None
    return layer(torch.eye(64, requires_grad=True)).detach().T


@pytest.mark.parametrize("kind", KINDS)
def test_packed_weights_are_measured_as_their_values(bnb, kind):
    model, x = _model(bnb, kind), torch.randn(6, 8)
    weight = _values(model[1])
    run = Tracker(model, inputs=x, every=2).run
    assert model[1].weight.dtype != torch.float32
    info = run._data.info
    assert (info.parameters, info.dtypes[0]) == (9 * 64 + 65 * 32 + 33 * 4, kind[:4].strip(","))
    assert info.trainable == info.parameters - 64 * 32

    outputs = []
    model[1].register_forward_hook(lambda _, __, y: (y.retain_grad(), outputs.append(y))[1])
    train(model, 4)
    rel = 1e-3 if "int8" in kind else 1e-5  # its product passes through float16
    assert series(run, "weight_norm", "1.weight") == pytest.approx(
        dict.fromkeys(range(5), norm([weight])), rel=rel
    )
    for step in (0, 1, 4):
        row = rows_of(run, step).loc["1.weight", "fwd"]
        assert (tuple(row["shape"]), row.numel) == ((32, 64), 32 * 64)
        for name in ("min", "max", "mean_abs", "std"):
            assert row[name] == pytest.approx(expected(weight)[name], rel=rel)

    trace, op = run._trace(4), f"1:matmul_{8 if 'int8' in kind else 4}bit#0"
    inside = {node.id: node for node in trace.nodes if node.module == "1" and not node.view}
    assert inside.keys() - {"1.weight", "1.bias"} == {op}
    assert "1.weight" in {trace.nodes[i].id for i in inside[op].producers}
    assert_row(rows_of(run, 4), op, "fwd", outputs[-1])
    assert_row(rows_of(run, 4), op, "bwd", outputs[-1].grad)
    assert not run.findings()
    assert not run._data.notices


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_bit_identical(bnb, kind):
    def trained(tracked):
        model, functions = _model(bnb, kind), (bnb.matmul, bnb.matmul_4bit)
        tracker = tracked and Tracker(model, inputs=torch.ones(6, 8), every=2)
        losses = train(model, 3)
        assert (bnb.matmul, bnb.matmul_4bit) == functions
        assert not tracked or series(tracker.run, "loss")[3] == pytest.approx(losses[2])
        return losses, state_of(model)

    assert_identical(trained(True), trained(False))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_weights_are_followed_as_they_are_quantised_and_loaded(bnb, kind):
    model = _model(bnb, kind, quantise=False)
    plain = norm([model[1].weight])
    run = Tracker(model, every=1).run
    train(model.to("cpu"), 1)
    first = norm([_values(model[1])])
    assert first == pytest.approx(plain, rel=0.05)
    with torch.no_grad():
        model[1].weight.copy_(model[1].weight.data // 2)
    train(model, 1)
    want = {1: first, 2: norm([_values(model[1])])}
    assert series(run, "weight_norm", "1.weight") == pytest.approx(want, rel=1e-3)


def test_a_frozen_weight_is_decoded_once_for_all_its_norms(bnb, monkeypatch):
    model, calls, decode = _model(bnb, "nf4"), [], bnb.functional.dequantize_4bit
    model[0].requires_grad_(False)  # or backward decodes it too
    run = Tracker(model, every=100).run
    train(model, 1)
    monkeypatch.setattr(bnb.functional, "dequantize_4bit", lambda *a: calls.append(1) or decode(*a))
    train(model, 3)
    assert len(series(run, "weight_norm", "1.weight")) == 4
    assert not calls


@pytest.mark.parametrize("kind", ["nf4", "nf4, twice quantised"])
def test_the_layout_for_avx512_is_decoded_too(bnb, kind):
    model = _model(bnb, kind)
    values, weight = _values(model[1]), model[1].weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    tracker = Tracker(model)
    tracker.step()
    assert series(tracker.run, "weight_norm", "1.weight")[1] == pytest.approx(norm([values]), 1e-2)
    assert weight.quant_state.packing_format_for_cpu


def test_a_checkpoint_gives_the_same_gradients(bnb):
    def forward(self, x):
        hidden = self.layers[0](x)
        run = self.layers[1]
        return self.layers[2](checkpoint(run, hidden, use_reentrant=True) if saves else run(hidden))

    rows = []
    for saves in (False, True):  # noqa: B007
        model = Fn(forward, layers=_model(bnb, "nf4"))
        run = Tracker(model).run
        train(model, 1)
        rows.append(rows_of(run).loc["layers.1:matmul_4bit#0", "bwd"].rms)
    assert rows[1] == pytest.approx(rows[0])


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_under_the_trainer(bnb, bits, tmp_path):
    import peft
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    (plain := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    quantisation = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=quantisation, device_map="cpu"
    )
    model = peft.get_peft_model(
        peft.prepare_model_for_kbit_training(model), peft.LoraConfig(r=2, target_modules=["q_proj"])
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (12, 8))]
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=3,
        logging_steps=1,
        per_device_train_batch_size=4,
        optim="adamw_torch",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    run = Tracker(model).run
    (trainer := transformers.Trainer(model, arguments, train_dataset=rows)).train()

    logged = trainer.state.log_history[:3]
    assert series(run, "loss") == close([row["loss"] for row in logged])
    assert series(run, "grad_norm_unclipped") == close([row["grad_norm"] for row in logged])
    info = run._data.info
    assert (info.trainable, info.parameters) == model.get_nb_trainable_parameters()
    assert info.parameters - info.trainable == plain.num_parameters()
    name = "model.layers.0.mlp.up_proj"
    rows = rows_of(run, 1)
    rms = plain.get_submodule(name).weight.square().mean().sqrt().item()
    assert rows.loc[f"base_model.model.{name}.weight", "fwd"].rms == pytest.approx(rms, rel=0.05)
    assert rows.loc[f"base_model.model.{name}:matmul_{bits}bit#0", "bwd"].numel == 4 * 8 * 64
    assert not run.findings()


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_bad_step_is_replayed_and_stored(bnb, kind, tmp_path):
    model = Fn(lambda self, x: self.layers(x).abs().sub(shift).sqrt(), layers=_model(bnb, kind))
    with Tracker(model, every=100, log_dir=tmp_path) as tracker:
        for shift in (0, 100):  # noqa: B007
            train(model, 1)
    run = tracker.run
    assert run._data.incidents[2].outcome == "replayed"
    assert run.findings()[0].id == ":sqrt#0"
    assert rows_of(Run.load(tmp_path), 2).loc["layers.1.weight", "fwd"]["dtype"] == kind
