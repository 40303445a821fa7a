"""Finds a source's rows."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from jaxrlhf.config import Source
from jaxrlhf.data.layouts import Row, parse_row
from jaxrlhf.data.skipping import BadRow, Skipped


class Reader:
    def __init__(self, source: Source) -> None:
        self._source = source

    def fingerprint(self) -> str:
        return hashlib.sha256(Path(self._source.path).read_bytes()).hexdigest()

    def rows(self) -> Iterator[tuple[str, Row | Skipped]]:
        for number, line in enumerate(Path(self._source.path).read_text().split("\n"), start=1):
            if line.strip():
                try:
                    yield f"{self._source.path}, line {number}", parse_row(json.loads(line))
                except ValueError as error:
                    yield f"{self._source.path}, line {number}", BadRow(str(error))


def open_source(source: Source) -> Reader:
    return Reader(source)


def read_rows(source: Source) -> Iterator[tuple[str, Row | Skipped]]:
    return open_source(source).rows()
