"""All that patches torch or uses its private API, each use with its reason.

An upgrade of torch should break this package and no other. Every private name is looked up through
`features.py`, which says what to use, and what is lost, where a torch lacks it.
"""

import torch

#: The oldest torch that is tested. pyproject.toml has the same floor, but `--no-deps` ignores it.
OLDEST_TORCH = "2.6"

if torch.__version__ < f"{OLDEST_TORCH}.0.dev0":  # torch's version compares as a version
    raise ImportError(
        f"scalewidget needs torch {OLDEST_TORCH} or later, but {torch.__version__} is installed."
    ) from None
