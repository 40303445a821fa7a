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
from jaxrlhf.redaction import redact, remember_secrets
from jaxrlhf.rewards.scores import pause_before

_LONGEST_WAIT = 600.0  # Seconds. A service that holds us off for longer has failed: its quota may be spent for the day.


class Service:
    def __init__(self, name: str, url: str, options: config.RemoteReward | config.JudgeReward) -> None:
        self._name = name
        self._url = url
        self._options = options
        self.retries = 0
        self._headers = {"Content-Type": "application/json"}
        if options.token_env:
            token = os.environ.get(options.token_env, "").strip()
            if not token:
                raise UserError(f"The reward {name} takes its token from ${options.token_env}, which is not set.")
            self._headers["Authorization"] = f"Bearer {token}"
        remember_secrets([url, {"password": httpx.URL(url).password}, self._headers])
        self._not_before = 0.0  # A limit on the rate holds for all our requests, not only the one that met it.
        self._last_answer_at = 0.0
        self._has_met_rate_limit = False

    def post_each(
        self, batches: Sequence[Sequence[Episode]], body_of: Callable[[Sequence[Episode]], Any]
    ) -> list[httpx.Response | None]:
        """A response for each batch, or None where it has failed for good and `on_error` is "skip"."""
        self._last_answer_at = time.monotonic()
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
                        return await self._post(client, body_of(episodes), episodes)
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

    async def _post(self, client: httpx.AsyncClient, body: Any, episodes: Sequence[Episode]) -> httpx.Response:
        options = self._options
        attempts = 0
        failures = 0
        while failures <= options.retries:
            if attempts:
                self.retries += 1
                await asyncio.sleep(pause_before(attempts))
            while time.monotonic() < self._not_before:  # Another request may put it off further meanwhile.
                await asyncio.sleep(self._not_before - time.monotonic())
            attempts += 1
            try:
                # A limit on the whole request: httpx's own would let an answer trickle in for ever.
                response = await asyncio.wait_for(self._send(client, body), options.timeout)
            except TimeoutError:
                failure = f"no answer within {options.timeout:g} s"
            except httpx.RequestError as error:
                failure = f"{type(error).__name__}: {error}"
            else:
                if self._is_answer(response):
                    self._last_answer_at = time.monotonic()
                    return response
                failure = f"status {response.status_code}: {excerpt(response)}"
                if not _may_pass(response):
                    break
                seconds = _retry_after(response)
                if seconds > _LONGEST_WAIT:
                    failure += f" (it asks to wait {seconds:.0f} s)"
                    break
                self._not_before = max(self._not_before, time.monotonic() + seconds)
                if response.status_code == 429 and time.monotonic() - self._last_answer_at < _LONGEST_WAIT:
                    self._tell_of_rate_limit()
                    continue  # It is no failure yet: a limit on the rate often lasts a minute.
            failures += 1
        address = httpx.URL(self._url).copy_with(userinfo=b"", query=None)  # Either may hold a key.
        raise RunError(
            f"The reward {self._name} at {address} failed after {attempts} attempt(s), with {failure}. "
            f"The request had {len(episodes)} samples, starting with {episodes[0]}."
        )

    async def _send(self, client: httpx.AsyncClient, body: Any) -> httpx.Response:
        return await client.post(self._url, content=json.dumps(body, default=str))

    def _is_answer(self, response: httpx.Response) -> bool:
        return response.is_success

    def _tell_of_rate_limit(self) -> None:
        if not self._has_met_rate_limit:
            logger.info(f"The reward {self._name} has reached its service's rate limit, and is waiting.")
        self._has_met_rate_limit = True


def excerpt(response: httpx.Response) -> str:
    """The start of the response's text. It is redacted before it is cut, as half a secret would not be found."""
    return redact(response.text)[:200]


def error_code(response: httpx.Response) -> str | None:
    """The code of an error in OpenAI's form, or None."""
    try:
        return str(response.json()["error"]["code"])
    except (ValueError, LookupError, TypeError):
        return None


def _may_pass(response: httpx.Response) -> bool:
    """Whether the failure may be temporary, so that another attempt is worth making."""
    if response.status_code == 429:
        return error_code(response) != "insufficient_quota"
    return response.status_code == 408 or response.is_server_error


def _retry_after(response: httpx.Response) -> float:
    """The seconds that the service asks us to wait. The standard header has those, or a date (RFC 9110, 10.2.3)."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(response.headers.get("retry-after-ms", "")) / 1000)
    text = response.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(text))
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0
