"""Trains under each setting twice: untracked, asking DeepSpeed what happened, and tracked.

Run by `test_deepspeed.py`, under torchrun.
"""

import json
import logging
import os
import sys
from collections import Counter
from pathlib import Path

import torch
from torch import nn

from scalewidget import Tracker

STEPS, ACCUMULATE, CLIP, RATES = 4, 2, 0.1, (0.01, 0.02)
FLOAT16 = {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}
BFLOAT16 = {"bf16": {"enabled": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
#: By name: the ZeRO settings, the other settings, and how the job differs.
SETTINGS = {
    "0": ({"stage": 0}, {}, ""),
    "1": ({"stage": 1}, {}, ""),
    "2": ({"stage": 2}, {}, ""),
    "3": ({"stage": 3}, {}, ""),
    "0-fp16": ({"stage": 0}, {"fp16": {"enabled": True, "loss_scale": 1}}, ""),
    "0-bf16": ({"stage": 0}, BFLOAT16, ""),
    "1-bf16": ({"stage": 1}, BFLOAT16 | {"data_types": {"grad_accum_dtype": "fp32"}}, ""),
    "2-bf16": ({"stage": 2}, BFLOAT16, ""),
    "2-round-robin": ({"stage": 2, "round_robin_gradients": True}, {}, ""),
    "2-fp16": ({"stage": 2}, FLOAT16, ""),
    "3-fp16": ({"stage": 3}, FLOAT16, ""),
    "2-offload": ({"stage": 2} | OFFLOAD, {}, ""),
    "3-offload": ({"stage": 3} | OFFLOAD, {}, ""),
    "3-before": ({"stage": 3, "sub_group_size": 20}, {}, "attached before"),
    "3-init": ({"stage": 3}, {}, "zero.Init"),
    "2-direct": ({"stage": 2}, {}, "loss.backward"),
}


class Net(nn.Module):
    """Odd sizes, so that pieces are padded and weights are cut in two. One weight is frozen."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.ReLU(True))
        self.head = nn.Linear(7, 1)
        self.block[2].bias.requires_grad_(False)

    def forward(self, x):
        return self.head(self.block(x))


def fresh_net():
    torch.manual_seed(0)
    return Net()


def batch(step, micro_batch, rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + rank)
    return torch.randn(6, 5, generator=generator)


def loss_of(output):
    return (output.float() - 0.3).square().mean()


def groups_of(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [{"params": trained[:2], "lr": RATES[0]}, {"params": trained[2:], "lr": RATES[1]}]


def plain_gradient(model, parameter, step, ranks):
    (plain := fresh_net()).load_state_dict(model.state_dict())
    x = torch.cat([batch(step, at, rank) for at in range(ACCUMULATE) for rank in range(ranks)])
    loss_of(plain(x)).backward()
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return next(copied.grad for own, copied in pairs if own is parameter)


def count_collectives():
    counts = Counter()

    def counting(name, function):
        return lambda *args, **kwargs: (counts.update([name]), function(*args, **kwargs))[1]

    for name in dir(torch.distributed):
        if name.startswith(("all_", "broadcast", "reduce_scatter", "barrier")) or name == "reduce":
            setattr(torch.distributed, name, counting(name, getattr(torch.distributed, name)))
    return counts


def train(name, folder, collectives):
    """With no folder it is untracked. Gives what DeepSpeed says of each step."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

    zero, others, how = SETTINGS[name]
    config = others | {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_accumulation_steps": ACCUMULATE,
        "gradient_clipping": CLIP,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero
        | {"stage3_param_persistence_threshold": 0}
        | dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 1000),
    }
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=how == "zero.Init"):
        model = fresh_net()
    early = folder and how == "attached before"
    tracker = Tracker(model, every=2, log_dir=folder) if early else None
    optimizer = torch.optim.Adam(groups_of(model))
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if folder and not early:
        tracker = Tracker(engine, every=2, log_dir=folder)

    def whole(read):
        """Gathers, and so is left out of the count."""
        before = collectives.copy()
        found = {n: read(p) for n, p in model.named_parameters() if p.requires_grad}
        collectives.clear()
        collectives.update(before)
        return {n: t.flatten().tolist() for n, t in found.items()}

    def gradient(p):
        if "round_robin_gradients" in zero:  # with which DeepSpeed's own readers fail
            return plain_gradient(model, p, step, engine.world_size)
        return safe_get_full_grad(p) if zero["stage"] else p.grad

    def weight(p):
        has_master = zero["stage"] and "round_robin_gradients" not in zero
        return safe_get_full_fp32_param(p) if has_master else p

    collectives.clear()
    steps = []
    for step in range(1, STEPS + 1):
        said = {"losses": [], "scale": engine._get_optimizer_loss_scale() or 1}
        for micro_batch in range(ACCUMULATE):
            x = batch(step, micro_batch, engine.global_rank).to(engine.get_data_types()[0])
            loss = loss_of(engine(x))
            loss.backward() if how == "loss.backward" else engine.backward(loss)
            said["losses"].append(loss.item())
            if micro_batch == ACCUMULATE - 1 and not folder:
                said["gradients"], said["before"] = whole(gradient), whole(weight)
            engine.step()
        norm = engine.get_global_grad_norm()
        said |= {"norm": norm and float(norm), "skipped": not engine.was_step_applied()}
        steps.append(said | {"weights": whole(weight)})
    result = {"steps": steps, "collectives": dict(collectives)}
    if tracker:
        result["findings"] = [finding.message for finding in tracker.run.findings()]
        result["refusal"] = refusal(engine) if zero["stage"] else ""
        tracker.detach()
    engine.destroy()
    return result


def refusal(engine):
    try:
        Tracker(engine, inputs=batch(0, 0, 0))
    except ValueError as error:
        return str(error)


def train_into_a_fault(folder):
    """Goes on from step 100, for long enough to diagnose, until rank 1 is given a NaN."""
    import deepspeed

    model = fresh_net()
    config = {"train_micro_batch_size_per_gpu": 6, "zero_optimization": {"stage": 2}}
    config["zero_optimization"] |= {"reduce_bucket_size": 1000}
    optimizer = torch.optim.Adam(groups_of(model))
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.global_steps = 100  # as `load_checkpoint` sets it
    with Tracker(engine, every=5, log_dir=folder / "fault") as tracker:
        for step in range(101, 116):
            findings = [finding.message for finding in tracker.run.findings()]
            spoilt = (step, engine.global_rank) == (115, 1)
            output = engine(batch(step, 0, engine.global_rank))
            engine.backward(loss_of((output.abs() - 100 * spoilt).sqrt()))
            engine.step()
    return findings


def train_with_trainer(folder):
    """transformers' Trainer makes the engine itself, after the tracker has been attached."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 31, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(31, (32, 8))]
    same = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    zero = {"stage": 3, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    arguments = transformers.TrainingArguments(
        str(folder / "output"),
        max_steps=3,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        optim="adamw_torch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        deepspeed=dict.fromkeys(same, "auto") | {"zero_optimization": zero},
    )
    with Tracker(model, log_dir=folder / "trainer"):
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    assert trainer.is_deepspeed_enabled
    assert hasattr(model.lm_head.weight, "ds_tensor")
    return trainer.state.log_history[:3]


def main(folder, *names):
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    logging.getLogger("scalewidget").addHandler(logging.StreamHandler())
    logging.getLogger("scalewidget").setLevel(logging.DEBUG)
    # Or it would compile collectives of its own for shared memory. These go through gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It goes by the processor's instruction set, but torch can do float16 on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    collectives = count_collectives()
    deepspeed.init_distributed("gloo")
    folder, results = Path(folder), {}
    for name in names:
        if whole_job := {"trainer": train_with_trainer, "fault": train_into_a_fault}.get(name):
            results[name] = whole_job(folder)
        else:
            results[name] = [train(name, path, collectives) for path in (None, folder / name)]
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
