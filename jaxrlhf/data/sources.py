"""Finds a source's rows: in files, in a folder, in memory, or through `datasets`."""

import copy
import glob
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxrlhf.config import Source
from jaxrlhf.config.rows import Rows
from jaxrlhf.data import arrow_data
from jaxrlhf.data.json_files import read_json
from jaxrlhf.data.layouts import Row, names_a_prompt, needs_prompt, parse_row_of
from jaxrlhf.data.skipping import BadRow, Skipped
from jaxrlhf.data.tables import read_table
from jaxrlhf.data.text_files import Record, TextFile, read_plain_text
from jaxrlhf.errors import UserError, suggest

_FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".parquet": "parquet",
}
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")
_SPLIT_NAMES = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
_NOT_DATA = re.compile(r"(^|/)(\.|__|(readme|licen[sc]e|dataset_infos?)\.)", re.IGNORECASE)


class Reader:
    """A source that has been found. Its rows can be read more than once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._files: list[Path] = []
        if isinstance(source.path, Rows):
            self._table = _in_memory(source, source.path.data)
        else:
            self._files = _find_files(source)
            self._table = None if self._files else arrow_data.load_dataset_of(source)

    def fingerprint(self) -> str | None:
        """A hash of the files' names and content. Rows in memory have none."""
        if isinstance(self._source.path, Rows):
            return None
        if self._table is None:
            return _hash_files(self._files)
        # The library's own hash tells slices of the same files apart, but misses a change of content.
        return self._table._fingerprint + _hash_files(Path(file["filename"]) for file in self._table.cache_files)

    def rows(self) -> Iterator[tuple[str, Row | Skipped]]:
        """In file order, each with its location such as "file, line 3": parsed, or as the reason it cannot be."""
        if isinstance(self._table, list | tuple):  # Copies, as `map_fn` may change what it is given.
            yield from self._parsed(arrow_data.read_dataset(map(copy.deepcopy, self._table), self._source.title))
        elif self._table is not None:
            yield from self._parsed(arrow_data.read_dataset(self._table, self._source.title), from_arrow=True)
        for file in (TextFile(path, self._source.encoding) for path in self._files):
            match _format_of(file):
                case "parquet":
                    yield from self._parsed(arrow_data.read_parquet(file.path), from_arrow=True)
                case "table":
                    yield from self._parsed(read_table(file, self._is_header))
                case "json":
                    yield from self._parsed(read_json(file))
                case _:
                    yield from self._parsed(read_plain_text(file))

    def _parsed(self, records: Iterator[Record], from_arrow: bool = False) -> Iterator[tuple[str, Row | Skipped]]:
        for location, record in records:
            try:
                if isinstance(record, Skipped):
                    raise record
                yield location, parse_row_of(self._source, self._mapped(record), from_arrow)
            except Skipped as why:
                yield location, why

    def _is_header(self, names: list[str]) -> bool:
        """Whether a table with these columns has those that `map_fn` asks for, or without one, a layout."""
        try:
            record = self._mapped(dict.fromkeys(names, "0"))
        except Skipped as why:
            return not isinstance(why.__cause__, KeyError)
        return self._source.map_fn is not None or not needs_prompt(self._source.agent) or names_a_prompt(record)

    def _mapped(self, record: Any) -> Any:
        if self._source.map_fn is None:
            return record
        try:
            record = self._source.map_fn(record)
        except Exception as error:
            detail = f"{error!s:.200}"
            if isinstance(error, KeyError) and isinstance(record, dict):
                detail += f", and the row's keys are {list(record)!r:.200}"
            raise BadRow(f"map_fn raised {type(error).__name__}", detail) from error
        if record is None:
            raise Skipped("map_fn returned None")
        return record


def _in_memory(source: Source, data: Any) -> Any:
    has_splits = isinstance(data, dict)
    if source.name or source.data_dir or (source.split and not has_splits):
        raise UserError(f"{source.title} is loaded already, so `split`, `name` and `data_dir` do not apply.")
    if has_splits:
        data = data[arrow_data.choose_split(list(map(str, data)), source.split, source.title)]
    # A format would give tensors, or hide columns. A transform is the user's way to make the rows.
    return data if isinstance(data, list | tuple) or data.format["type"] == "custom" else data.with_format(None)


def _find_files(source: Source) -> list[Path]:
    """The source's files in order, or none if it is for `datasets` to load."""
    path = Path(source.title)
    if not source.title.strip() or "://" in source.title:
        raise UserError(f"Data must be a local file, glob or folder, or a Hub name, not {source.title!r}.")
    if path.is_dir():
        is_for_datasets = arrow_data.is_saved_folder(path) or source.name or "[" in (source.split or "")
        return [] if is_for_datasets else _find_in_folder(path / (source.data_dir or ""), source.split)
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(source.title, recursive=True)))
    files = [match for match in matches if match.is_file()]
    if files:
        if source.name or source.data_dir or source.split not in (None, "train"):
            raise UserError(f"{source.title} names files, so `split`, `name` and `data_dir` do not apply. Remove them.")
        return files
    if path.exists():
        raise UserError(f"{path} is not a regular file. Data is read more than once, so save it to a file first.")
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source.title) and _format_suffix(path) not in _FORMATS
    if is_hub_name:
        return []
    neighbours = sorted(file.name for file in path.parent.glob("*") if _format_suffix(file) in _FORMATS)
    hint = suggest(path.name, neighbours) if 0 < len(neighbours) < 50 else ""
    raise UserError(f"No data file matches {source.title}. {hint}".strip())


def _find_in_folder(folder: Path, split: str | None) -> list[Path]:
    """The data files with the split's name in their path. If none is named for any split, all are for training."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and _format_suffix(file) in _FORMATS and not _NOT_DATA.search(str(file.relative_to(folder)))
    ]
    if not files:
        raise UserError(f"{folder} holds no data files. Their names must end in one of {', '.join(_FORMATS)}.")

    def named(pattern: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z])({pattern})(?![a-z])", re.IGNORECASE)
        return [file for file in files if word.search(str(file.relative_to(folder)))]

    matches = {name: named(pattern) for name, pattern in _SPLIT_NAMES.items()}
    splits = {name: own for name, own in matches.items() if own} or {"train": files}
    if split and split not in splits:
        found = named(re.escape(split))
        if found:
            return found
    return splits[arrow_data.choose_split(list(splits), split, str(folder))]


def _format_suffix(path: Path) -> str:
    if path.suffix.lower() in _COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def _format_of(file: TextFile) -> str:
    """By the file's suffix, unless that is unknown or only says "text" and the file starts as JSON does."""
    kind = _FORMATS.get(_format_suffix(file.path))
    if kind in (None, "text"):
        with file.open() as text:
            if re.match(r'[\s\ufeff\[]*\{\s*"', text.read(1000)):
                kind = "json"
    if kind is None:
        raise UserError(f"Cannot tell the format of {file}. End its name in one of {', '.join(_FORMATS)}.")
    return kind


def _hash_files(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                total.update(bytes(path) + hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return total.hexdigest()
