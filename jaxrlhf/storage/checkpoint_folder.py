"""A run's `checkpoints/`: which steps it has, their counters, and deleting them. It needs no JAX."""

import contextlib
import json
import re
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

from etils import epath

from jaxrlhf.errors import DamagedCheckpoint, UserError
from jaxrlhf.runtime.storage_failures import is_out_of_reach, summarized
from jaxrlhf.storage.run_folder import is_in_bucket

_UNFINISHED = ".orbax-checkpoint-tmp"  # On a disk, it is in the name of an unfinished checkpoint.
_COMMIT_FILE = "commit_success.txt"  # In a bucket, a checkpoint is unfinished while it lacks this file.
_PARTS = ("arrays", "counters", "_CHECKPOINT_METADATA", _COMMIT_FILE)

Tree = dict[str, Any]


class CheckpointFolder:
    _NOT_DAMAGE: tuple[type[Exception], ...] = (MemoryError,)

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder

    @staticmethod
    def latest_step(folder: epath.Path) -> int:
        """The last complete step, or 0."""
        return max(CheckpointFolder(folder).steps(), default=0)

    def steps(self) -> list[int]:
        return sorted(int(entry.name) for entry in self._entries() if self._is_complete(entry))

    def choose_step(self, wanted: int | str | None) -> int:
        """The step that `wanted` names: a number, "best", or None for the latest."""
        steps = self.steps()
        if not steps:
            raise UserError(f"{self._folder.parent} has no checkpoint yet.")
        step = self.restore_counters(steps[-1]).get("best_step") if wanted == "best" else wanted or steps[-1]
        if step is None:
            raise UserError("This run kept no best step. That takes checkpoint.keep_best=True.")
        if step not in steps or wanted == 0:
            kept = ", ".join(map(str, steps))
            raise UserError(
                f"{self._folder.parent} has no checkpoint of step {wanted}. It has: {kept}. "
                "checkpoint.every and checkpoint.keep set which steps a run keeps."
            )
        return int(step)

    def restore_counters(self, step: int) -> Tree:
        return {name: value for name, value in self._read_record(step).items() if name != "arrays"}

    def digest(self, step: int) -> int:
        """A number that tells this checkpoint from the same step of a run that was deleted and trained again."""
        return checksum_of(self._read_record(step))

    def unfinished(self) -> list[epath.Path]:
        """What is being written, or what a kill or a full disk has left half written or half deleted."""
        return [entry for entry in self._entries() if not self._is_complete(entry)]

    def remove_unfinished(self) -> None:
        for entry in self.unfinished():
            self.remove(entry)

    def remove(self, entry: epath.Path) -> None:
        """Marks it as unfinished first, so that a kill leaves nothing that looks like a checkpoint."""
        with contextlib.suppress(FileNotFoundError):  # A run and `clean` may delete the same one at once.
            if is_in_bucket(entry):
                (entry / _COMMIT_FILE).unlink(missing_ok=True)
            elif entry.name.isdecimal():
                entry = entry.rename(entry.parent / f"{entry.name}{_UNFINISHED}-{uuid.uuid4().hex}")
            entry.rmtree()

    @staticmethod
    def foreign_names(entry: epath.Path) -> list[str]:
        """What someone else has put into a checkpoint's folder."""
        return sorted(part.name for part in entry.iterdir() if part.name.partition(_UNFINISHED)[0] not in _PARTS)

    def _entries(self) -> list[epath.Path]:
        """The folders that are named like our checkpoints, complete or not."""
        entries = self._folder.iterdir() if self._folder.exists() else ()
        return [one for one in entries if re.fullmatch(rf"[1-9][0-9]*({_UNFINISHED}.*)?", one.name) and one.is_dir()]

    def _is_complete(self, entry: epath.Path) -> bool:
        return entry.name.isdecimal() and (not is_in_bucket(entry) or (entry / _COMMIT_FILE).exists())

    def _counters_file(self, step: int) -> epath.Path:
        return self._folder / str(step) / "counters" / "metadata"

    def _read_record(self, step: int) -> Tree:
        with self._reading(step):
            record = dict(json.loads(self._counters_file(step).read_bytes()))
        has_checksum = "checksum" in record or "arrays" in record  # Version 0.1.0 stored neither.
        stored = record.pop("checksum", None)
        if has_checksum and stored != checksum_of(record):
            raise self._damaged(step, "its counters do not match their checksum")
        return record

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        """A damaged file can raise nearly any error in the libraries that parse it."""
        try:
            yield
        except Exception as error:
            if isinstance(error, self._NOT_DAMAGE) or is_out_of_reach(error):
                raise
            raise self._damaged(step, summarized(error.__cause__ or error)) from error

    def _damaged(self, step: int, sign: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"{self._folder / str(step)}: this checkpoint is damaged ({sign}).")


def checksum_of(record: Tree) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
