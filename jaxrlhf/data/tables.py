"""Reads CSV and TSV as spreadsheets save them. Every cell stays the text that it is."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxrlhf.data import text_files
from jaxrlhf.data.messages import normal_key
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.text_files import MAX_ROW_CHARACTERS, Record, TextFile
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger

_DELIMITERS = "\x1f,;\t|"  # The first stands for none: in a table of one column, a comma is part of the text.
_LINES_SEARCHED = 30
_MESSAGES_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    is_padded: bool
    """Whether a space follows each delimiter, as when people type a table."""


def read_table(file: TextFile, is_usable: Callable[[list[str]], bool]) -> Iterator[Record]:
    """The header is the first line whose names `is_usable` accepts. Titles above it are passed over."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    filled = ((number, line) for number, line in file.lines() if line.strip() and line[:4].lower() != "sep=")
    candidates = [_as_header(*line) for line in itertools.islice(filled, _LINES_SEARCHED)]
    if not candidates:
        return
    numbers = {candidate.line for candidate in candidates}

    def may_be_title(header: _Header) -> bool:
        """A title may be a column's name, but it stands alone: beside empty cells, or above an empty line."""
        stands_alone = len(header.names) > 1 or header.line + 1 not in numbers
        return stands_alone and sum(map(bool, header.names)) < 2

    candidates.sort(key=may_be_title)
    header = next((candidate for candidate in candidates if is_usable(candidate.names)), candidates[0])
    names = [normal_key(name) for name in header.names if name]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise UserError(f"{file}, line {header.line}: two columns are named {repeated[0]!r:.60}. Rename or remove one.")
    if header.line > 1:
        logger.info(f"{file}: the header is taken from line {header.line}.")
    for line, cells in _split_rows(file, header):
        if _is_data(cells, header):
            record = _to_record(cells, header)
            text_files.check_nesting(record, f"{file}, line {line}")
            yield f"{file}, line {line}", record


def _as_header(number: int, line: str) -> _Header:
    splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS}
    mark = max(splits, key=lambda mark: len(splits[mark]))
    is_padded = line.count(mark + " ") == line.count(mark) > 0
    return _Header(number, [name.strip() for name in splits[mark]], mark, is_padded)


def _split_rows(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header, with the line on which the row starts."""
    start = header.line + 1
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(file.lines(), header.line, None):
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise text_files.too_large(f"{file}, line {start}")
            yield line

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)
    while True:
        start = header.line + reader.line_num + 1
        size = 0
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:  # Where the row ends cannot be known.
            advice = 'Put the cell in quotes and write each " inside it as "".'
            raise UserError(f"{file}, line {start}: a cell's quotes do not match. {advice}") from error


def _is_data(cells: list[str], header: _Header) -> bool:
    """False for an empty row, a Markdown fence, and a header in the middle of files that were joined."""
    stripped = [cell.strip() for cell in cells]
    is_header = len(cells) > 1 and stripped == header.names  # With one column, it could as well be a row.
    return any(stripped) and stripped != ["```"] and not is_header


def _to_record(cells: list[str], header: _Header) -> dict[str, Any] | BadRow:
    undecoded = text_files.find_undecoded("".join(cells))
    if undecoded:
        return undecoded
    width = max(index for index, name in enumerate(header.names, start=1) if name)
    if any(cell.strip() for cell in cells[width:]):
        detail = f"{len(cells)} for {width}; quote each cell that holds {header.delimiter!r}"
        return BadRow("more cells than the header has names", detail)
    return {name: _read_cell(cell) for name, cell in itertools.zip_longest(header.names, cells) if name}


def _read_cell(cell: str | None) -> Any:
    """The cell's text, unless it spells a list of messages in JSON or, as pandas writes it, in Python."""
    if cell and _MESSAGES_IN_A_CELL.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell
