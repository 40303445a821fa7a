"""One batch of requests, answered in the background."""

import collections
import threading
from collections.abc import Sequence
from typing import NamedTuple

from jaxrlhf.rollout.replies import Reply
from jaxrlhf.rollout.vllm.server import Sampling, Server

_REQUESTS_AT_ONCE = 256  # For each server: about as many as vLLM decodes together.


class Request(NamedTuple):
    prompt: list[int]
    seed: int


class Generation:
    """Groups go to the servers in turn, each whole, so that its prompt is in one server's cache.

    A server's first error ends its share of the work and stays in `errors`. The others go on.
    """

    def __init__(self, servers: Sequence[Server], groups: dict[int, list[Request]], sampling: Sampling) -> None:
        self._groups, self._sampling = groups, sampling
        self.errors: dict[Server, Exception] = {}
        self._changed = threading.Condition()
        self._partial: dict[int, dict[int, Reply]] = collections.defaultdict(dict)
        self._complete: dict[int, list[Reply]] = {}
        self._cancelled = False
        self._workers = 0
        with self._changed:
            for turn, server in enumerate(servers):
                own = list(groups)[turn :: len(servers)]
                queue = collections.deque((group, member) for group in own for member in range(len(groups[group])))
                for _ in range(min(len(queue), _REQUESTS_AT_ONCE)):
                    self._workers += 1
                    threading.Thread(target=self._work, args=(server, queue), daemon=True).start()

    def take(self, count: int) -> dict[int, list[Reply]]:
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
                self._add(server, group, member, server.complete(*self._groups[group][member], self._sampling))
        except Exception as error:
            self.errors.setdefault(server, error)
        finally:
            with self._changed:
                self._workers -= 1
                self._changed.notify_all()

    def _add(self, server: Server, group: int, member: int, reply: Reply) -> None:
        with self._changed:
            replies = self._partial[group]
            replies[member] = reply
            if len(replies) < len(self._groups[group]):
                return
        server.require_stamp()
        with self._changed:
            self._complete[group] = [replies[member] for member in range(len(replies))]
            self._changed.notify_all()
