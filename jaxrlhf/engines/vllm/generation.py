"""One batch of requests, answered in the background."""

import collections
import contextlib
import resource
import threading
from collections.abc import Sequence

from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.vllm.server import Sampling, Server

_REQUESTS_AT_ONCE = 256  # For each server: about as many as vLLM decodes together.
_OPEN_FILES = 8192


class Generation:
    """Groups go to the servers in turn by their numbers, each whole, so that its prompt is in one server's cache.

    A server's first error ends its share of the work and stays in `errors`. The others go on.
    """

    def __init__(self, servers: Sequence[Server], groups: dict[int, list[Request]], sampling: Sampling) -> None:
        self._groups, self._sampling = groups, sampling
        self.errors: dict[Server, Exception] = {}
        self._changed = threading.Condition()
        self._partial: dict[int, dict[int, Result]] = collections.defaultdict(dict)
        self._complete: dict[int, list[Result]] = {}
        self._cancelled = False
        self._workers = 0
        at_once = min(_REQUESTS_AT_ONCE, _spare_sockets() // max(len(servers), 1))
        with self._changed:
            for turn, server in enumerate(servers):
                own = [group for group in groups if group % len(servers) == turn]
                queue = collections.deque((group, member) for group in own for member in range(len(groups[group])))
                for _ in range(min(len(queue), at_once)):
                    self._workers += 1
                    threading.Thread(target=self._work, args=(server, queue), daemon=True).start()

    @property
    def is_over(self) -> bool:
        return not self._workers

    def take(self, count: int) -> dict[int, list[Result]]:
        """Waits for so many complete groups, or for the end, and gives all that have not been taken."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._complete) >= count or not self._workers)
            complete, self._complete = self._complete, {}
        return complete

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._workers)

    def cancel(self) -> None:
        self._cancelled = True

    def _work(self, server: Server, queue: collections.deque[tuple[int, int]]) -> None:
        try:
            while True:
                with self._changed:
                    if not queue or self._cancelled or server in self.errors:
                        return
                    group, member = queue.popleft()
                self._add(server, group, member, server.complete(self._groups[group][member], self._sampling))
        except Exception as error:
            self.errors.setdefault(server, error)
        finally:
            with self._changed:
                self._workers -= 1
                self._changed.notify_all()

    def _add(self, server: Server, group: int, member: int, result: Result) -> None:
        with self._changed:
            results = self._partial[group]
            results[member] = result
            if len(results) < len(self._groups[group]):
                return
        server.require_stamp()
        with self._changed:
            self._complete[group] = [results[member] for member in range(len(results))]
            self._changed.notify_all()


def _spare_sockets() -> int:
    """Half of the files that this process may open. The usual limit of 1,024 is raised where that is allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted := _OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard)
            )
            soft = wanted
    return (_OPEN_FILES if soft < 0 else soft) // 2
