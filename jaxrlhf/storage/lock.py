"""Keeps a second process out of a run folder, in ways that a killed process cannot leave blocked."""

import contextlib
import fcntl
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath
from etils.epath.backend import fsspec_backend

from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import logger

RENEW_SECONDS = 5.0
ABANDONED_SECONDS = 60.0  # Longer than gcsfs goes on retrying one request.
_FILE = ".lock"
_SECONDS_FOR_A_LOOK = 0.25  # `is_locked_on_disk` holds the lock for an instant, which must not turn a run away.


def _in_use(folder: epath.Path) -> UserError:
    return UserError(f"Another process is training in {folder}. Stop it, or use another run_dir.")


def _unwritable(folder: epath.Path, error: Exception) -> UserError:
    return UserError(f"Cannot write to the run folder {folder}: {' '.join(str(error).split())}")


@contextlib.contextmanager
def disk_lock(folder: epath.Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _FILE).acquire(timeout=_SECONDS_FOR_A_LOOK)
    except filelock.Timeout as error:
        raise _in_use(folder) from error
    except OSError as error:
        raise _unwritable(folder, error) from error
    with lock:
        yield


def is_locked_on_disk(folder: epath.Path) -> bool:
    """Unlike `filelock`, it writes nothing, so it also works on someone else's run."""
    try:
        with open(folder / _FILE, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class Lease:
    """A bucket's lock: an object that its holder keeps rewriting, and that another may take once it stops changing.

    Each write gives the object a new generation number and names the one that it replaces, so of two rivals only
    one can succeed. No machine's clock is compared with another's.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._file = str(folder / _FILE)
        self._bucket = fsspec_backend.fs(folder)
        self._name = f"{socket.gethostname()} {uuid.uuid4().hex}"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    def __enter__(self) -> "Lease":
        generation = self._wait_until_free()
        try:
            self._replace(generation)
        except Exception as error:  # gcsfs's errors share no base class.
            latest, holder = self._read()
            if latest == generation:
                raise _unwritable(self._folder, error) from error
            if holder != self._name:  # If it is ours, only the answer was lost.
                raise _in_use(self._folder) from error
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(Exception):  # A lease that is left behind only delays the next start.
            if self._is_held():
                self._bucket.rm_file(self._file)

    def require_held(self) -> None:
        """A holder that was suspended or cut off may wake to find that its folder has been taken over."""
        if not self._is_held():
            raise RunError(f"This process has lost its lock on {self._folder}, and stops, as another may train there.")

    def is_alive(self) -> bool:
        """Whether some process keeps renewing it. The answer takes up to three renewals' time."""
        generation = first = self._read()[0]
        deadline = time.monotonic() + 3 * RENEW_SECONDS
        while generation and generation == first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            generation = self._read()[0]
        return generation not in (first, 0)

    def _wait_until_free(self) -> int:
        """Gives the generation of a lease that was not renewed in time, or 0 if there is none."""
        generation = first = self._read()[0]
        if generation:
            logger.info(f"{self._folder} is locked. Waiting up to {ABANDONED_SECONDS:.0f} s to see if it is in use.")
        deadline = time.monotonic() + ABANDONED_SECONDS
        while generation and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            generation = self._read()[0]
            if generation not in (first, 0):
                raise _in_use(self._folder)
        return generation

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(Exception):  # The bucket may be back by the next turn.
                generation, holder = self._read()
                if holder == self._name:
                    self._replace(generation)

    def _is_held(self) -> bool:
        return self._read()[1] == self._name

    def _read(self) -> tuple[int, str | None]:
        """The lease's generation and holder. To a bucket, generation 0 means that there is no such object."""
        try:
            found = self._bucket.info(self._file)
        except FileNotFoundError:
            return 0, None
        return int(found["generation"]), found.get("metadata", {}).get("holder")

    def _replace(self, generation: int) -> None:
        self._bucket.pipe_file(self._file, b"", metadata={"holder": self._name}, if_generation_match=generation)
