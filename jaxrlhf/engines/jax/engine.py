"""The JAX sampler as an `Engine`: requests come from the event loop, and another thread decodes them."""

import asyncio
import collections
import time
from typing import Any

import jax

from jaxrlhf.engines.engine import Request, Result
from jaxrlhf.engines.jax.sampler import Sampler
from jaxrlhf.runtime import hosts, runner


class JaxEngine(Sampler):
    works_in_background = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.busy_seconds = 0.0
        self._inbox: collections.deque[Request] = collections.deque()
        self._futures: dict[Request, asyncio.Future[Result]] = {}

    async def sample(self, request: Request) -> Result:
        future = asyncio.get_running_loop().create_future()
        self._futures[request] = future
        self._inbox.append(request)
        return await future

    @property
    def has_requests(self) -> bool:
        return bool(self._futures)

    def end_cancelled(self) -> None:
        """Ends cancelled requests in the next call. Call it on the event loop, between calls, on one host only."""
        for job in self._unfinished():
            if self._futures[job.request].cancelled():
                job.cut_short()

    def resume(self, version: int) -> None:
        self.version = version

    def advance(self, gather: bool) -> None:
        requests = self._take_inbox()
        if gather:  # Every host runs the same sampler.
            shares = hosts.gather([vars(request) for request in requests])
            by_host = [[Request(**fields) for fields in share] for share in shares]
            by_host[jax.process_index()] = requests
            requests = [request for share in by_host for request in share]
        self.submit(sorted(requests, key=lambda request: request.episode or 0))
        start = time.perf_counter()
        runner.call_soon(self._deliver, self.poll())
        self.busy_seconds += time.perf_counter() - start

    def pause(self) -> None:
        not_begun = {request: Result([], [], None) for request in self._take_inbox()}
        runner.call_soon(self._deliver, self.interrupt() | not_begun)

    def _take_inbox(self) -> list[Request]:
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def _deliver(self, results: dict[Request, Result]) -> None:
        for request, result in results.items():
            future = self._futures.pop(request, None)  # None: it is another host's.
            if future and not future.cancelled():
                future.set_result(result)
