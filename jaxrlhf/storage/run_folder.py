"""The files of a run folder, apart from its checkpoints. It needs no JAX, so that runs can be read anywhere."""

import contextlib
import json
import logging
import math
import os
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from etils import epath
from etils.epath.backend import fsspec_backend

from jaxrlhf.errors import UserError
from jaxrlhf.log import logger
from jaxrlhf.redaction import redact
from jaxrlhf.storage.lock import Lease, disk_lock, is_locked_on_disk
from jaxrlhf.storage.record import FORMAT_VERSION

SECONDS_BETWEEN_UPLOADS = 30
STEP_FILE = "jaxrlhf.json"  # In an export.
_SAMPLE_KINDS = ("rollouts", "evaluations")
# What a run may overwrite or delete, besides its samples.
_RESERVED = (
    *("checkpoints", "export", "models/actor", "models/critic"),
    *("metrics.jsonl", "warnings.jsonl", "report.html", "wandb_id"),
)


class Bookmark(NamedTuple):
    """How far the metrics have been read."""

    end: int = 0
    last_line: bytes = b""


def open_folder(path: str | os.PathLike[str]) -> epath.Path:
    """A folder on a disk, or in a bucket that has just answered. The folder itself need not exist."""
    scheme, is_remote, rest = os.fspath(path).partition("://")
    if not is_remote:
        return epath.Path(path).expanduser().resolve()
    bucket, _, prefix = rest.partition("/")
    if scheme != "gs" or not bucket:
        raise UserError(f"Cannot use {path}: a remote folder must be given as gs://BUCKET/FOLDER.")
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each error that it also raises.
    try:
        client = fsspec_backend.fs(path)  # The one that epath and Orbax share.
        client.call("GET", "b/{}/o", bucket, prefix=prefix, maxResults=1)
    except ImportError as error:
        raise UserError(f"{path} needs the package gcsfs: pip install 'jaxrlhf[gcs]'") from error
    except FileNotFoundError as error:
        raise UserError(f"Cannot use {path}: there is no bucket named {bucket}.") from error
    except Exception as error:  # gcsfs's errors share no base class.
        raise UserError(
            f"Cannot reach {path} ({' '.join(str(error).split()) or type(error).__name__}). Check the network and this "
            "machine's access to the bucket. Outside Google Cloud, run `gcloud auth application-default login`."
        ) from error
    # gcsfs would remember listings for ever, and so miss what TensorStore and other hosts write.
    client.dircache.use_listings_cache = False
    client.invalidate_cache()
    return epath.Path(path)


def split_step(name: str) -> tuple[str, int | str | None]:
    """The folder and the step in "RUN_DIR", "RUN_DIR:STEP" or "RUN_DIR:best"."""
    named = re.fullmatch(r"(.+):([0-9]+|best)", name)
    if not named or os.path.isdir(os.path.expanduser(name)):  # A folder may be named after a time of day.
        return name, None
    folder, step = named.groups()
    return folder, step if step == "best" else int(step)


def is_in_bucket(path: epath.Path) -> bool:
    return "://" in str(path)


def is_link(path: epath.Path) -> bool:
    return not is_in_bucket(path) and os.path.islink(path)


def bytes_in(path: epath.Path) -> int:
    """The size of a file or a folder. Links inside a folder are not followed, and a run may delete files meanwhile."""
    if is_in_bucket(path):
        return int(fsspec_backend.fs(path).du(str(path)))
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    total = 0
    for file in files if path.is_dir() else [path]:
        with contextlib.suppress(FileNotFoundError):
            total += os.lstat(file).st_size
    return total


def write_whole(file: epath.Path, content: bytes) -> None:
    """Writes a file atomically. A bucket's writes are atomic already."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if is_in_bucket(file):
        file.write_bytes(content)
        return
    draft = file.parent / f".{file.name}.partial"
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


class RunFolder:
    """Only the leader may call the methods that write. A bucket can neither append nor rename, so nothing needs it."""

    def __init__(self, path: str) -> None:
        self.path = open_folder(path)
        self.is_remote = is_in_bucket(self.path)
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "export"
        self.damaged = self.path / "damaged"
        self.export_draft = self.path / ".export.partial"  # On a disk.
        self.warnings = self.path / "warnings.jsonl"  # Earlier releases wrote none.
        self._metrics = self.path / "metrics.jsonl"
        self._lines: list[str] = []
        self._lines_uploaded = 0
        self._uploaded_at = 0.0
        self._lease: Lease | None = None

    def warn_of_soft_delete(self) -> None:
        """A new bucket keeps, and bills, every deleted checkpoint for a week."""
        if not self.is_remote:
            return
        bucket = str(self.path).split("/")[2]
        try:
            settings = fsspec_backend.fs(self.path).call("GET", "b/{}", bucket, json_out=True)
        except Exception:  # An account that may write objects often may not read the bucket's settings.
            return
        seconds = int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0))
        if seconds:
            logger.warning(
                f"The bucket {bucket} bills each deleted checkpoint for {seconds / 86400:g} more days. To stop that, "
                f"run: gcloud storage buckets update gs://{bucket} --clear-soft-delete"
            )

    def description(self, role: str) -> epath.Path:
        """A trained model's config and tokenizer, as its export will have them."""
        return self.path / "models" / role

    def export_mark(self) -> dict[str, Any]:
        """The export's `files`, and its `step` if it is whole."""
        try:
            return dict(json.loads((self.export / STEP_FILE).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):  # A kill or a full disk may have cut it short.
            return {}

    def read_record(self) -> dict[str, Any] | None:
        """The folder's `config.json`, or None if no run has started here."""
        file = self.path / "config.json"
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, not a run folder.")
        if not file.exists():
            return None
        try:
            record = json.loads(file.read_text())
            version = int(record["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file} is not the config.json of a jaxrlhf run. Use another folder.") from error
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {version}, and this jaxrlhf reads up to {FORMAT_VERSION}. Upgrade jaxrlhf."
            )
        return record

    def require_ours_or_unused(self) -> None:
        """A first run starts only where it would replace nothing. Other files may lie beside its own."""
        if self.read_record() is not None:
            return
        taken = [name for name in _RESERVED if _is_taken(self.path / name)]
        taken += [f"{file.parent.name}/{file.name}" for _, file in self._sample_files()]
        if taken:
            raise UserError(
                f"{self.path} has no config.json, but {taken[0]} is there, which a run would replace. "
                "Move it, or use another run_dir."
            )

    def require_record(self) -> dict[str, Any]:
        record = self.read_record()
        if record is None:
            raise UserError(f"{self.path} is not a run folder: it has no config.json.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        self.write(self.path / "config.json", json.dumps(record, indent=2) + "\n")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Refuses a folder that another process is training in."""
        with Lease(self.path) if self.is_remote else disk_lock(self.path) as self._lease:
            try:
                yield
            finally:
                if self.is_remote and len(self._lines) > self._lines_uploaded:
                    with contextlib.suppress(Exception):  # The last steps may explain an error, but must not hide it.
                        self._write_metrics()
                self._lease = None

    def is_in_use(self) -> bool:
        """Whether a process is training in it."""
        return Lease(self.path).is_alive() if self.is_remote else is_locked_on_disk(self.path)

    def read_warnings(self) -> list[dict[str, Any]]:
        return [line for line, _ in _lines_after(self.warnings, Bookmark(), "step")]

    def add_warnings(self, lines: list[dict[str, Any]]) -> None:
        if self.is_remote:
            self._write_warnings(self.read_warnings() + lines)
        else:
            with self.warnings.open("ab") as file:
                file.write("".join(map(to_line, lines)).encode(errors="backslashreplace"))

    def read_metrics(self) -> list[dict[str, Any]]:
        return [line for line, _ in self.metrics_after(Bookmark())]

    def metrics_after(self, mark: Bookmark) -> Iterator[tuple[dict[str, Any], Bookmark]]:
        """Each later line, with the bookmark after it."""
        return _lines_after(self._metrics, mark, "step")

    def still_has(self, mark: Bookmark) -> bool:
        """Whether the bookmark's line is still there. After a rewind it is not, as the step's timings differ."""
        if not self._metrics.exists():
            return False
        with self._metrics.open("rb") as file:
            file.seek(mark.end - len(mark.last_line))
            return file.read(len(mark.last_line)) == mark.last_line

    def read_samples(self, kind: str, step: int) -> list[dict[str, Any]]:
        return [line for line, _ in _lines_after(self._samples(kind, step), Bookmark(), "prompt")]

    def samples_as_bytes(self, kind: str, step: int) -> bytes:
        with contextlib.suppress(FileNotFoundError):  # A live run deletes old ones.
            return self._samples(kind, step).read_bytes()
        return b""

    def sample_files(self, kind: str) -> dict[int, epath.Path]:
        """By step, in order."""
        return dict(sorted((step, file) for step, file in self._sample_files() if file.parent.name == kind))

    def rewind(self, step: int, *, is_logged: bool = True) -> None:
        """Forgets the steps after this one, which will be run again. Unless it `is_logged`, its own line goes too."""
        last_line = step if is_logged else step - 1
        self._lines = [to_line(line) for line in self.read_metrics() if line["step"] <= last_line]
        self._write_metrics()
        self._write_warnings([line for line in self.read_warnings() if line["step"] <= last_line])
        for number, file in self._sample_files():
            if number > step or not step:
                file.unlink()

    def copy_history(self, other: "RunFolder", step: int, *, is_logged: bool) -> None:
        """Takes the other's metrics and samples up to a step, in place of its own."""
        self.rewind(-1)
        last_line = step if is_logged else step - 1
        self._lines = [to_line(line) for line in other.read_metrics() if line["step"] <= last_line]
        self._write_metrics()
        self._write_warnings([line for line in other.read_warnings() if line["step"] <= last_line])
        for number, file in other._sample_files():
            if number <= step:
                self.write(self._samples(file.parent.name, number), file.read_bytes())

    def add_metrics(self, line: dict[str, Any], *, durably: bool) -> None:
        self._lines.append(to_line(line))
        if not self.is_remote:
            with self._metrics.open("a") as file:
                file.write(self._lines[-1])
        elif durably or time.monotonic() - self._uploaded_at > SECONDS_BETWEEN_UPLOADS:
            self._write_metrics()

    def write_samples(self, kind: str, step: int, samples: list[dict[str, Any]]) -> None:
        """`kind` is "rollouts" or "evaluations"."""
        if samples:
            self.write(self._samples(kind, step), "".join(map(to_line, redact_samples(samples))))

    def remove_rollouts(self, steps: range) -> None:
        for number, file in self.sample_files("rollouts").items():
            if number in steps:
                file.unlink()

    def write(self, file: epath.Path, content: str | bytes) -> None:
        if self._lease:
            self._lease.require_held()
        write_whole(file, content.encode(errors="backslashreplace") if isinstance(content, str) else content)

    def flush_metrics(self) -> None:
        """On a disk, each line is there already. In a bucket this also makes sure that the folder is still ours."""
        if self.is_remote:
            self._write_metrics()

    def _write_metrics(self) -> None:
        self.write(self._metrics, "".join(self._lines))
        self._lines_uploaded = len(self._lines)
        self._uploaded_at = time.monotonic()

    def _write_warnings(self, lines: list[dict[str, Any]]) -> None:
        self.write(self.warnings, "".join(map(to_line, lines)))

    def _samples(self, kind: str, step: int) -> epath.Path:
        return self.path / kind / f"step_{step:06}.jsonl"

    def _sample_files(self) -> Iterator[tuple[int, epath.Path]]:
        """Yields the step and path of each file that has exactly the name that we would give it."""
        for kind in _SAMPLE_KINDS:
            folder = self.path / kind
            if not folder.is_dir():
                continue
            for file in folder.iterdir():
                found = re.fullmatch(r"step_([0-9]+)\.jsonl", file.name)
                if found and file.name == self._samples(kind, int(found[1])).name:
                    yield int(found[1]), file


@contextlib.contextmanager
def reading_run(run: RunFolder) -> Iterator[None]:
    """For commands that only read. Anyone may have edited the files."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"Cannot read the run in {run.path}: {cause}") from error


def _is_taken(entry: epath.Path) -> bool:
    """An empty folder is not taken: it may be a mount, or a link to a larger disk."""
    return any(entry.iterdir()) if entry.is_dir() else entry.exists()


def _lines_after(file: epath.Path, mark: Bookmark, key: str) -> Iterator[tuple[dict[str, Any], Bookmark]]:
    """Yields each later line's object, which must have this key. Skips blank lines, and an unfinished last one."""
    if not file.exists():
        return
    end = mark.end
    with file.open("rb") as stream:
        stream.seek(end)
        texts = stream.read().splitlines(keepends=True)
    for text in texts:
        end += len(text)
        try:
            line = json.loads(text)
            line[key]  # Raises if it is not an object with this key.
        except (ValueError, KeyError, TypeError):
            if text.strip() and text.endswith(b"\n"):
                number = file.read_bytes()[:end].count(b"\n")
                raise UserError(f"{file}, line {number}, is not as the run wrote it. Fix or delete it.") from None
        else:
            yield line, Bookmark(end, text)


def redact_samples(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Data and completions lose only known secrets. What rewards said of them may quote any service or error."""
    lines = redact(samples, known_only=True)
    return [line | {"extra": redact(line["extra"])} if "extra" in line else line for line in lines]


def to_line(value: Any) -> str:
    return json.dumps(_without_nan(value), ensure_ascii=False) + "\n"


def _without_nan(value: Any) -> Any:
    """Replaces NaN and infinities, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        with contextlib.suppress(TypeError, OverflowError):  # Most are ids or log-probabilities, and long.
            if math.isfinite(sum(value)):
                return value
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
