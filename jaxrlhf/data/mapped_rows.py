"""The rows that a `map_fn` gives. It may read anything, so it runs at each start, and its results key the cache."""

import hashlib
import io
import pickle
from collections.abc import Iterator

import cloudpickle

from jaxrlhf.data.layouts import Row
from jaxrlhf.data.skipping import GIVE_UP_AFTER, BadRow, Skipped
from jaxrlhf.data.sources import Reader


class MappedRows:
    """Stands in for a `Reader`. The rows wait in a file, as a second call of `map_fn` might give others."""

    def __init__(self, reader: Reader, file: io.BufferedRandom, *, may_give_up: bool) -> None:
        self._file = file
        bad = 0
        for count, (location, row) in enumerate(reader.rows(), start=1):
            try:
                pickled = cloudpickle.dumps((location, row))
            except Exception as error:  # Each class may refuse in its own way.
                pickled = pickle.dumps((location, BadRow("map_fn gave a column that is not data", str(error))))
            file.write(pickled)
            if isinstance(row, BadRow):
                bad += 1
            if may_give_up and count == bad == GIVE_UP_AFTER:
                break

    def fingerprint(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()

    def rows(self) -> Iterator[tuple[str, Row | Skipped]]:
        self._file.seek(0)
        while self._file.peek():
            yield pickle.load(self._file)
