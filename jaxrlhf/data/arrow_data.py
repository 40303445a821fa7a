"""What the `datasets` library reads for us: Hub names, `save_to_disk` folders and Parquet."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrlhf.config import Source
from jaxrlhf.data.text_files import Record
from jaxrlhf.errors import UserError, suggest


def is_saved_folder(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def load_dataset_of(source: Source) -> Any:
    """The `datasets.Dataset` of a Hub name or a folder."""
    import datasets  # Deferred, as it takes seconds.

    path = Path(source.title)
    is_saved = is_saved_folder(path)
    if is_saved and (source.name or source.data_dir):
        raise UserError(f"{path} was written by save_to_disk, so `name` and `data_dir` do not apply. Remove them.")
    try:
        if is_saved:
            loaded = datasets.load_from_disk(source.title, keep_in_memory=False)
        else:
            loaded = datasets.load_dataset(source.title, source.name, data_dir=source.data_dir, split=source.split)
    except Exception as error:
        problem = "cannot be loaded" if path.exists() else "is no file or folder, and cannot be loaded from the Hub"
        raise UserError(f"{source.title} {problem}: {error}") from error
    if is_saved and not isinstance(loaded, dict):
        loaded = {str(loaded.split or "train"): loaded}
    if isinstance(loaded, dict):
        loaded = loaded[choose_split([str(name) for name in loaded], source.split, source.title)]
    return loaded.with_format(None)  # A saved format would give tensors, or hide columns.


def choose_split(splits: list[str], wanted: str | None, name: str) -> str:
    """The split that is asked for, or else "train", or else the only one."""
    split = wanted or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise UserError(f"{name} has no split {split!r}. Set the source's `split`. {suggest(split, splits)}")
    return split


def read_dataset(table: Any, name: str) -> Iterator[Record]:
    try:
        for number, record in enumerate(table, start=1):
            yield f"{name}, row {number}", record
    except Exception as error:
        raise UserError(f"Cannot read {name}: {error}") from error


def read_parquet(path: Path) -> Iterator[Record]:
    import datasets

    try:  # Streamed, so that no second copy is written to the library's cache.
        table = datasets.IterableDataset.from_parquet(glob.escape(str(path)), batch_size=1000)
    except Exception as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error
    return read_dataset(table, str(path))
