"""A Hugging Face model by name or folder, with whatever a probe of it needs.

Code that comes with a model is never run.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

_DEFAULT_IMAGE = 224
_MAX_PIXEL_VALUES = 2**28


class Pretrained(NamedTuple):
    model: torch.nn.Module
    #: A model of text has a tokenizer, and one of images has inputs.
    tokenizer: Any
    inputs: dict[str, torch.Tensor] | None
    notices: tuple[str, ...]


def load_pretrained(name: str, dtype: str, device: str, batch_size: int) -> Pretrained:
    _check_folder(name)
    try:
        torch.empty(0, device=device)
    except Exception as error:  # each device type raises its own class when it is missing
        raise ValueError(f"The device {device!r} can't be used: {_brief(error)}.") from error
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # transformers renamed the keyword, and the config's attribute with it, in 4.56.
        typed = {"dtype" if hasattr(config, "dtype") else "torch_dtype": dtype}
        model, report = _model_class(config).from_pretrained(
            name, config=config, trust_remote_code=False, output_loading_info=True, **typed
        )
    except Exception as error:  # the hub's client and each file reader raise their own classes
        raise ValueError(
            f"Could not load the model {name!r}: {_brief(error)}. Give a name such as "
            "distilbert/distilgpt2, or a folder written by save_pretrained()."
        ) from error
    model.to(device)
    notices = []
    if fresh := sorted(report["missing_keys"]):
        notices.append(f"{len(fresh)} weights, such as {fresh[0]}, were not saved and are random.")
    if model.main_input_name == "pixel_values":
        notices.append("The input is seeded random noise of unit scale, not a real image.")
        return Pretrained(model, None, {"pixel_values": _noise(model, batch_size)}, tuple(notices))
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} takes {model.main_input_name}, and the command can make only "
            "text and images. In Python, use Tracker(model, inputs=…).run.save_html(path)."
        )
    return Pretrained(model, _tokenizer(name), None, tuple(notices))


def _check_folder(name: str) -> None:
    path = Path(name)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise ValueError(f"{name} has no config.json. Write the model with save_pretrained().")
    elif path.is_file():
        raise ValueError(f"{name} is a file. Give the folder that save_pretrained() wrote.")
    elif os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"There is no model at {name}: no such folder.")


def _model_class(config: Any) -> Any:
    """The class that the model was saved from, so that it has its head and its loss."""
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return transformers.AutoModel


def _tokenizer(name: str) -> Any:
    fix = "Save one beside the model, with tokenizer.save_pretrained()."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(
            f"Could not load a tokenizer from {name}: {_brief(error)}. {fix}"
        ) from error
    # With no tokenizer files, transformers returns a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer. {fix}")
    return tokenizer


def _noise(model: Any, batch_size: int) -> torch.Tensor:
    size = getattr(model.config, "image_size", _DEFAULT_IMAGE)
    sides = (size, size) if isinstance(size, int) else size
    shape = torch.Size((batch_size, getattr(model.config, "num_channels", 3), *sides))
    if shape.numel() > _MAX_PIXEL_VALUES:
        raise ValueError(f"A batch of shape {list(shape)} is too large. Lower the batch size.")
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return noise.to(model.device, model.dtype)


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
