"""Reads JSON Lines and JSON, whichever the file holds, a row at a time and with line numbers."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import json5

from jaxrlhf.data import text_files
from jaxrlhf.data.fields import CONVERSATION_KEYS, LAYOUT_KEYS
from jaxrlhf.data.messages import WrittenFloat, is_message, normal_key
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.text_files import MAX_NESTING, MAX_ROW_CHARACTERS, Record, TextFile
from jaxrlhf.errors import UserError

_CHUNK_CHARACTERS = 1 << 16
_COMMENT_STARTS = ("//", "#", "```")  # The last is the fence that a chat model puts around its answer.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*)*")
_UNKNOWN_ESCAPE = re.compile(r"""(?<!\\)(\\\\)*\\[^\\"'/bfnrtu]""")  # JSON5 would read LaTeX's \sqrt as sqrt.
_LIST_OF_OBJECTS = re.compile(r"\[\s*(?=\{)")


class _Ambiguous(dict):
    """An object that gives one key two values."""

    key: str


def _to_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(items)
    if len(result) < len(items) and (repeated := [key for key, value in items if result[key] != value]):
        result = _Ambiguous(result)
        result.key = repeated[0]
    return result


# Not strict, as a tab that was pasted into a string can mean only itself.
_OPTIONS: dict[str, Any] = {"parse_float": WrittenFloat, "object_pairs_hook": _to_object, "strict": False}
_DECODER = json.JSONDecoder(**_OPTIONS)


def _decode(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start` and where it ends. JSON5 takes what people type, and is a thousand times slower."""
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Expecting") and error.pos < len(text):
            value, failure, end = json5.parse(text, start=start, consume_trailing=False, **_OPTIONS)
            if not (failure or _UNKNOWN_ESCAPE.search(text, start, end)):
                return value, end
        raise


def read_json(source: TextFile) -> Iterator[Record]:
    """The rows of JSON Lines, of an array, of objects written one after another, or of an object that wraps them."""
    records = _read_lines(source) if _is_json_lines(source) else _read_document(source)
    first_two = list(itertools.islice(records, 2))
    if len(first_two) == 1 and (rows := _unwrap(first_two[0][1])) is not None:
        yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, start=1))
    else:
        yield from itertools.chain(first_two, records)


def _is_json_lines(source: TextFile) -> bool:
    with source.open() as file:
        lines = (line.strip("\ufeff").rstrip() for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""))
        filled = (line for line in lines if line and not line.startswith(_COMMENT_STARTS))
        first, second = next(filled, "").lstrip(), next(filled, "")
    # A broken first line has a whole row after it. The first line of a value that runs over several does not.
    if first.startswith("["):
        return bool(_LIST_OF_OBJECTS.match(first)) and (_is_whole_row(first) or _is_whole_row(second, starts="["))
    return not first.startswith("{") or _is_whole_row(first) or _is_whole_row(second, starts="{")


def _is_whole_row(line: str, starts: str = "") -> bool:
    try:
        value, _ = _decode(line)
    except (ValueError, RecursionError):
        return False
    return line.startswith(starts) and (isinstance(value, dict) or _is_row(value))


def _read_lines(source: TextFile) -> Iterator[Record]:
    for number, line in source.lines():
        location, line = f"{source}, line {number}", line.strip(" \t\n\x1a")
        if not line.strip() or line.startswith(_COMMENT_STARTS):
            continue
        try:
            value, end = _decode(line)
            if line[end:].strip(" ,"):
                raise json.JSONDecodeError("Extra data", line, end)
        except RecursionError:
            raise text_files.too_deep(location) from None
        except json.JSONDecodeError as error:
            yield location, BadRow("not valid JSON", f"{error.msg.removesuffix(' at')} at column {error.colno}")
        except ValueError:
            yield location, BadRow("not valid JSON", "a number has too many digits")
        else:
            yield location, _checked(value, line, location)


def _checked(value: Any, text: str, location: str) -> Any:
    """The value that was parsed from this text, or why it is bad."""
    if text.count("[") + text.count("{") > MAX_NESTING:
        text_files.check_nesting(value, location)
    if isinstance(value, _Ambiguous):
        return BadRow("a key has two values", f"{value.key!r:.60}")
    return text_files.find_undecoded(text) or value


def _read_document(source: TextFile) -> Iterator[Record]:
    """The items of each top-level array, and any other top-level value. With no lines to go by, an error is final."""
    with source.open() as file:
        scanner, in_array = _Scanner(file, source), False
        while character := scanner.next_character():
            opens_array = character == "[" and not in_array and not scanner.is_at_conversation()
            if opens_array or (character == "]" and in_array):
                in_array = opens_array
                scanner.advance(1)
            else:
                yield scanner.location, scanner.read_value()
        if in_array:
            raise UserError(f"{scanner.location}: the JSON array is never closed. Is the file cut short?")


class _Scanner:
    """A window on a JSON text, which grows until it holds the next value. So a large array is never whole in memory."""

    def __init__(self, file: TextIO, source: TextFile) -> None:
        self._file, self._source = file, source
        self._window, self._position, self._line = "", 0, 1

    @property
    def location(self) -> str:
        return f"{self._source}, line {self._line}"

    def advance(self, count: int) -> None:
        self._line += self._window.count("\n", self._position, self._position + count)
        self._position += count

    def next_character(self) -> str:
        """Skips to the next value or bracket. Empty at the end of the file."""
        while True:
            gap = _BETWEEN_VALUES.match(self._window, self._position)
            assert gap is not None
            if gap.end() + _CHUNK_CHARACTERS // 2 < len(self._window) or not self._grow():
                self.advance(len(gap[0]))
                return self._window[self._position : self._position + 1]

    def is_at_conversation(self) -> bool:
        opening = _LIST_OF_OBJECTS.match(self._window, self._position)
        return opening is not None and is_message(self._peek(offset=len(opening[0]))[0])

    def read_value(self) -> Any:
        value, end = self._peek(offset=0)
        if end - self._position > MAX_ROW_CHARACTERS:
            raise text_files.too_large(self.location)
        value = _checked(value, self._window[self._position : end], self.location)
        self.advance(end - self._position)
        return value

    def _peek(self, offset: int) -> tuple[Any, int]:
        while True:
            try:
                return _decode(self._window, self._position + offset)
            except RecursionError:
                raise text_files.too_deep(self.location) from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                line = self._line + self._window.count("\n", self._position, error.pos)
                if not (may_be_cut and self._grow()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise UserError(f"{self._source}, line {line}: not valid JSON ({cause}).") from error
            except ValueError as error:
                raise UserError(f"{self.location}: not valid JSON (a number has too many digits).") from error

    def _grow(self) -> bool:
        rest = self._window[self._position :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise text_files.too_large(self.location)
        more = self._file.read(max(len(rest), _CHUNK_CHARACTERS))
        self._window, self._position = rest + more, 0
        return bool(more)


def _unwrap(value: Any) -> list[Any] | None:
    """The rows of {"data": [row, ...]}, or of columns as pandas writes them. None if the value is a row itself."""
    if not isinstance(value, dict) or not value:
        return None
    columns = list(value.values())
    if not any(normal_key(key) in LAYOUT_KEYS for key in value):
        tables = [column for column in columns if isinstance(column, list) and column and _is_row(column[0])]
        if len(tables) == 1:
            return tables[0]
    if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in columns):
        return [{key: column.get(index) for key, column in value.items()} for index in columns[0]]
    is_rectangular = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if is_rectangular and not any(_is_turn(item, key) for key, column in value.items() for item in column[:1]):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _is_turn(item: Any, key: str) -> bool:
    return is_message(item) or (isinstance(item, dict) and normal_key(key) in CONVERSATION_KEYS)


def _is_row(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and is_message(value[0])
    return isinstance(value, dict) and not is_message(value)
