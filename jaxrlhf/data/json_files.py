"""Reads JSON Lines and JSON, whichever the file holds, a row at a time and with line numbers."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import json5

from jaxrlhf.data import text_files
from jaxrlhf.data.fields import CONVERSATION_KEYS, LAYOUT_KEYS
from jaxrlhf.data.messages import WrittenFloat, is_message, normal_key
from jaxrlhf.data.skipping import BadRow
from jaxrlhf.data.text_files import MAX_NESTING, MAX_ROW_CHARACTERS, Record, TextFile
from jaxrlhf.errors import UserError

_COMMENT_STARTS = ("//", "#", "```")  # The last is the fence that a chat model puts around its answer.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*)+")
_UNKNOWN_ESCAPE = re.compile(r"""(?<!\\)(\\\\)*\\[^\\"'/bfnrtu]""")  # JSON5 would read LaTeX's \sqrt as sqrt.
_LIST_OF_OBJECTS = re.compile(r"\[\s*(?=\{)")


class _Ambiguous(dict):
    """An object that gives one key two values."""

    key: str


def _to_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(items)
    if len(result) < len(items):
        repeated = [key for key, value in items if result[key] != value]
        if repeated:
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
    rows = _unwrap(first_two[0][1]) if len(first_two) == 1 else None
    if rows is not None:
        yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, start=1))
    else:
        yield from itertools.chain(first_two, records)


def _is_json_lines(source: TextFile) -> bool:
    """Whether the first line is a whole value, and not an array of all the rows."""
    with source.open() as file:
        lines = (line.strip("\ufeff").strip() for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""))
        first = next((line for line in lines if line and not line.startswith(_COMMENT_STARTS)), "")
    try:
        value, _ = _decode(first)
    except (ValueError, RecursionError):
        return False
    return not isinstance(value, list) or _is_row(value)


def _read_lines(source: TextFile) -> Iterator[Record]:
    for number, line in source.lines():
        location = f"{source}, line {number}"
        line = line.strip(" \t\n\x1a")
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
    window = ""  # It reaches beyond the longest row, so a large array is never whole in memory.
    start = 0
    line = 1
    in_array = False
    with source.open() as file:
        while True:
            while len(window) - start <= MAX_ROW_CHARACTERS:
                more = file.read(MAX_ROW_CHARACTERS // 4)
                if not more:
                    break
                window = window[start:] + more
                start = 0
            if start == len(window):
                break
            gap = _BETWEEN_VALUES.match(window, start)
            if gap:
                end = gap.end()
            elif window[start] == ("]" if in_array else "[") and not _is_conversation(source, window, start, line):
                in_array = not in_array
                end = start + 1
            else:
                location = f"{source}, line {line}"
                value, end = _value_at(source, window, start, line)
                yield location, _checked(value, window[start:end], location)
            line += window.count("\n", start, end)
            start = end
    if in_array:
        raise UserError(f"{source}, line {line}: the JSON array is never closed. Is the file cut short?")


def _is_conversation(source: TextFile, window: str, start: int, line: int) -> bool:
    opening = _LIST_OF_OBJECTS.match(window, start)
    if not opening:
        return False
    first_item, _ = _value_at(source, window, opening.end(), line + opening[0].count("\n"))
    return is_message(first_item)


def _value_at(source: TextFile, window: str, start: int, line: int) -> tuple[Any, int]:
    """The value that begins on this line of a document, and where it ends."""
    location = f"{source}, line {line}"
    try:
        value, end = _decode(window, start)
    except RecursionError:
        raise text_files.too_deep(location) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        lines_in = window.count("\n", start, error.pos)
        if lines_in:
            cause += f" in line {line + lines_in}"
        if len(window) - start > MAX_ROW_CHARACTERS:
            cause += f", or the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
        raise UserError(f"{location}: not valid JSON ({cause}).") from error
    except ValueError as error:
        raise UserError(f"{location}: not valid JSON (a number has too many digits).") from error
    if end - start > MAX_ROW_CHARACTERS:
        raise text_files.too_large(location)
    return value, end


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
    if is_rectangular and not any(_is_turn(column[0], key) for key, column in value.items() if column):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _is_turn(item: Any, key: str) -> bool:
    return is_message(item) or (isinstance(item, dict) and normal_key(key) in CONVERSATION_KEYS)


def _is_row(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and is_message(value[0])
    return isinstance(value, dict) and not is_message(value)
