"""A text file, however it was compressed and encoded, and the limits on a row."""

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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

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
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]  # The last is Excel's, in the West.
_SAMPLE_BYTES = 1 << 20
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # What the "surrogateescape" handler leaves.


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None  # None: by the content.

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text, with every kind of line ending as a line feed. A failure to read it is a UserError."""
        try:
            with self.path.open("rb") as file:
                magic = file.read(32)
            for start, kind in _UNREADABLE.items():
                if magic.startswith(start):
                    raise UserError(f"{self} is {kind}. Give JSON Lines, JSON, CSV, TSV, Parquet or text.")
            opener = next((opener for start, opener in _DECOMPRESSORS.items() if magic.startswith(start)), open)
            with opener(self.path, "rb") as file:
                encoding = self.encoding or _encoding_of(self.path, file.read(_SAMPLE_BYTES))
                file.seek(0)
                yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
            raise UserError(f"Cannot read {self}: {error}") from error

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number and its line feed."""
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
                if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
                    raise too_large(f"{self}, line {number}")
                yield number, line.lstrip("\ufeff")  # Files that were joined have a byte order mark in the middle too.


@functools.lru_cache(1)  # A file is opened several times.
def _encoding_of(path: Path, sample: bytes) -> str:
    # The library goes by how text looks, and would take valid UTF-8 that looks odd for something else.
    if not re.search("[\0\udc80-\udcff]", codecs.utf_8_decode(sample, "surrogateescape")[0]):
        return "utf-8"
    match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match and match.encoding == "cp1252":
        logger.warning(f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, set `encoding`.")
    return match.encoding if match else "utf-8"


def read_plain_text(file: TextFile) -> Iterator[Record]:
    """Each line that is not blank, as a `text` row."""
    for number, line in file.lines():
        if line.strip():
            yield f"{file}, line {number}", find_undecoded(line) or {"text": line.removesuffix("\n")}


def find_undecoded(text: str) -> BadRow | None:
    match = None if text.isascii() else _UNDECODED_BYTE.search(text)
    if match:
        return BadRow("not valid UTF-8: save the file as that, or set `encoding`", f"byte {ord(match[0]) & 0xFF:#04x}")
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
        level = []
        for item in containers:
            level.extend(item.values() if isinstance(item, dict) else item)
    raise too_deep(location)
