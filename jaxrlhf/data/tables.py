"""Reads CSV and TSV as spreadsheets save them. Every cell stays the text that it is."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrlhf.data import text_files
from jaxrlhf.data.layouts import LAYOUT_KEYS
from jaxrlhf.data.messages import normal_key
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.text_files import MAX_ROW_CHARACTERS, Record
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # In a table of one column, a comma can only be part of the text.
_LINES_SEARCHED = 30
_MESSAGES_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    is_padded: bool
    """Whether a space follows each delimiter, as when people type a table."""


def read_table(path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = _find_header(path)
    if header is None:
        return
    if header.line > 1:
        logger.info(f"{path}: the header is taken from line {header.line}.")
    for line, cells in _split_rows(path, header):
        if isinstance(cells, BadRow):
            yield f"{path}, line {line}", cells
        elif _is_data(cells, header):
            record = _to_record(cells, header)
            text_files.check_nesting(record, f"{path}, line {line}")
            yield f"{path}, line {line}", record


def _find_header(path: Path) -> _Header | None:
    """The first line that has a known layout's names when split by some delimiter. Titles above it are passed over."""
    filled = ((number, line) for number, line in text_files.read_lines(path) if line.strip())
    lines = list(itertools.islice(filled, _LINES_SEARCHED))
    candidates = []
    for (number, line), delimiter in itertools.product(lines, _DELIMITERS):
        names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        is_padded = line.count(delimiter + " ") == line.count(delimiter) > 0
        if any(names) and not line.lower().startswith("sep="):
            candidates.append(_Header(number, names, delimiter if len(names) > 1 else _NO_DELIMITER, is_padded))
    if not candidates:
        return None

    def known_names(header: _Header) -> int:
        return len({normal_key(name) for name in header.names} & set(LAYOUT_KEYS))

    # Where no name is known, map_fn will make the layout. Then the header is the first line as wide as most are.
    def rows_of_equal_width(header: _Header) -> int:
        if sum(map(bool, header.names)) < max(2, len(header.names) - 1):
            return 0
        shape = (header.delimiter, len(header.names))
        return sum(other.line >= header.line and (other.delimiter, len(other.names)) == shape for other in candidates)

    known = [header for header in candidates if known_names(header)]
    if known:
        header = min(known, key=lambda header: (header.line, -known_names(header)))
        if sum(map(bool, header.names)) == 1:  # It may be a title that happens to be a known name.
            header = max((other for other in known if other.line <= header.line + 3), key=known_names)
    else:
        header = max(candidates, key=rows_of_equal_width)
        if 2 * rows_of_equal_width(header) <= len(lines) - 3:  # Most lines have no such shape: it is one column.
            header = candidates[0]

    names = [normal_key(name) for name in header.names if name]
    if len(set(names)) < len(names):
        repeated = next(name for name, following in itertools.pairwise(sorted(names)) if name == following)
        raise UserError(f"{path}, line {header.line}: two columns are named {repeated!r:.60}. Rename or remove one.")
    return header


def _split_rows(path: Path, header: _Header) -> Iterator[tuple[int, list[str] | BadRow]]:
    """The cells of each row below the header, with the line on which the row starts."""
    start, size = header.line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(text_files.read_lines(path), header.line, None):
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise text_files.too_large(f"{path}, line {start}")
            yield line

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)
    while True:
        start, size = header.line + reader.line_num + 1, 0
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            advice = 'Put the cell in quotes and write each " inside it as "".'
            if header.line + reader.line_num > start:  # The open quote may have swallowed any number of rows.
                raise UserError(
                    f"{path}, line {start}: a quote opens a cell and does not close it. {advice}"
                ) from error
            yield start, BadRow("a cell's quotes do not match", advice)


def _is_data(cells: list[str], header: _Header) -> bool:
    """Empty rows and Markdown fences are not, nor the header that stands in the middle of files that were joined."""
    stripped = [cell.strip() for cell in cells]
    is_header = len(cells) > 1 and stripped == header.names  # With one column, it could as well be a row.
    return any(stripped) and stripped != ["```"] and not is_header


def _to_record(cells: list[str], header: _Header) -> dict[str, Any] | BadRow:
    if undecoded := text_files.find_undecoded("".join(cells)):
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
