"""The findings on healthy pretrained models, probed and then trained for 20 steps."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
import transformers
from torch import nn

from scalewidget import Tracker
from scalewidget.batches import text_batch

STEPS, MOST_WARNINGS = 20, 2
TEXT_MODELS = {
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "distilbert/distilbert-base-uncased": transformers.AutoModelForMaskedLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
}
IMAGE_MODEL = "microsoft/resnet-50"


def text_model(name: str) -> tuple[nn.Module, Callable[[int], dict]]:
    """Each step gets two other rows of the bundled text."""
    model = TEXT_MODELS[name].from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = text_batch(model, tokenizer, batch_size=2 * STEPS + 2, seq_len=16).kwargs

    def batch(step: int) -> dict:
        at = slice(2 * step, 2 * step + 2)
        return {key: value[at] if torch.is_tensor(value) else value for key, value in rows.items()}

    return model, batch


def image_model(name: str) -> tuple[nn.Module, Callable[[int], dict]]:
    """The images are noise, with random labels."""
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    images, labels = torch.randn(STEPS + 1, 4, 3, 64, 64), torch.randint(1000, (STEPS + 1, 4))
    return model, lambda step: {"pixel_values": images[step], "labels": labels[step]}


def is_quiet(name: str) -> bool:
    torch.manual_seed(0)
    model, batch = text_model(name) if name in TEXT_MODELS else image_model(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    with Tracker(model, inputs=batch(0), every=5) as tracker:
        model.train()
        for step in range(1, STEPS + 1):
            model(**batch(step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    findings = tracker.run.findings()
    print(f"{name:<40}{len(findings)} findings", flush=True)
    for finding in findings:
        print(f"  {finding.severity} at step {finding.step}: {finding.message}")
    return len(findings) <= MOST_WARNINGS and all(f.severity != "error" for f in findings)


if __name__ == "__main__":
    quiet = [is_quiet(name) for name in sys.argv[1:] or (*TEXT_MODELS, IMAGE_MODEL)]
    sys.exit(not all(quiet))
