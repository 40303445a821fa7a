"""Scores from an HTTP service. docs/rewards.md describes the protocol."""

import asyncio
import json
import os
from collections.abc import Sequence

import httpx

from jaxrlhf import config
from jaxrlhf.errors import RunError, UserError
from jaxrlhf.log import logger
from jaxrlhf.rewards.samples import Sample
from jaxrlhf.rewards.scores import SKIPPED, Score, checked_scores, pause_before


class RemoteScorer:
    def __init__(self, name: str, options: config.RemoteReward) -> None:
        self._name, self._options, self.retries = name, options, 0
        self._headers = {"Content-Type": "application/json"}
        if options.token_env:
            if not (token := os.environ.get(options.token_env, "").strip()):
                raise UserError(f"The reward {name} takes its token from ${options.token_env}, which is not set.")
            self._headers["Authorization"] = f"Bearer {token}"

    def score(self, samples: Sequence[Sample], group_size: int = 1) -> list[Score]:
        return asyncio.run(self._score_batches(samples))

    async def _score_batches(self, samples: Sequence[Sample]) -> list[Score]:
        size, in_flight = self._options.batch_size, asyncio.Semaphore(self._options.concurrency)
        async with httpx.AsyncClient(headers=self._headers, timeout=None) as client:

            async def score_batch(start: int) -> list[Score]:
                async with in_flight:
                    try:
                        return await self._request(client, batch := samples[start : start + size])
                    except RunError as error:
                        if self._options.on_error == "stop":
                            raise
                        logger.warning(f"{error} They are left out.")
                        return [SKIPPED] * len(batch)

            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(score_batch(start)) for start in range(0, len(samples), size)]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [score for task in tasks for score in task.result()]

    async def _request(self, client: httpx.AsyncClient, samples: Sequence[Sample]) -> list[Score]:
        options = self._options
        body = json.dumps({"samples": [_as_json(sample) for sample in samples]}, default=str)
        for attempt in range(options.retries + 1):
            if attempt:
                self.retries += 1
                await asyncio.sleep(pause_before(attempt))
            try:
                # A limit on the whole request: httpx's own would let an answer trickle in for ever.
                response = await asyncio.wait_for(client.post(options.url, content=body), options.timeout)
            except TimeoutError:
                failure = f"no answer within {options.timeout:g} s"
            except httpx.RequestError as error:
                failure = f"{type(error).__name__}: {error}"
            else:
                if response.is_success:
                    return self._read(response, samples)
                failure = f"status {response.status_code}: {response.text[:200]}"
                if response.status_code not in (408, 429) and not response.is_server_error:
                    break
        raise RunError(
            f"The reward {self._name} failed after {attempt + 1} attempt(s), with {failure}. "
            f"The request had {len(samples)} samples, starting with {samples[0]}."
        )

    def _read(self, response: httpx.Response, samples: Sequence[Sample]) -> list[Score]:
        try:
            rewards = response.json()["rewards"]
        except (ValueError, KeyError, TypeError) as error:
            found = response.text[:200]
            raise UserError(f'The reward {self._name} must answer {{"rewards": [...]}}, not {found!r}.') from error
        return checked_scores(rewards, samples, self._name)


def _as_json(sample: Sample) -> dict[str, object]:
    return {
        "prompt": sample.prompt.content,
        "completion": sample.completion,
        "completion_ids": sample.completion_ids,
        "finished": sample.finished,
        "columns": sample.prompt.columns,
    }
