"""Prepared examples on disk: an Arrow file that is written as a stream and read by memory map."""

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
import pyarrow as pa

from jaxrlhf.data.examples import Labelled, Pair, Prompt, Tokens, row_id
from jaxrlhf.data.skipping import BadRow

Example = Prompt | Tokens | Pair

_SCHEMA = pa.schema(
    {
        "lengths": pa.list_(pa.int32()),  # A pair has two.
        "ids": pa.list_(pa.int32()),  # Of its sequences, end to end.
        "loss_mask": pa.list_(pa.uint8()),  # Empty for a prompt.
        "details": pa.binary(),  # The rest of the example, as JSON.
        "prompt_key": pa.uint64(),
        "actor_turns": pa.binary(),  # As JSON, or empty. The ids say the same, so the hash leaves it out.
    }
)
_ROWS_IN_A_BATCH = 1024


def sequences_of(example: Example) -> list[np.ndarray]:
    """The example's token ids: two arrays for a pair, or else one."""
    if isinstance(example, Pair):
        return [example.chosen.ids, example.rejected.ids]
    return [np.asarray(example.ids, np.int32)]


class DatasetWriter:
    """Appends examples to a file in an empty folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = pa.ipc.new_file(str(folder / "examples.arrow"), _SCHEMA)
        self._rows: list[dict[str, Any]] = []
        self._type = ""
        self._column_names: dict[str, None] = {}
        self._hash = hashlib.sha256()

    def add(self, example: Example, prompt_key: int) -> None:
        details = b""
        turns = b""
        mask = np.zeros(0, bool)
        if isinstance(example, Prompt):
            values: list[Any] = [example.content, example.reward_turns, example.columns]
            if example.template_options:
                values.append(example.template_options)
            details = _to_json(values)
            if example.actor_turns:
                turns = _to_json(example.actor_turns)
            self._column_names |= dict.fromkeys(example.columns)
        elif isinstance(example, Pair):
            details = _to_json(example.margin)
            mask = np.r_[example.chosen.loss_mask, example.rejected.loss_mask]
        else:
            if isinstance(example, Labelled):
                details = _to_json(example.desirable)
            mask = example.loss_mask
        self._type = type(example).__name__
        sequences = sequences_of(example)
        row = (np.array([len(ids) for ids in sequences], np.int32), np.concatenate(sequences), mask.view(np.uint8))
        # Run folders hold this hash, so what goes into it must not change.
        for part in (*row, np.int64(len(details)), np.frombuffer(details, np.uint8), np.uint64(prompt_key)):
            self._hash.update(part.tobytes())
        self._rows.append(dict(zip(_SCHEMA.names, (*row, details, prompt_key, turns), strict=True)))
        if len(self._rows) == _ROWS_IN_A_BATCH:
            self._flush()

    def _flush(self) -> None:
        self._file.write_batch(pa.RecordBatch.from_pylist(self._rows, _SCHEMA))
        self._rows = []

    def close(self) -> None:
        self._flush()
        self._file.close()
        summary = [self._type, list(self._column_names), self._hash.hexdigest()]
        (self._folder / "summary.json").write_text(json.dumps(summary))


class Dataset:
    """The kept examples of a source, in file order. Raises OSError or ValueError if the folder is damaged."""

    column_names: list[str]  # The keys of each prompt's `columns`.
    fingerprint: str  # A hash of the examples, wherever they came from.
    label = ""  # The source's name in metrics.
    task = 0  # The source's place among a stage's.

    def __init__(self, folder: Path) -> None:
        self._type, self.column_names, self.fingerprint = json.loads((folder / "summary.json").read_text())
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / "examples.arrow"))).read_all()
        self._rows = np.arange(len(self._table))

    @property
    def lengths(self) -> np.ndarray:
        """Token counts: [rows], or [rows, 2] for pairs."""
        lengths = _to_numpy(self._table["lengths"].combine_chunks().flatten())
        if self._type == "Pair":
            lengths = lengths.reshape(-1, 2)
        return lengths[self._rows]

    @property
    def prompt_keys(self) -> np.ndarray:
        """[rows] hashes that are equal where the prompts are, in any source."""
        return _to_numpy(self._table["prompt_key"].combine_chunks())[self._rows]

    def column(self, name: str) -> Iterator[Any]:
        """The column's value in each prompt."""
        return (columns.get(name) for _, _, columns, *_ in self.details())

    def details(self) -> Iterator[Any]:
        """What each example has beside its tokens, such as a label."""
        details = self._table["details"]
        return (json.loads(details[row].as_py()) for row in self._rows.tolist())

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
        lengths, ids, mask, details, _, turns = (column[int(self._rows[index])] for column in self._table.columns)
        ids = _to_numpy(ids.values).copy()
        mask = _to_numpy(mask.values) > 0
        if self._type == "Tokens":
            return Tokens(ids, mask)
        if self._type == "Labelled":
            return Labelled(ids, mask, json.loads(details.as_py()))
        if self._type == "Pair":
            chosen_length = lengths[0].as_py()
            chosen = Tokens(ids[:chosen_length], mask[:chosen_length])
            rejected = Tokens(ids[chosen_length:], mask[chosen_length:])
            return Pair(chosen, rejected, json.loads(details.as_py()))
        content, reward_turns, columns, *options = json.loads(details.as_py())
        return Prompt(
            ids=ids.tolist(),
            content=content,
            reward_turns=reward_turns,
            columns={name: columns.get(name) for name in self.column_names},
            template_options=options[0] if options else {},
            actor_turns=json.loads(turns.as_py() or "null"),
            source=self.label,
            row=row_id(content, columns),
            task=self.task,
        )


def _to_numpy(values: pa.Array) -> np.ndarray:
    return np.from_dlpack(values)  # Arrow's own conversion imports pandas, which takes a second.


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
