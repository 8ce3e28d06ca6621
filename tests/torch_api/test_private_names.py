"""torch's private names stay in torch_api/, where each is looked up through a guard."""

import ast
from pathlib import Path

import pytest
import torch

import scalewidget

PACKAGE = Path(scalewidget.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def members():
    """The private attributes of the objects that torch hands to us."""
    weight = torch.nn.Parameter(torch.ones(1))
    samples = (weight, weight.exp().grad_fn, weight.untyped_storage(), torch.nn.Module())
    samples += (torch.optim.Optimizer, torch.amp.GradScaler("cpu"))
    found = {name for sample in samples for name in dir(sample) if is_private(name)}
    return found | {"_orig_mod", "_local_tensor", "_get_fsdp_state", "_is_replica"}


def offences(source, attributes):
    """Private names that are reached through torch's modules, and uses of the `attributes`."""
    nodes, from_torch = list(ast.walk(ast.parse(source))), {"torch"}
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
            if path[0] == "torch" and not getattr(node, "level", 0):
                from_torch.add(alias.asname or alias.name)
                yield from filter(is_private, path)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.split(".")[0] in from_torch or (node.attr in attributes and owner != "self"):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in attributes:
            yield node.value


def test_only_torch_api_uses_private_names():
    attributes, found = members(), {}
    for file in PACKAGE.rglob("*.py"):
        inside = file.is_relative_to(PACKAGE / "torch_api")
        if names := set(offences(file.read_text(encoding="utf-8"), () if inside else attributes)):
            found[str(file.relative_to(PACKAGE))] = names
    assert not found, "Use these in torch_api/, through `find` or `need` of its features.py."


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.overrides import _pop_mode",
        "torch._C.anything()",
        "from torch import nn as layers; layers.modules._anything",
        "tensor._version",
        "getattr(module, '_forward_hooks')",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert list(offences(source, members()))
