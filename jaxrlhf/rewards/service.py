"""Posts to a reward's HTTP service: a bounded number of requests at once, each tried a bounded number of times."""

import asyncio
import contextlib
import email.utils
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import httpx

from jaxrlhf import config
from jaxrlhf.data.episode import Episode
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import logger
from jaxrlhf.rewards.scores import pause_before

_LONGEST_RETRY_AFTER = 600.0  # Seconds. A service that asks for more has failed: its quota may be spent for the day.


class Service:
    def __init__(self, name: str, url: str, options: config.RemoteReward | config.JudgeReward) -> None:
        self._name, self._url, self._options, self.retries = name, url, options, 0
        self._headers = {"Content-Type": "application/json"}
        if options.token_env:
            if not (token := os.environ.get(options.token_env, "").strip()):
                raise UserError(f"The reward {name} takes its token from ${options.token_env}, which is not set.")
            self._headers["Authorization"] = f"Bearer {token}"
        self._not_before = 0.0  # A limit on the rate holds for all our requests, not only the one that met it.

    def post_each(
        self, batches: Sequence[Sequence[Episode]], body_of: Callable[[Sequence[Episode]], Any]
    ) -> list[httpx.Response | None]:
        """A response for each batch, or None where it has failed for good and `on_error` is "skip"."""
        return asyncio.run(self._post_each(batches, body_of))

    async def _post_each(
        self, batches: Sequence[Sequence[Episode]], body_of: Callable[[Sequence[Episode]], Any]
    ) -> list[httpx.Response | None]:
        in_flight = asyncio.Semaphore(self._options.concurrency)
        limits = httpx.Limits(max_connections=self._options.concurrency)
        async with httpx.AsyncClient(headers=self._headers, timeout=None, limits=limits) as client:

            async def post(episodes: Sequence[Episode]) -> httpx.Response | None:
                async with in_flight:
                    try:
                        return await self._post(client, json.dumps(body_of(episodes), default=str), episodes)
                    except RunError as error:
                        if self._options.on_error == "stop":
                            raise
                        logger.warning(f"{error} They are left out.")
                        return None

            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(post(episodes)) for episodes in batches]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _post(self, client: httpx.AsyncClient, body: str, episodes: Sequence[Episode]) -> httpx.Response:
        options = self._options
        for attempt in range(options.retries + 1):
            if attempt:
                self.retries += 1
                await asyncio.sleep(pause_before(attempt))
            while (seconds := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            try:
                # A limit on the whole request: httpx's own would let an answer trickle in for ever.
                response = await asyncio.wait_for(client.post(self._url, content=body), options.timeout)
            except TimeoutError:
                failure = f"no answer within {options.timeout:g} s"
            except httpx.RequestError as error:
                failure = f"{type(error).__name__}: {error}"
            else:
                if response.is_success:
                    return response
                failure = f"status {response.status_code}: {response.text[:200]}"
                if response.status_code not in (408, 429) and not response.is_server_error:
                    break
                if (seconds := _retry_after(response)) > _LONGEST_RETRY_AFTER:
                    failure += f" (it asks to wait {seconds:.0f} s)"
                    break
                self._not_before = max(self._not_before, time.monotonic() + seconds)
        raise RunError(
            f"The reward {self._name} failed after {attempt + 1} attempt(s), with {failure}. "
            f"The request had {len(episodes)} samples, starting with {episodes[0]}."
        )


def _retry_after(response: httpx.Response) -> float:
    """The header is in seconds, or a date (RFC 9110, 10.2.3)."""
    text = response.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(text))
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0
