"""A thread for all the plain calls of one object: a database connection or a browser works only where it was opened."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future


class HomeThread:
    """It lasts as long as this object. Unlike an executor's thread, one that is stuck does not hold up the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._last_ended: Future | None = None
        weakref.finalize(self, self._jobs.put, None)

    def take(self, job: Callable[[], None], ended: Future) -> bool:
        """Runs the job in the thread. Returns False if an earlier job, which has outlasted its limit, still runs."""
        if self._last_ended is None:
            threading.Thread(target=_serve, args=(self._jobs,), daemon=True).start()
        elif not self._last_ended.done():
            return False
        self._last_ended = ended
        self._jobs.put(job)
        return True


def _serve(jobs: queue.SimpleQueue) -> None:
    while job := jobs.get():
        job()
        del job  # Through an exception's frames, it could keep the thread's owner alive.
