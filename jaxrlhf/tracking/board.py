"""Writes a run's metrics as TensorBoard's event files, on a disk or in a bucket."""

import re
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxrlhf.storage.run_folder import SECONDS_BETWEEN_UPLOADS, RunFolder
from jaxrlhf.tracking.failures import FailureGuard

_PREFIX = "events.out.tfevents."
_FILE_BYTES = 1 << 20  # A bucket cannot append, so each upload sends the current file whole.


class Board:
    """Never raises: after a failure it warns once, and writes no more."""

    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self._folder = folder
        self._path = folder.path / "tensorboard"
        self._guard = FailureGuard("TensorBoard")
        self._uploaded_at = 0.0
        with self._guard.catching():
            self._scratch = tempfile.TemporaryDirectory() if folder.is_remote else None
            # TensorBoard reads files in the order of their names. Counting keeps that right where clocks differ.
            names = [file.name for file in self._path.iterdir()] if self._path.exists() else []
            numbers = [re.search(r"\d+", name) for name in names]
            self._number = max((int(number[0]) for number in numbers if number), default=0)
            self._start_file()
            # On this event, TensorBoard drops what it has read of this step and later ones.
            self._write(step=first_step, session_log={"status": "START"})
            self._upload()

    def add(self, step: int, values: dict[str, float], *, durably: bool = False) -> None:
        """A bucket gets the step with the next upload, or with `durably` at once."""
        if self._guard.has_failed:
            return
        with self._guard.catching():
            if self._file.stat().st_size > _FILE_BYTES:
                self._end_file()
                self._start_file()
            scalars = [{"tag": name, "simple_value": float(value)} for name, value in values.items()]
            self._write(step=step, summary={"value": scalars})
            if durably or time.monotonic() - self._uploaded_at > SECONDS_BETWEEN_UPLOADS:
                self._upload()

    def close(self) -> None:
        if not self._guard.has_failed:
            with self._guard.catching():
                self._end_file()
                if self._scratch:
                    self._scratch.cleanup()

    def _start_file(self) -> None:
        # Imported here, so that a clash of protobuf versions costs only the board.
        from tensorboardX.record_writer import RecordWriter

        self._number += 1
        self._file = Path(self._scratch.name if self._scratch else self._path, f"{_PREFIX}{self._number:010}")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._records = RecordWriter(str(self._file))
        self._write(file_version="brain.Event:2")

    def _end_file(self) -> None:
        self._records.close()
        self._upload()

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def _upload(self) -> None:
        if self._scratch:
            self._folder.write(self._path / self._file.name, self._file.read_bytes())
            self._uploaded_at = time.monotonic()
