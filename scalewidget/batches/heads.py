"""What a Hugging Face model's class and config say about the batch it needs."""

from enum import Enum
from typing import Any

import torch

from .wrappers import describe_forward


class Head(Enum):
    CAUSAL = "causal"
    MASKED = "masked"
    SEQ2SEQ = "encoder-decoder"
    SEQUENCE = "sequence classification"
    TOKEN = "token classification"
    SPAN = "question answering"
    CHOICE = "multiple choice"
    NONE = "headless"


# The head is told from a part of the class's name, which is how transformers picks a loss too.
_NAMED_HEADS = {
    "ForSequenceClassification": Head.SEQUENCE,
    "ForNextSentencePrediction": Head.SEQUENCE,
    "ForTokenClassification": Head.TOKEN,
    "ForQuestionAnswering": Head.SPAN,
    "ForMultipleChoice": Head.CHOICE,
    "ForMaskedLM": Head.MASKED,
    "WithLMHeadModel": Head.MASKED,
    "ElectraForPreTraining": Head.TOKEN,
    "FunnelForPreTraining": Head.TOKEN,
    "ForPreTraining": Head.MASKED,
    "ForCausalLM": Head.CAUSAL,
}
_LIMITS = (
    "max_position_embeddings",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
    "max_seq_len",
)


def head_of(core: Any) -> Head:
    for cls in type(core).__mro__:
        for part, head in _NAMED_HEADS.items():
            if part in cls.__name__:
                return head
    names = describe_forward(core).names
    if "labels" not in names:
        return Head.NONE
    if "decoder_input_ids" in names:
        return Head.SEQ2SEQ
    has_lm_head = core.can_generate() or core.get_output_embeddings() is not None
    return Head.CAUSAL if has_lm_head else Head.NONE


def shifts_labels(core: Any) -> bool:
    """Whether a causal model shifts its labels by one token itself, to predict the next token.

    Nearly all do. The stand-alone decoders of encoder-decoder families (BartForCausalLM, …) don't,
    and nothing declares it, so we look at the names that transformers' own `forward` uses.
    """
    own = next(cls for cls in type(core).__mro__ if cls.__module__.startswith("transformers."))
    code = describe_forward(core).code
    if code is None or type(core).forward is not vars(own).get("forward"):
        return True
    names = " ".join(code.co_names + code.co_varnames)
    scores_here = "CrossEntropyLoss" in names or "_compute_loss" in names
    return not scores_here or "shift" in names or "loss_function" in names


def token_embedding(core: Any) -> torch.nn.Embedding | None:
    try:
        found = core.get_input_embeddings()
    except NotImplementedError:
        return None
    # PEFT wraps an embedding that it adapts, so the nn.Embedding may be a submodule.
    tables = found.modules() if isinstance(found, torch.nn.Module) else ()
    return next((m for m in tables if isinstance(m, torch.nn.Embedding)), None)


def position_limit(core: Any) -> int | None:
    config = core.config
    parts = [getattr(config, name, None) for name in ("text_config", "encoder", "decoder")]
    limits = [getattr(part, name, None) for part in (config, *parts) for name in _LIMITS]
    for name, module in core.named_modules():
        # RoBERTa's family counts positions from just after the padding index.
        skipped = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and skipped is not None:
            limits.append(module.weight.shape[0] - skipped - 1)
    return min((n for n in limits if isinstance(n, int) and n > 0), default=None)
