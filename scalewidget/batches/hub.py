"""Hub datasets and dataset folders, streamed through the `datasets` library."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .columns import NoTextColumn, texts_of

# The hub no longer serves datasets under their old, ownerless names.
_RENAMED = {"wikitext": "Salesforce/wikitext"}


def pick_split(dataset: Any, preferred: Sequence[str]) -> Any:
    if not isinstance(dataset, Mapping):
        return dataset
    return next((dataset[name] for name in (*preferred, *dataset) if name in dataset), ())


def read_dataset(location: str, part: str | None, splits: Sequence[str]) -> Iterator[str]:
    """`part` is a configuration where the dataset can have those, else the text's column."""
    import datasets

    folder = Path(location)
    saved = (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()
    has_configs = not folder.is_dir() or (not saved and (folder / "README.md").is_file())
    config, column = (part, None) if has_configs else (None, part)
    # The library raises anything from OSError to its own classes, on opening or on first read.
    try:
        if saved:
            dataset = datasets.load_from_disk(location)
        else:
            path = location if folder.is_dir() else _RENAMED.get(location, location)
            dataset = datasets.load_dataset(path, config, streaming=True)
        yield from texts_of(pick_split(dataset, splits), column, repr(location), not has_configs)
    except NoTextColumn:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise ValueError(
            f"Could not load the dataset {location!r}: {reason}. Check dataset_path and "
            "dataset_name, or leave them out to use the bundled text."
        ) from error
