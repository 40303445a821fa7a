"""Opens a text file however it was compressed and encoded, and states the limits on a row."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxrlhf.data.skipping import BadRow
from jaxrlhf.errors import UserError
from jaxrlhf.log import logger

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64

Record = tuple[str, Any]  # Where a row is, and its value or a BadRow.

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
# UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_SAMPLE_BYTES = 1 << 20
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # What the "surrogateescape" handler leaves.


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text, with every kind of line ending as a line feed. A failure to read it is a UserError."""
    try:
        with path.open("rb") as file:
            magic = file.read(16)
        opener = next((opener for start, opener in _DECOMPRESSORS.items() if magic.startswith(start)), open)
        with opener(path, "rb") as file:
            encoding = _detect_encoding(path, file.read(_SAMPLE_BYTES))
            file.seek(0)
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _detect_encoding(path: Path, sample: bytes) -> str:
    for start, description in _UNREADABLE.items():
        if sample.startswith(start):
            raise UserError(f"{path} is {description}. Give JSON Lines, JSON, CSV, TSV, Parquet or text.")
    for mark, encoding in _MARKED_ENCODINGS.items():
        if sample.startswith(mark):
            return encoding
    # In UTF-16, keys and punctuation have a zero as every other byte.
    even_zeros, odd_zeros = sample[0:64:2].count(0), sample[1:64:2].count(0)
    if max(even_zeros, odd_zeros) > 2 + 4 * min(even_zeros, odd_zeros):
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    # Excel's plain "CSV" is Windows-1252 in the West: accents stand among ASCII, and never happen to be valid UTF-8.
    # Other legacy encodings have long runs of high bytes. They cannot be told apart, so their rows are refused.
    has_no_utf8 = sample.decode(errors="ignore").isascii()
    if not sample.isascii() and has_no_utf8 and not re.search(rb"[\x80-\xff]{4}", sample):
        _warn_of_guess(path)
        return "cp1252"
    return "utf-8"


@functools.cache  # Once, though a file is opened several times.
def _warn_of_guess(path: Path) -> None:
    logger.warning(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number and its line feed."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
            if len(line) - line.endswith("\n") > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}, line {number}")
            yield number, line.lstrip("\ufeff")  # Files that were joined have a byte order mark in the middle too.


def read_plain_text(path: Path) -> Iterator[Record]:
    """Each line that is not blank, as a `text` row."""
    for number, line in read_lines(path):
        if line.strip():
            yield f"{path}, line {number}", find_undecoded(line) or {"text": line.removesuffix("\n")}


def find_undecoded(text: str) -> BadRow | None:
    if not text.isascii() and (match := _UNDECODED_BYTE.search(text)):
        return BadRow("not valid UTF-8: save the file as UTF-8", f"byte 0x{ord(match[0]) & 0xFF:02x}")
    return None


def too_large(location: str) -> UserError:
    return UserError(f"{location}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")


def too_deep(location: str) -> UserError:
    return UserError(f"{location}: the row is nested deeper than the limit of {MAX_NESTING} levels.")


def check_nesting(value: Any, location: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(location)
