"""Writes a run's metrics as TensorBoard's event files, on a disk or in a bucket."""

import re
import struct
import time
from typing import Any

from jaxrlhf.runtime.run_folder import SECONDS_BETWEEN_UPLOADS, RunFolder
from jaxrlhf.tracking.failures import Fuse

_PREFIX = "events.out.tfevents."
_FILE_BYTES = 1 << 20  # A bucket cannot append, so each upload sends the current file whole.


class Board:
    """Never raises: after a failure it warns once, and writes no more."""

    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self._folder, self._path = folder, folder.path / "tensorboard"
        self._fuse = Fuse("TensorBoard")
        self._content, self._bytes_written, self._written_at = bytearray(), 0, 0.0
        with self._fuse.catching():
            # TensorBoard reads files in the order of their names. Counting keeps that right where clocks differ.
            names = [file.name for file in self._path.iterdir()] if self._path.exists() else []
            self._number = max((int(found[0]) for name in names if (found := re.search(r"\d+", name))), default=0)
            self._start_file()
            # On this event, TensorBoard drops what it has read of this step and later ones.
            self._content += _record(step=first_step, session_log={"status": "START"})
            self._write()

    def add(self, step: int, values: dict[str, float], *, durably: bool = False) -> None:
        """A bucket gets the step with the next upload, or with `durably` at once."""
        if self._fuse.blown:
            return
        with self._fuse.catching():
            if self._bytes_written > _FILE_BYTES:
                self._write()
                self._start_file()
            scalars = [{"tag": name, "simple_value": float(value)} for name, value in values.items()]
            self._content += _record(step=step, summary={"value": scalars})
            if durably or not self._folder.is_remote or time.monotonic() - self._written_at > SECONDS_BETWEEN_UPLOADS:
                self._write()

    def close(self) -> None:
        if not self._fuse.blown:
            with self._fuse.catching():
                self._write()

    def _start_file(self) -> None:
        self._number += 1
        self._content, self._bytes_written = bytearray(_record(file_version="brain.Event:2")), 0

    def _write(self) -> None:
        if self._bytes_written == len(self._content):
            return
        file = self._path / f"{_PREFIX}{self._number:010}"
        if self._folder.is_remote:
            self._folder.write(file, bytes(self._content))
        else:  # Appended, as a running TensorBoard keeps the file open and would not see it replaced.
            self._path.mkdir(parents=True, exist_ok=True)
            with open(file, "ab") as stream:
                stream.write(self._content[self._bytes_written :])
        self._bytes_written, self._written_at = len(self._content), time.monotonic()


def _record(**fields: Any) -> bytes:
    """An event in TFRecord's framing: its length and its bytes, each with a checksum."""
    # Imported here, so that a clash of protobuf versions costs only the board.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(event)), event))
