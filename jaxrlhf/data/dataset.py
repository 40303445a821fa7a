"""Prepared examples on disk: flat arrays that are written as a stream and read by memory map."""

import contextlib
import copy
import datetime
import decimal
import hashlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxrlhf.data.examples import Pair, Prompt, Tokens
from jaxrlhf.data.skipping import BadRow

Example = Prompt | Tokens | Pair

_ARRAYS = {
    "ids": np.int32,  # [tokens], of all sequences end to end
    "loss_mask": np.bool_,  # [tokens], or empty for prompts
    "lengths": np.int32,  # [sequences]; a pair has two
    "details": np.uint8,  # the rest of each example as JSON, end to end
    "detail_sizes": np.int64,  # [examples]
    "prompt_keys": np.uint64,  # [examples]
}


def sequences_of(example: Example) -> list[np.ndarray]:
    """The example's token ids: two arrays for a pair, or else one."""
    if isinstance(example, Pair):
        return [example.chosen.ids, example.rejected.ids]
    return [np.asarray(example.ids, np.int32)]


class DatasetWriter(contextlib.ExitStack):
    """Appends examples to the files of an empty folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._type = folder, ""
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        self._column_names: dict[str, None] = {}
        self._hash = hashlib.sha256()

    def add(self, example: Example, prompt_key: int) -> None:
        details, masks = b"", []
        if isinstance(example, Prompt):
            details = _to_json([example.content, example.reward_turns, example.columns])
            self._column_names |= dict.fromkeys(example.columns)
        elif isinstance(example, Pair):
            details, masks = _to_json(example.margin), [example.chosen.loss_mask, example.rejected.loss_mask]
        else:
            masks = [example.loss_mask]
        self._type = type(example).__name__
        sequences = sequences_of(example)
        self._write("lengths", np.array([len(ids) for ids in sequences], np.int32).tobytes())
        self._write("ids", b"".join(ids.tobytes() for ids in sequences))
        self._write("loss_mask", b"".join(mask.tobytes() for mask in masks))
        self._write("detail_sizes", np.int64(len(details)).tobytes())
        self._write("details", details)
        self._write("prompt_keys", np.uint64(prompt_key).tobytes())

    def _write(self, name: str, content: bytes) -> None:
        self._files[name].write(content)
        self._hash.update(content)

    def finish(self) -> None:
        summary = {
            "type": self._type,
            "column_names": list(self._column_names),
            "fingerprint": self._hash.hexdigest(),
            "bytes": {name: file.tell() for name, file in self._files.items()},
        }
        (self._folder / "summary.json").write_text(json.dumps(summary))


class Dataset:
    """The kept examples of a source, in file order. Raises OSError or ValueError if the folder is damaged."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "summary.json").read_text())
        self._arrays = {name: _map(folder / name, dtype, summary["bytes"][name]) for name, dtype in _ARRAYS.items()}
        self._type = summary["type"]
        self._token_starts = _starts(self._arrays["lengths"])
        self._detail_starts = _starts(self._arrays["detail_sizes"])
        self._rows = np.arange(len(self._arrays["prompt_keys"]))
        self.column_names: list[str] = summary["column_names"]
        """The keys of each prompt's `columns`."""
        self.fingerprint: str = summary["fingerprint"]
        """A hash of the examples, wherever they came from."""

    @property
    def lengths(self) -> np.ndarray:
        """Token counts: [rows], or [rows, 2] for pairs."""
        lengths = self._arrays["lengths"]
        return (lengths.reshape(-1, 2) if self._type == "Pair" else lengths)[self._rows]

    @property
    def prompt_keys(self) -> np.ndarray:
        """[rows] hashes that are equal where the prompts are, in any source."""
        return self._arrays["prompt_keys"][self._rows]

    def select(self, rows: np.ndarray) -> Self:
        """A view of these rows."""
        view = copy.copy(self)
        view._rows = self._rows[rows]
        view.fingerprint = hashlib.sha256(self.fingerprint.encode() + view._rows.tobytes()).hexdigest()
        return view

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Example:
        row = int(self._rows[index])
        if self._type == "Tokens":
            return self._tokens(row)
        details = json.loads(self._arrays["details"][slice(*self._detail_starts[row : row + 2])].tobytes())
        if self._type == "Pair":
            return Pair(self._tokens(2 * row), self._tokens(2 * row + 1), details)
        content, reward_turns, columns = details
        columns = {name: columns.get(name) for name in self.column_names}
        return Prompt(self._tokens(row).ids.tolist(), content, reward_turns, columns)

    def _tokens(self, sequence: int) -> Tokens:
        span = slice(*self._token_starts[sequence : sequence + 2])
        return Tokens(self._arrays["ids"][span].copy(), self._arrays["loss_mask"][span].copy())


def _map(path: Path, dtype: type, size: int) -> np.ndarray:
    if path.stat().st_size != size:
        raise ValueError(f"{path} is cut short.")
    return np.asarray(np.memmap(path, dtype, "r")) if size else np.zeros(0, dtype)


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _to_json(value: Any) -> bytes:
    try:
        return _ENCODER.encode(value).encode()
    except (TypeError, ValueError) as error:
        raise BadRow("a column is not plain data: convert or remove it with `map_fn`", str(error)) from error


def _as_plain_data(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_as_plain_data)
